"""The CPU's kernels for a vision tower."""

from functools import partial

from samebits_row_kernels import Graph, Team, cpu_vision


class CpuVisionKernels:
    arithmetic_version = cpu_vision.ARITHMETIC_VERSION

    def __init__(self, on: Team | Graph) -> None:
        self._threads = max(2, on.threads if isinstance(on, Team) else 1)
        self.cut_patches = partial(cpu_vision.cut_patches, on=on)
        self.add_positions = partial(cpu_vision.add_positions, on=on)
        self.layer_norm = partial(cpu_vision.layer_norm, on=on)
        self.gelu = partial(cpu_vision.gelu, on=on)
        self.kv_shape = cpu_vision.kv_shape
        self.store_full_kv = partial(cpu_vision.store_full_kv, on=on)
        self.attend_fully = partial(cpu_vision.attend_fully, on=on)
        self.store_bfloat16 = partial(cpu_vision.store_bfloat16, on=on)

    @property
    def rows(self) -> int:
        """Few enough for the caches, and enough to give every thread its tasks."""
        return 192 * min(max(2, self._threads // 2), 16)

    @property
    def slice_operations(self) -> int:
        """About 50 ms."""
        return 5 * 10**9 * self._threads
