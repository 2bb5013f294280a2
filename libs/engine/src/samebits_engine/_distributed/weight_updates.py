"""A weight update on all ranks. None writes until all have checked, and if one fails to write, all restore.

Each rank reads files for itself. Tensors stay with the leader, and a rank asks for its rows a piece at a time: it
answers a command with `_Wanted`, the next command brings the piece, and so on until it has the real answer.
"""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from .._backend import BackendInfo
from .._checkpoint.arrays import Array, bits_of, from_bits
from .._checkpoint.files import CheckpointError
from .._checkpoint.named_tensors import Manifest, NamedTensors, TensorWeights
from .._checkpoint.weight_source import TensorSlice
from .._runner.model_runner import ModelRunner
from .._runner.model_weights import Update, WeightsLostError, refusing
from .messages import Refusal, first_refusal

Send = Callable[..., "concurrent.futures.Future[Any]"]
"""Takes a rank, the name of a method of `RankUpdate` and its arguments."""


@attrs.frozen
class _Wanted:
    part: TensorSlice


@attrs.frozen
class _Piece:
    bits: Array
    dtype: torch.dtype


def update_ranks(
    ranks: range, send: Send, weights: Path | Mapping[str, Any], *, tied: bool, tower: bool
) -> BackendInfo:
    """On the leader. Returns rank 0's new info, and raises as `Backend.update_weights` does."""
    tensors: NamedTensors | None = None
    with refusing():
        if isinstance(weights, Path):
            offer: Path | Manifest = weights.absolute()
        else:
            offer = (tensors := NamedTensors(weights, tied=tied, tower=tower)).manifest

    def ask(step: str, *arguments: object) -> list[Any]:
        answers, awaited = {}, {send(rank, step, *arguments): rank for rank in ranks}
        while awaited:
            for future in concurrent.futures.wait(awaited, return_when=concurrent.futures.FIRST_COMPLETED).done:
                rank = awaited.pop(future)
                answers[rank] = answer = future.result()
                if tensors and isinstance(answer, _Wanted):
                    awaited[send(rank, "piece", _attempt(_piece_of, tensors, answer.part))] = rank
        return [answers[rank] for rank in ranks]

    checked = ask("check", offer)
    if cause := first_refusal(checked) or disagreement(checked):
        ask("close")
        raise CheckpointError(cause)
    written = ask("write")
    if cause := first_refusal(written) or first_refusal([_attempt(tensors.confirm)] if tensors else []):
        if lost := first_refusal(ask("restore", cause)):
            raise WeightsLostError(lost)
        raise CheckpointError(f"{cause}. The old weights have been restored")
    info: BackendInfo = ask("adopt")[0]
    return info


def disagreement(numerics: Sequence[Mapping[str, str]]) -> str | None:
    """How the ranks differ, if they do."""
    for rank, other in enumerate(numerics):
        for name in sorted({*numerics[0], *other}):
            if (ours := numerics[0].get(name)) != (theirs := other.get(name)):
                return f"the ranks differ in their {name}: {ours} on rank 0, and {theirs} on rank {rank}"
    return None


class RankUpdate:
    """One rank's side. The public methods are the steps, which the leader names."""

    def __init__(self, runner: ModelRunner, exchange: Callable[[object], Any]) -> None:
        """`exchange` answers the present command, and returns the argument of the next."""
        self._runner, self._exchange = runner, exchange
        self._files = contextlib.ExitStack()
        self._update: Update
        self._turn, self._in_step = threading.Lock(), False

    def take(self, step: str, *arguments: object) -> Any:
        """A failure becomes the answer, since the other ranks must hear of it and go on."""
        self._in_step = True
        answer = _attempt(getattr(self, step), *arguments)
        with self._turn:  # Threads that were reading ahead when the step failed must not ask after its answer.
            self._in_step = False
        return answer

    def check(self, weights: Path | Manifest) -> Mapping[str, str]:
        with refusing():
            if isinstance(weights, Path):
                self._update = self._runner.weights.check_files(weights, self._files)
            else:
                source = TensorWeights(weights, self._fetch, confirm=lambda: None)
                self._update = self._runner.weights.check(source, None, weights.ordinary)
        return self._update.version.numerics

    def write(self) -> None:
        self._runner.weights.write(self._update)

    def adopt(self) -> BackendInfo:
        self._runner.weights.adopt(self._update)
        self._runner.name_weights()
        self.close()
        return self._runner.info

    def restore(self, cause: str) -> None:
        with contextlib.closing(self):
            self._runner.weights.restore(self._update, cause)

    def close(self) -> None:
        vars(self).pop("_update", None)
        self._files.close()

    def _fetch(self, part: TensorSlice) -> torch.Tensor:
        pieces = [self._fetch_piece(piece) for piece in part.pieces()]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def _fetch_piece(self, part: TensorSlice) -> torch.Tensor:
        with self._turn:
            piece = self._exchange(_Wanted(part)) if self._in_step else Refusal("the update has ended")
        if isinstance(piece, Refusal):
            raise CheckpointError(piece.cause)
        return from_bits(piece.bits, piece.dtype)


def _piece_of(tensors: NamedTensors, part: TensorSlice) -> _Piece:
    """As an array, since a tensor is pickled with all the memory of which it is a view."""
    values = tensors.read(part)
    return _Piece(bits_of(values), values.dtype)


def _attempt(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return Refusal(str(error) or type(error).__name__)
