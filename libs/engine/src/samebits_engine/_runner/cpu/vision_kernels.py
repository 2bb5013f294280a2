"""The CPU's kernels for a vision tower."""

from functools import partial

from samebits_row_kernels import Graph, Team, cpu_vision


class CpuVisionKernels:
    arithmetic_version = cpu_vision.ARITHMETIC_VERSION
    rows = 384
    slice_operations = 10**10

    def __init__(self, on: Team | Graph) -> None:
        self.cut_patches = partial(cpu_vision.cut_patches, on=on)
        self.add_positions = partial(cpu_vision.add_positions, on=on)
        self.layer_norm = partial(cpu_vision.layer_norm, on=on)
        self.gelu = partial(cpu_vision.gelu, on=on)
        self.kv_shape = cpu_vision.kv_shape
        self.store_full_kv = partial(cpu_vision.store_full_kv, on=on)
        self.attend_fully = partial(cpu_vision.attend_fully, on=on)
        self.store_bfloat16 = partial(cpu_vision.store_bfloat16, on=on)
