"""The messages between ranks. They are pickled, so like all of torch.distributed they need a trusted network."""

from collections.abc import Sequence

import attrs

from .._api.options import EngineOptions
from .._checkpoint.files import CheckpointError
from .._runner.self_test import SelfTestError


class RankError(RuntimeError):
    """A rank has failed or is gone, which stops the engine."""


@attrs.frozen
class Start:
    """The leader's first message, once every rank has joined and has the model's files."""

    options: EngineOptions
    run: str
    """A new name for each start of the ranks."""
    first_ranks: list[int]
    """The first rank of each machine but the leader's."""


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
class Refusal:
    """The value of a reply, from a rank that could not do as it was told but can go on."""

    cause: str


def first_refusal(answers: Sequence[object]) -> str | None:
    """From every rank's answer. It names the rank, unless all say the same."""
    for rank, answer in enumerate(answers):
        if isinstance(answer, Refusal):
            return answer.cause if all(other == answer for other in answers) else f"rank {rank}: {answer.cause}"
    return None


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
class Leaving:
    """From a rank on another machine that has been told to stop. It works on until the leader shuts it down."""


@attrs.frozen
class Shutdown:
    """The last message on a control channel, in each direction."""

    cause: str | None = None
    """What went wrong, if anything did."""
