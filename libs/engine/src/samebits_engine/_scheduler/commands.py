"""The queue through which other threads reach the engine's thread.

Neither queue of the standard library will do. Before Python 3.13, `SimpleQueue.get` ignores a timeout that runs out
before it has begun to wait, which would leave a prefetch unpolled until the next request. `Queue.put` deadlocks if a
finaliser or a signal handler calls it while its own thread is in the queue, and those may cancel a job.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable

Command = Callable[[], None]


class CommandQueue:
    def __init__(self) -> None:
        self._commands: deque[Command] = deque()
        self._arrival = threading.Lock()
        """Released when a command arrives."""
        self._arrival.acquire()

    def __len__(self) -> int:
        return len(self._commands)

    def put(self, command: Command) -> None:
        self._commands.append(command)
        with contextlib.suppress(RuntimeError):  # An earlier command has released it.
            self._arrival.release()

    def take_all(self, timeout: float | None) -> list[Command]:
        """Wait for a command, for at most `timeout` seconds, and return all that there are. For one thread only."""
        self._arrival.acquire(timeout=-1 if timeout is None else timeout)
        return [self._commands.popleft() for _ in range(len(self._commands))]
