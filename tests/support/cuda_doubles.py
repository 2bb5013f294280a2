"""Stand-ins for CUDA graphs and for a card's memory, which follow their documented rules on a CPU.

They test the code around those, and say nothing of the real ones.
"""

import contextlib
import functools
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction


class Graph(TorchDispatchMode):
    """Capturing changes no tensor. Replaying runs no Python of the caller's, and uses the addresses of the capture."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        run = functools.partial(operation, *arguments, **options or {})
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait for a value"
        if operation._schema.is_mutable:
            self.calls.append(run)
            return arguments[0]
        result = run()
        if not operation.is_view and "empty" not in operation.__name__:
            self.calls.append(lambda: result.copy_(run()))
        return result

    @contextlib.contextmanager
    def capture(self, pool, capture_error_mode, stream=None):
        launch, self.stream = InterpretedFunction.run, stream

        def record(*arguments, **options):
            self.calls.append(functools.partial(launch, *arguments, **options))

        with self, mock.patch.object(InterpretedFunction, "run", record):
            yield

    def replay(self):
        self.replays += 1
        for call in self.calls:
            call()


def use_graphs(monkeypatch):
    monkeypatch.setattr("torch.cuda.CUDAGraph", Graph)
    monkeypatch.setattr("torch.cuda.graph", Graph.capture)
    monkeypatch.setattr("torch.cuda.graph_pool_handle", object)
    monkeypatch.setattr("samebits_engine._runner.cuda.runner.CudaRunner._captures", lambda backend: True)


class Memory(TorchDispatchMode):
    """A card that holds every tensor made on this thread. Like torch's allocator, it keeps freed memory until asked."""

    def __init__(self, monkeypatch, capacity):
        super().__init__()
        self.capacity, self.reserved, self._sizes = capacity, 0, {}
        monkeypatch.setattr("torch.cuda.mem_get_info", lambda where: (self.capacity - self.reserved, self.capacity))
        monkeypatch.setattr("torch.cuda.empty_cache", lambda: setattr(self, "reserved", self.allocated))
        runner = "samebits_engine._runner.cuda.runner.CudaRunner"
        monkeypatch.setattr(f"{runner}.free_bytes", lambda backend: backend._measure_free_bytes())

    @property
    def allocated(self):
        return sum(self._sizes.values())

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if storage.resizable() and storage.device.type == "cpu" and id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage))
                self.reserved = max(self.reserved, self.allocated)
                if self.allocated > self.capacity:
                    raise torch.OutOfMemoryError("out of memory")
        return result
