"""The Triton kernels for a vision tower."""

from samebits_row_kernels import triton_vision


class TritonVisionKernels:
    arithmetic_version = triton_vision.ARITHMETIC_VERSION
    rows = 8192
    slice_operations = 4 * 10**12

    def __init__(self) -> None:
        self.cut_patches = triton_vision.cut_patches
        self.add_positions = triton_vision.add_positions
        self.layer_norm = triton_vision.layer_norm
        self.gelu = triton_vision.gelu
        self.kv_shape = triton_vision.kv_shape
        self.store_full_kv = triton_vision.store_full_kv
        self.attend_fully = triton_vision.attend_fully
        self.store_bfloat16 = triton_vision.store_bfloat16
