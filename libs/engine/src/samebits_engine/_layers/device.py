"""What layers and the runner need of a device, beside its kernels: memory, graphs and small copies."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from .kernels import Kernels

Result = TypeVar("Result")


@attrs.frozen(eq=False)
class Table:
    """int32 values that are written to `host` and, once sent, read by kernels from `device`."""

    host: NDArray[np.int32]
    device: torch.Tensor


class Device(Protocol):
    """All work takes effect in the order of the calls, and may be queued: only the function from `fetch` waits."""

    @property
    def kernels(self) -> Kernels:
        """Kernels that run eagerly, outside any graph."""

    @property
    def operand(self) -> torch.dtype:
        """The type of the activations that need not be FP32, such as the inputs of `linear`."""

    @property
    def row_alignment(self) -> int:
        """Rows of activations start at multiples of this many values, and so on cache lines."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = ...) -> torch.Tensor: ...

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move a CPU tensor to where the kernels can read it."""

    def table(self, *shape: int) -> Table: ...

    def send(self, table: Table, *region: slice) -> None: ...

    def send_cells(self, table: Table, cells: NDArray[np.intp]) -> None:
        """Send some values of a table, given by their indices in the flattened table."""

    def fetch(self, tensor: torch.Tensor) -> Callable[[], list[Any]]:
        """Begin to copy a tensor's present values to the host. The function waits for them."""

    def bucket(self, count: int) -> int:
        """The number of rows or sequences to record a graph for. Those past `count` are padding."""

    def record(self, run: Callable[[Kernels], Result]) -> Callable[[], Result]:
        """Record `run` as a graph: a function that does the same work on the same tensors, with little Python."""

    def copy(
        self, source: torch.Tensor, numbers: Sequence[int], out: torch.Tensor, places: Sequence[int] | None = None
    ) -> None:
        """out[places[i]] = source[numbers[i]], where `places` counts up from 0 by default."""

    def assign(self, target: torch.Tensor, source: torch.Tensor | None) -> None:
        """Copy a tensor of the same shape, or write zeros."""
