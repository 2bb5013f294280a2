"""The kernels that only a vision tower calls. `samebits_row_kernels.cpu_vision` documents them."""

from typing import Protocol

from torch import Tensor


class VisionKernels(Protocol):
    arithmetic_version: int

    @property
    def rows(self) -> int:
        """How many patches to compute at a time. Neither this nor the next changes a bit."""

    @property
    def slice_operations(self) -> int:
        """How much of an encoding to do between two steps of the language model."""

    def cut_patches(self, pixels: Tensor, levels: Tensor, places: Tensor, out: Tensor, /) -> None: ...

    def add_positions(self, x: Tensor, table: Tensor, places: Tensor, grid: tuple[int, int], /) -> None: ...

    def layer_norm(self, x: Tensor, scale: Tensor, bias: Tensor, eps: float, out: Tensor, /) -> None: ...

    def gelu(self, x: Tensor, bias: Tensor, /, *, tanh: bool) -> None: ...

    def kv_shape(self, tokens: int, heads: int, size: int, /) -> tuple[int, ...]: ...

    def store_full_kv(self, k: Tensor, v: Tensor, kv: Tensor, first: int, tokens: int, /) -> None: ...

    def attend_fully(self, q: Tensor, kv: Tensor, tokens: int, /) -> None: ...

    def store_bfloat16(self, x: Tensor, out: Tensor, /) -> None: ...
