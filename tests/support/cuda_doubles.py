"""Stand-ins for CUDA graphs, CUDA streams and FlashInfer, which follow their documented rules on a CPU.

They test the code around those, and say nothing of the real ones.
"""

import collections
import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from samebits_row_kernels import reference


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
    def capture(self, pool, capture_error_mode):
        launch = InterpretedFunction.run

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


class Streams(TorchDispatchMode):
    """A `torch.cuda` whose copies wait in queues until `drain`, where one stream runs ahead as far as events allow."""

    def __init__(self):
        super().__init__()
        self.compute = self._current = collections.deque()
        self.bus = collections.deque()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        run = functools.partial(operation, *arguments, **options or {})
        if not operation._schema.is_mutable:
            return run()
        self._current.append(lambda: run() is not None)
        return arguments[0]

    def Stream(self):
        return self.bus

    def Event(self):
        reached = []
        return SimpleNamespace(
            record=lambda stream: stream.append(lambda: not reached.append(True)),
            wait=lambda stream: stream.append(lambda: bool(reached)),
            query=lambda: bool(reached),
        )

    def current_stream(self, device):
        return self.compute

    @contextlib.contextmanager
    def stream(self, stream):
        self._current = stream
        yield
        self._current = self.compute

    def drain(self, favourite):
        while self.compute or self.bus:
            next(queue for queue in (favourite, self.compute, self.bus) if queue and queue[0]()).popleft()


class PagedPrefill:
    """FlashInfer's `BatchPrefillWithPagedKVCacheWrapper`."""

    def __init__(self, float_workspace_buffer, kv_layout, *, backend):
        assert (kv_layout, backend) == ("HND", "fa2")

    def plan(self, **plan):
        assert {each.dtype for each in plan.values() if torch.is_tensor(each)} == {torch.int32}
        assert plan["causal"]
        self._plan = SimpleNamespace(**plan)

    def run(self, q, paged_kv_cache):
        plan, outputs = self._plan, []
        assert (q.shape, q.dtype) == ((plan.qo_indptr[-1], plan.num_qo_heads, plan.head_dim_qk), plan.q_data_type)
        for n, last in enumerate(plan.paged_kv_last_page_len):
            pages = plan.paged_kv_indices[plan.paged_kv_indptr[n] : plan.paged_kv_indptr[n + 1]]
            length = (len(pages) - 1) * plan.page_size + last
            k, v = (half[pages].transpose(1, 2).flatten(0, 1)[:length] for half in paged_kv_cache)
            outputs.append(reference.attend(q[plan.qo_indptr[n] : plan.qo_indptr[n + 1]], k, v))
        return torch.cat(outputs).to(q.dtype)


FLASHINFER = SimpleNamespace(__version__="0.0", BatchPrefillWithPagedKVCacheWrapper=PagedPrefill)
