"""The back end whose work is done by a group of workers, one for each rank.

It presents the whole model, and gathers pages and snapshots into the bytes that a single process would hold. So neither
the scheduler nor a store can tell the parallel layout.
"""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from samebits_hicache import Copied, Copy, Move

from .._api.images import Image
from .._api.options import EngineOptions
from .._backend import KV, BackendInfo, PoolSizes, ScheduledChunk, StepOutput, pages_per_rank
from .._checkpoint.adapter import Adapter
from .._checkpoint.files import CheckpointError
from .._layers.cache_spec import Scope
from .._models.adapters import read_adapter
from .._models.fingerprint import config_numerics
from .._models.registry import read_config
from .._runner.cache_layout import Bytes, CacheLayout
from .._runner.context_attention import BUFFER_SHARE
from .._runner.host_memory import HostTiers, require_free
from .chunk_updates import ChunkUpdate, UpdateWriter
from .messages import Refusal, first_refusal
from .micro_batches import merge_outputs, split_batch
from .sharding import check_layout, shard_of
from .weight_updates import disagreement, update_ranks
from .worker_group import WorkerGroup

_log = logging.getLogger(__package__)

_MICRO_BATCHES_PER_STAGE = 2
_SMALLEST_MICRO_BATCH = 4
"""In units of `BackendInfo.cheap_rows`, because each micro-batch reads the weights again."""


@attrs.frozen
class _Gathering:
    """A copy from all ranks. `wait` raises if one has failed, so a block that was never filled is never stored."""

    futures: Sequence[Future[None]] = ()

    def done(self) -> bool:
        return all(future.done() for future in self.futures)

    def wait(self) -> None:
        for future in self.futures:
            future.result()


