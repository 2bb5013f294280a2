"""One rank's shard of the model, on a thread that runs the leader's commands in order."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import torch

from samebits_hicache import Move
from samebits_row_kernels import available_cores

from .._api.images import Image
from .._api.options import EngineOptions
from .._backend import KV, BackendInfo, PoolSizes, ScheduledChunk, StepOutput
from .._checkpoint.adapter import Adapter
from .._layers.shard import Shard
from .._runner.devices import choose_device, load_runner
from .._runner.host_memory import HostTiers
from .._runner.model_runner import ModelRunner
from .chunk_updates import ChunkUpdate, UpdateReader
from .collectives import Collectives
from .messages import Command, Failure, RankError, Refusal, Reply
from .rendezvous import Rendezvous
from .weight_updates import RankUpdate

_log = logging.getLogger(__package__)

_SECONDS_TO_UNWIND = 3.0
_GRACE_SECONDS = 2.0
"""A failing rank also breaks its peers' collectives. They wait this long to report, so that its error is first."""


class Worker:
    def __init__(
        self, rendezvous: Rendezvous, checkpoint: Path, options: EngineOptions, reply: Callable[[Reply | Failure], None]
    ) -> None:
        self._rendezvous, self._checkpoint, self._options, self._reply = rendezvous, checkpoint, options, reply
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._updates = UpdateReader()
        self._thread = threading.Thread(target=self._run, name="samebits-rank", daemon=True)
        self._thread.start()

    def submit(self, command: Command) -> None:
        self._inbox.put(command)

    def stop(self, *, graceful: bool) -> None:
        """Stop after the queued commands if `graceful`, or else at once: the thread may be waiting for a dead rank."""
        if not graceful:
            self._stopping.set()
        self._inbox.put(None)

    def join(self) -> None:
        """Wait for the thread after `stop`, and only briefly if that was not graceful."""
        self._thread.join(_SECONDS_TO_UNWIND if self._stopping.is_set() else self._options.rank_timeout)

    def _run(self) -> None:
        try:
            while (command := self._inbox.get()) is not None and not self._stopping.is_set():
                value = getattr(self, command.method)(*command.arguments)
                if command.answer:
                    self._reply(Reply(value))
        except BaseException as error:
            if type(error) is not RuntimeError or not self._stopping.wait(_GRACE_SECONDS):
                failure = Failure.of(self._rendezvous.rank, error)
                if failure.kind is RankError or "_backend" in vars(self):  # A refusal to load needs no traceback.
                    _log.error("Rank %d failed", self._rendezvous.rank, exc_info=error)
                self._reply(failure)
        finally:
            vars(self).pop("_collectives", None)
            if update := vars(self).pop("_weight_update", None):
                update.close()
            if backend := vars(self).pop("_backend", None):
                backend.close()

    def load(self, shards: Sequence[Shard], tiers: HostTiers) -> BackendInfo:
        """The `tiers` are the leader's, so only the ranks on its machine leave room for them."""
        rendezvous, options = self._rendezvous, self._options
        self._shard = shard = shards[rendezvous.rank]
        self._on_gpu = choose_device(options) == "cuda" and os.environ.get("TRITON_INTERPRET") != "1"
        if self._on_gpu:
            if (gpus := torch.cuda.device_count()) < rendezvous.local_size:
                raise ValueError(f"each of this machine's {rendezvous.local_size} ranks needs a GPU, and it has {gpus}")
            torch.cuda.set_device(rendezvous.local_rank)
        self._collectives = Collectives(rendezvous, shard, nccl=self._on_gpu)
        options = attrs.evolve(options, threads=options.threads or max(1, available_cores() // rendezvous.local_size))
        all_gather = self._collectives.all_gather if shard.tp_size > 1 else None
        shard = attrs.evolve(
            shard, all_gather=all_gather, context_group=self._collectives if shard.cp_size > 1 else None
        )
        own_tiers = tiers if rendezvous.beside_leader else None
        self._backend: ModelRunner = load_runner(self._checkpoint, options, shard, own_tiers)
        self._collectives.device = self._backend.device
        self._weight_update = RankUpdate(self._backend, self._exchange)
        return self._backend.info

    def free_bytes(self) -> int:
        return self._backend.free_bytes() // (1 if self._on_gpu else self._rendezvous.local_size)

    def mrope_section(self) -> tuple[int, int, int] | None:
        return self._backend.mrope_section

    def take_images(self, mrope_section: tuple[int, int, int] | None) -> None:
        self._backend.mrope_section = mrope_section

    def encode_image(self, key: str, image: Image | None, tokens: int) -> bytes | Refusal | None:
        """No other rank takes part, so a failure, as for lack of memory, need not stop them."""
        try:
            return self._backend.encode_image(key, image, tokens)
        except Exception as error:
            return Refusal(f"{type(error).__name__}: {error}")

    def drop_image(self, key: str) -> None:
        self._backend.drop_image(key)

    def allocate(self, pools: PoolSizes) -> None:
        self._backend.allocate(pools)

    def begin(self, slot: int, snapshot: int | None) -> None:
        self._updates.begin(slot)
        self._backend.begin(slot, snapshot)

    def forward(self, updates: Sequence[ChunkUpdate]) -> list[StepOutput] | None:
        """Every rank of the last stage samples the same tokens, so none has to be broadcast."""
        chunks = [self._updates.read(update) for update in updates]
        rows = sum(len(chunk.tokens) for chunk in chunks)
        if not self._shard.is_first_stage:
            self._collectives.receive_from_previous_stage(self._backend.incoming[:rows])
        hidden = self._backend.hidden_states(chunks)
        if self._shard.is_last_stage:
            return list(self._backend.outputs(chunks, hidden))
        self._collectives.send_to_next_stage(hidden[:rows])
        return None

    def roll_back(self, chunks: Sequence[ScheduledChunk], accepted: Sequence[int]) -> None:
        self._backend.roll_back(chunks, accepted)

    def update_weights(self, step: str, *arguments: object) -> object:
        return self._weight_update.take(step, *arguments)

    def _exchange(self, answer: object) -> object:
        """Answer a command before it has ended, and wait for the last argument of the next."""
        self._reply(Reply(answer))
        if (command := self._inbox.get()) is None:
            self._inbox.put(None)
            raise RankError("the ranks are stopping")
        return command.arguments[-1]

    def load_adapter(self, slot: int, adapter: Adapter | None) -> Refusal | None:
        try:
            self._backend.load_adapter(slot, adapter)
        except ValueError as error:
            return Refusal(str(error))
        return None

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
        info, moves = self._backend.info, []
        for component, slot in slots:
            size = info.page_bytes if component == KV else info.snapshot_bytes
            moves.append(Move(component, slot, memoryview(bytearray(size))))
        return moves
