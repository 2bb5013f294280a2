"""One rank's share of the model, on a thread that carries out the leader's commands in order."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import torch

from samebits_hicache import Move

from .._backend import KV, Outcome, Pools, Span, Traits
from .._devices import choose_device, load_backend
from .._options import EngineOptions
from .._runner import ModelBackend
from .meeting import Meeting
from .messages import Answer, Command, Failure, RankError
from .shares import share_of
from .wires import Wires

_log = logging.getLogger(__package__)

_SECONDS_TO_UNWIND = 3.0
_GRACE_SECONDS = 2.0
"""A rank that fails takes its peers' collectives with it. They keep quiet this long, so that it is the one named."""


class Rank:
    def __init__(
        self, meeting: Meeting, folder: Path, options: EngineOptions, reply: Callable[[Answer | Failure], None]
    ) -> None:
        self._meeting, self._folder, self._options, self._reply = meeting, folder, options, reply
        self._share = share_of(meeting.rank, options)
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="samebits-rank", daemon=True)
        self._thread.start()

    def obey(self, command: Command) -> None:
        self._inbox.put(command)

    def stop(self, *, in_step: bool) -> None:
        """After the commands so far, or else at once: then the thread may be waiting for a rank that is gone."""
        if not in_step:
            self._stopping.set()
        self._inbox.put(None)

    def join(self) -> None:
        """Wait for the thread after `stop`, and only briefly if that was not in step."""
        self._thread.join(_SECONDS_TO_UNWIND if self._stopping.is_set() else self._options.rank_timeout)

    def _run(self) -> None:
        try:
            while (command := self._inbox.get()) is not None and not self._stopping.is_set():
                value = getattr(self, command.method)(*command.arguments)
                if command.answer:
                    self._reply(Answer(value))
        except BaseException as error:
            if type(error) is not RuntimeError or not self._stopping.wait(_GRACE_SECONDS):
                failure = Failure.of(self._meeting.rank, error)
                if failure.kind is RankError or "_backend" in vars(self):  # A refusal to load needs no traceback.
                    _log.error("Rank %d failed", self._meeting.rank, exc_info=error)
                self._reply(failure)
        finally:
            vars(self).pop("_wires", None)
            if backend := vars(self).pop("_backend", None):
                backend.close()

    def load(self) -> Traits:
        meeting, options, share = self._meeting, self._options, self._share
        self._on_gpu = choose_device(options) == "cuda" and os.environ.get("TRITON_INTERPRET") != "1"
        if self._on_gpu:
            if (gpus := torch.cuda.device_count()) < meeting.local_size:
                raise ValueError(f"each of this machine's {meeting.local_size} ranks needs a GPU, and it has {gpus}")
            torch.cuda.set_device(meeting.local_rank)
        self._wires = Wires(meeting, share, nccl=self._on_gpu)
        options = attrs.evolve(options, threads=options.threads or max(1, _cores() // meeting.local_size))
        share = attrs.evolve(share, exchange=self._wires.exchange if share.strips > 1 else None)
        self._backend: ModelBackend = load_backend(self._folder, options, share)
        self._wires.device = self._backend.device
        return self._backend.traits

    def free_bytes(self) -> int:
        return self._backend.free_bytes() // (1 if self._on_gpu else self._meeting.local_size)

    def allocate(self, pools: Pools) -> None:
        self._backend.allocate(pools)

    def begin(self, slot: int, snapshot: int | None) -> None:
        self._backend.begin(slot, snapshot)

    def forward(self, spans: Sequence[Span]) -> list[Outcome] | None:
        """Every strip of the last stage samples, to the same tokens, so none has to be told."""
        rows = sum(len(span.tokens) for span in spans)
        if not self._share.first:
            self._wires.take(self._backend.incoming[:rows])
        hidden = self._backend.hidden_states(spans)
        if self._share.last:
            return self._backend.outcomes(spans, hidden)
        self._wires.pass_on(hidden[:rows])
        return None

    def settle(self, spans: Sequence[Span], accepted: Sequence[int]) -> None:
        self._backend.settle(spans, accepted)

    def read(self, slots: Sequence[tuple[str, int]]) -> list[bytes]:
        """This rank's part of each (component, slot)."""
        moves = self._moves(slots)
        self._backend.copy_out([move for move in moves if move.data]).wait()
        return [bytes(move.data) for move in moves]

    def write(self, slots: Sequence[tuple[str, int]], parts: Sequence[bytes]) -> None:
        moves = self._moves(slots)
        for move, part in zip(moves, parts, strict=True):
            move.data[:] = part
        self._backend.copy_in([move for move in moves if move.data]).wait()

    def _moves(self, slots: Sequence[tuple[str, int]]) -> list[Move]:
        traits, moves = self._backend.traits, []
        for component, slot in slots:
            size = traits.page_bytes if component == KV else traits.snapshot_bytes
            moves.append(Move(component, slot, self._backend.host_buffer(size) if size else memoryview(bytearray())))
        return moves


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