class DistributedBackend:
    def __init__(self, checkpoint: Path, options: EngineOptions) -> None:
        self._config = config = read_config(checkpoint)
        check_layout(config, options)
        self._ranks = range(options.ranks)
        shards = [shard_of(rank, options, config) for rank in self._ranks]
        self._cache_layouts = [CacheLayout(config, shard) for shard in shards]
        self._first_of_last_stage = options.ranks - options.ranks // options.pipeline_parallel
        self._gathering = _Gathering()
        self._updates = UpdateWriter()
        tiers = HostTiers.of(options)
        require_free(needs := tiers.needs(self._cache_layouts[0].whole.payloads))
        self._workers = WorkerGroup(checkpoint, options)
        self.failure, self.leaving = self._workers.failure, self._workers.leaving
        try:
            self.info = self._common_info(self._ask_all("load", shards, tiers), options.pipeline_parallel)
            require_free(needs)  # Again, now that the ranks have taken their part.
            self._ask_all("take_images", self._ask_first("mrope_section"))
        except BaseException as error:
            self.blame(error)
            self.close()
            raise
        _log.info(
            "Ranks: %d pipeline stages of %d each, with the weights in %d shards and each sequence's KV in %d shares",
            options.pipeline_parallel,
            options.ranks // options.pipeline_parallel,
            shards[0].tp_size,
            shards[0].cp_size,
        )

    def _common_info(self, info: Sequence[BackendInfo], stages: int) -> BackendInfo:
        first, whole, copies = info[0], self._cache_layouts[0].whole, self._cache_layouts[0].shard.copies
        if cause := disagreement([each.numerics for each in info]):
            raise ValueError(cause)
        if not config_numerics(whole.config).items() <= first.numerics.items():
            raise CheckpointError(
                "config.json changed while the model was being loaded; start again once it is complete"
            )
        return attrs.evolve(
            first,
            page_bytes=whole.page_bytes,
            snapshot_bytes=whole.state_bytes,
            paced_tokens=first.paced_tokens and len(info) // copies * first.paced_tokens,
            state_copies=copies,
            running_extra_bytes=len(info) * max(each.running_extra_bytes for each in info),
            stages=stages,
            asynchronous=False,
        )

    def free_bytes(self) -> int:
        """The room for whole pages and states, as limited by the rank that has the least for its shard of them."""
        whole, limits = self._cache_layouts[0].whole, []
        for free, own in zip(self._ask_all("free_bytes"), self._cache_layouts, strict=True):
            share = (1 + BUFFER_SHARE) / own.shard.cp_size if own.shard.cp_size > 1 else 1
            parts = (share * own.page_bytes, whole.page_bytes), (own.state_bytes / own.shard.copies, whole.state_bytes)
            limits += [free * total // part for part, total in parts if part]
        return int(min(limits))

    def allocate(self, pools: PoolSizes) -> None:
        self._rank_pages = pages_per_rank(pools, self.info.context_ranks)
        self._ask_all("allocate", pools)

    def begin(self, slot: int, snapshot: int | None) -> None:
        self._updates.begin(slot)
        self._workers.command(self._ranks, "begin", slot, snapshot)

    def forward(self, chunks: Sequence[ScheduledChunk]) -> Iterator[StepOutput]:
        rows, info = sum(len(chunk.tokens) for chunk in chunks), self.info
        most = _MICRO_BATCHES_PER_STAGE * info.stages if info.stages > 1 else 1
        count = max(1, min(most, rows // (_SMALLEST_MICRO_BATCH * info.cheap_rows)))
        sent = []
        for batch in split_batch(chunks, -(-rows // count)):
            updates = self._updates.write([*batch.values()])
            (answer,) = self._workers.command(self._ranks, "forward", updates, answering=[self._first_of_last_stage])
            sent.append((list(batch), updates, answer))
        return self._outputs(sent)

    def _outputs(
        self, sent: Sequence[tuple[list[int], list[ChunkUpdate], Future[list[StepOutput]]]]
    ) -> Iterator[StepOutput]:
        """Runs when the results are taken. The earlier stages then learn which drafts were accepted."""
        parts: list[tuple[int, StepOutput]] = []
        for numbers, updates, answer in sent:
            parts += zip(numbers, outputs := answer.result(), strict=True)
            if any(update.chunk.verify for update in updates):
                chunks, accepted = [update.chunk for update in updates], [len(output.accepted) for output in outputs]
                self._workers.command(range(self._first_of_last_stage), "roll_back", chunks, accepted)
        yield from merge_outputs(parts)

    def encode_image(self, key: str, image: Image | None, tokens: int) -> bytes | None:
        """Rank 0 has the tower. The embeddings reach the other ranks with the chunks."""
        answer: bytes | Refusal | None = self._ask_first("encode_image", key, image, tokens)
        if isinstance(answer, Refusal):
            raise RuntimeError(f"rank 0 could not encode an image: {answer.cause}")
        return answer

    def drop_image(self, key: str) -> None:
        self._workers.command([0], "drop_image", key)

    def update_weights(self, weights: Path | Mapping[str, Any]) -> None:
        def send(rank: int, *arguments: object) -> Future[Any]:
            return self._workers.command([rank], "update_weights", *arguments, answering=[rank], copy=False)[0]

        tied, tower = self._config.tie_word_embeddings, self.info.vision is not None
        new = update_ranks(self._ranks, send, weights, tied=tied, tower=tower)
        self.info = attrs.evolve(
            self.info, fingerprint=new.fingerprint, numerics=new.numerics, kept_mtp=new.kept_mtp, vision=new.vision
        )

    def read_adapter(self, source: Path | Mapping[str, Any], config: Mapping[str, Any] | None = None) -> Adapter:
        """Only the leader reads it, so the other machines need no copy of its folder."""
        return read_adapter(source, config, self._config)

    def load_adapter(self, slot: int, adapter: Adapter | None) -> None:
        """If a rank has no room for it, the slot is emptied on all."""
        if cause := first_refusal(self._ask_all("load_adapter", slot, adapter)):
            self._ask_all("load_adapter", slot, None)
            raise ValueError(cause)

    def host_buffer(self, size: int) -> memoryview:
        return np.empty(size, np.uint8).data

    def copy_out(self, moves: Sequence[Move]) -> Copy:
        self._gathering = _Gathering([Future() for _ in self._ranks])
        for rank, cache_layout, placed in zip(self._ranks, self._cache_layouts, self._gathering.futures, strict=True):
            own = self._moves_on(cache_layout, moves)
            (answer,) = self._workers.command([rank], "read", _slots(own), answering=[rank])
            answer.add_done_callback(functools.partial(_place, own, cache_layout, placed))
        return self._gathering

    def copy_in(self, moves: Sequence[Move]) -> Copy:
        self._gathering.wait()  # It may be filling these very buffers.
        for rank, cache_layout in enumerate(self._cache_layouts):
            own = self._moves_on(cache_layout, moves)
            parts = [b"".join(view.tobytes() for view in _views(move, cache_layout)) for move in own]
            self._workers.command([rank], "write", _slots(own), parts)
        return Copied()

    def _moves_on(self, rank: CacheLayout, moves: Sequence[Move]) -> list[Move]:
        """All snapshots, and the pages that the rank holds under their numbers there."""
        pages = range(rank.shard.cp_rank * self._rank_pages, (rank.shard.cp_rank + 1) * self._rank_pages)
        return [
            attrs.evolve(move, slot=move.slot - pages.start) if move.component == KV else move
            for move in moves
            if move.component != KV or move.slot in pages
        ]

    def blame(self, cause: BaseException | str) -> None:
        """The leader is about to close because of this."""
        self._workers.blame(f"rank 0: {str(cause) or type(cause).__name__}")

    def close(self) -> None:
        self._workers.close()

    def _ask_first(self, method: str, *arguments: object) -> Any:
        return self._workers.command([0], method, *arguments, answering=[0])[0].result()

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        return [each.result() for each in self._workers.command(self._ranks, method, *arguments, answering=self._ranks)]


def _slots(moves: Sequence[Move]) -> list[tuple[str, int]]:
    return [(move.component, move.slot) for move in moves]


def _views(move: Move, cache_layout: CacheLayout) -> list[Bytes]:
    scope = Scope.TOKEN if move.component == KV else Scope.SEQUENCE
    return cache_layout.within(np.frombuffer(move.data, np.uint8), scope)


def _place(moves: Sequence[Move], cache_layout: CacheLayout, placed: Future[None], answer: Future[list[bytes]]) -> None:
    """Copy one rank's shards to their places in the whole blocks."""
    try:
        for move, part in zip(moves, answer.result(), strict=True):
            values = np.frombuffer(part, np.uint8)
            for view in _views(move, cache_layout):
                view[...], values = values[: view.size].reshape(view.shape), values[view.size :]
    except Exception as error:
        placed.set_exception(error)
    else:
        placed.set_result(None)
