"""A stand-in for two CUDA streams and their events, which follows their documented rules on a CPU."""

import collections
import contextlib
import functools

from torch.utils._python_dispatch import TorchDispatchMode


class Event:
    def __init__(self, streams):
        self._streams, self._reached = streams, False

    def record(self, stream):
        stream.append(lambda: setattr(self, "_reached", True) or True)

    def wait(self, stream):
        stream.append(self.query)

    def query(self):
        return self._reached

    def synchronize(self):
        self._streams.waits += 1
        while not self._reached:
            self._streams.advance()


class Streams(TorchDispatchMode):
    """A `torch.cuda` whose writes wait in queues. The stream named `ahead` runs first whenever events allow."""

    def __init__(self, ahead):
        super().__init__()
        self.compute = self._current = collections.deque()
        self.bus = collections.deque()
        self._ahead = getattr(self, ahead)
        self.waits = 0
        self.launches = []
        """The stream and the arguments of each write."""
        self.allocations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        run = functools.partial(operation, *arguments, **options or {})
        if not operation._schema.is_mutable:
            self.allocations += [] if operation.is_view else [operation]
            return run()
        self.launches.append(("bus" if self._current is self.bus else "compute", arguments))
        self._current.append(lambda: [run()])
        return (options or {}).get("out", arguments[0]) if operation._schema.returns else None

    def Stream(self):
        return self.bus

    def Event(self):
        return Event(self)

    def current_stream(self, device):
        return self.compute

    @contextlib.contextmanager
    def stream(self, stream):
        self._current = stream
        yield
        self._current = self.compute

    def advance(self):
        next(queue for queue in (self._ahead, self.compute, self.bus) if queue and queue[0]()).popleft()

    def drain(self):
        while self.compute or self.bus:
            self.advance()
