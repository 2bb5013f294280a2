"""The messages between ranks. They are pickled, so like all of torch.distributed they need a trusted network."""

import attrs

from .._checkpoint.files import CheckpointError
from .._runner.self_test import SelfTestError


class RankError(RuntimeError):
    """A rank has failed or is gone, which stops the engine."""


@attrs.frozen
class Command:
    """A call of a method of `Worker`."""

    method: str
    arguments: tuple[object, ...]
    answer: bool


@attrs.frozen
class Reply:
    value: object


@attrs.frozen
class Failure:
    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "Failure":
        """An error that the user can fix keeps the type that it has in a single process."""
        for kind in (CheckpointError, SelfTestError, ValueError):
            if isinstance(error, kind):
                return cls(kind, f"rank {rank}: {error}")
        return cls(RankError, f"rank {rank} failed: {type(error).__name__}: {error}")

    def error(self) -> Exception:
        return self.kind(self.message)


@attrs.frozen
class Shutdown:
    """The last message on a control channel, in each direction."""

    cause: str | None = None
    """What went wrong, if anything did."""
