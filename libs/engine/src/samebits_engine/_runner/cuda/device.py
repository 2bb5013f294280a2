"""A GPU's memory and CUDA graphs. All work is queued on the current stream.

A copy from pageable memory can make the host wait for the stream. So tables go through pinned buffers, which torch
reuses only once their copy is done, and the host may overwrite a table at once, however far it is ahead of the GPU.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic

import numpy as np
import torch
import triton
from numpy.typing import ArrayLike, NDArray

from ..._layers.device import Result, Table
from ..._layers.kernels import Kernels

_SMALLEST_BUCKET, _BUCKET_STEP = 8, 128


class _Graph(Generic[Result]):
    """The first call does its work eagerly, which also compiles and allocates. Only then is it captured for the next.

    Capturing executes nothing, so every call advances the recurrent states exactly once.
    """

    def __init__(self, run: Callable[[], Result], pool: "torch.cuda._POOL_HANDLE", stream: Any) -> None:
        self._run, self._pool, self._stream = run, pool, stream
        self._captured: tuple[torch.cuda.CUDAGraph, Result] | None = None

    def __call__(self) -> Result:
        if self._captured is not None:
            graph, result = self._captured
            graph.replay()
            return result
        result, graph = self._run(), torch.cuda.CUDAGraph()
        # Other threads poll events and pin memory meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            captured = self._run()
        self._captured = graph, captured
        return result


class CudaDevice:
    operand = torch.bfloat16
    row_alignment = 64

    def __init__(self, where: torch.device, kernels: Kernels, *, graphs: bool) -> None:
        self._where, self.kernels = where, kernels
        self.captures = graphs
        self.warms_up = graphs or not triton.knobs.runtime.interpret
        """Whether there is anything to compile or capture."""
        # torch's default stream for captures belongs to the first GPU that the process captured on.
        self._capture_stream = torch.get_device_module(where).Stream() if graphs else None
        self.new_graph_pool()

    def new_graph_pool(self) -> None:
        """Graphs run one at a time and leave no result in their own memory, so they can share it.

        A pool cannot be used again once all its graphs are gone.
        """
        self._pool = torch.cuda.graph_pool_handle() if self.captures else None

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._where)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._where)

    def table(self, *shape: int) -> Table:
        return Table(np.zeros(shape, np.int32), self.zeros(shape, torch.int32))

    def send(self, table: Table, *region: slice) -> None:
        table.device[region].copy_(self._pinned(table.host[region]), non_blocking=True)

    def send_cells(self, table: Table, cells: NDArray[np.intp]) -> None:
        places, values = self._indices([cells, table.host.take(cells)])
        table.device.view(-1).index_copy_(0, places, values.int())

    def fetch(self, tensor: torch.Tensor) -> Callable[[], list[Any]]:
        """Begin to copy a tensor's present values to the host. The function waits for them."""
        host = tensor.to("cpu", non_blocking=True, copy=True)  # Into pinned memory.
        copied = torch.get_device_module(self._where).Event()
        copied.record()

        def wait() -> list[Any]:
            copied.synchronize()
            return host.tolist()

        return wait

    def bucket(self, count: int) -> int:
        if count > _BUCKET_STEP:
            return count + -count % _BUCKET_STEP
        return max(_SMALLEST_BUCKET, 1 << (count - 1).bit_length())

    def record(self, run: Callable[[Kernels], Result]) -> Callable[[], Result]:
        eager = partial(run, self.kernels)
        return eager if self._pool is None else _Graph(eager, self._pool, self._capture_stream)

    def copy(
        self, source: torch.Tensor, numbers: Sequence[int], out: torch.Tensor, places: Sequence[int] | None = None
    ) -> None:
        rows, targets = self._indices([numbers, places or range(len(numbers))])
        out.index_copy_(0, targets, source.index_select(0, rows))

    def assign(self, target: torch.Tensor, source: torch.Tensor | None) -> None:
        if source is None:
            target.zero_()
        else:
            target.copy_(source)

    def _indices(self, lists: Sequence[ArrayLike]) -> torch.Tensor:
        return self._pinned(np.array(lists, np.int64)).to(self._where, non_blocking=True)

    def _pinned(self, values: NDArray[Any]) -> torch.Tensor:
        """Filled by numpy, since torch would wake a pool of threads for a large copy."""
        dtype = torch.from_numpy(values).dtype
        buffer = torch.empty(values.shape, dtype=dtype, pin_memory=self._where.type == "cuda")
        buffer.numpy()[...] = values
        return buffer
