"""The CPU's memory and graphs.

Data is moved with numpy, not torch, whose own thread pool would compete with the kernels' for the cores.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import samebits_row_kernels as row

from ..._layers.device import Result, Table
from .kernels import CpuKernels


class CpuDevice:
    operand = torch.float32
    row_alignment = 16

    def __init__(self, team: row.Team) -> None:
        self.team, self.kernels = team, CpuKernels(team)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return row.allocate(shape, dtype)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def table(self, *shape: int) -> Table:
        values = row.allocate(shape, torch.int32)
        return Table(values.numpy(), values)

    def send(self, table: Table, *region: slice) -> None:
        """Both sides of a table are the same memory."""

    def send_cells(self, table: Table, cells: NDArray[np.intp]) -> None:
        """As `send`."""

    def fetch(self, tensor: torch.Tensor) -> Callable[[], list[Any]]:
        values = tensor.tolist()
        return lambda: values

    def bucket(self, count: int) -> int:
        return count

    def record(self, run: Callable[[CpuKernels], Result]) -> Callable[[], Result]:
        graph = row.Graph(self.team)
        result = run(CpuKernels(graph))

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def copy(
        self, source: torch.Tensor, numbers: Sequence[int], out: torch.Tensor, places: Sequence[int] | None = None
    ) -> None:
        rows, targets = source.numpy(), out.numpy()
        for place, number in zip(places or range(len(numbers)), numbers, strict=True):
            targets[place] = rows[number]

    def assign(self, target: torch.Tensor, source: torch.Tensor | None) -> None:
        target.numpy()[...] = 0 if source is None else source.numpy()
