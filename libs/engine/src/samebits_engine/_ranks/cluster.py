"""The back end whose work is done by ranks.

It declares the whole model, and gathers pages and snapshots into the bytes that one process would have. So nothing
above it, and nothing stored, can tell the layout.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from samebits_hicache import Copied, Copy, Move

from .._backend import KV, Outcome, Pools, Span, Traits
from .._checkpoint import read_config
from .._model import Footprint
from .._model.footprint import Bytes
from .._options import EngineOptions
from .batches import MicroBatch, cut_batch, join_outcomes
from .crew import Crew
from .shares import check_divisible, share_of

_log = logging.getLogger(__package__)

_MICRO_BATCHES_PER_STAGE = 2
_SMALLEST_MICRO_BATCH = 4
"""In units of `Traits.cheap_rows`: each micro-batch reads the weights again."""


@attrs.frozen
class _Gathering:
    """Waiting for it raises if a rank has failed, so a block that was never filled is never stored."""

    futures: Sequence[Future[None]] = ()

    def done(self) -> bool:
        return all(future.done() for future in self.futures)

    def wait(self) -> None:
        for future in self.futures:
            future.result()


class Cluster:
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        config = read_config(folder)
        check_divisible(config, options)
        self._ranks = range(options.ranks)
        self._footprints = [Footprint(config, share_of(rank, options)) for rank in self._ranks]
        self._first_of_last_stage = options.ranks - options.tensor_parallel
        self._gathering = _Gathering()
        self._crew = Crew(folder, options)
        self.failure = self._crew.failure
        try:
            self.traits = self._common_traits(self._ask_all("load"), options.pipeline_parallel)
        except BaseException:
            self.close()
            raise
        _log.info("Ranks: %d pipeline stages of %d each", options.pipeline_parallel, options.tensor_parallel)

    def _common_traits(self, traits: Sequence[Traits], stages: int) -> Traits:
        first, whole = traits[0], self._footprints[0].whole
        for rank, other in enumerate(traits):
            for name in sorted({*first.numerics, *other.numerics}):
                if (ours := first.numerics.get(name)) != (theirs := other.numerics.get(name)):
                    raise ValueError(f"the ranks differ in their {name}: {ours} on rank 0, and {theirs} on rank {rank}")
        return attrs.evolve(
            first,
            page_bytes=whole.page_bytes,
            snapshot_bytes=whole.state_bytes,
            paced_tokens=first.paced_tokens and len(traits) * first.paced_tokens,
            running_extra_bytes=len(traits) * max(each.running_extra_bytes for each in traits),
            stages=stages,
        )

    def free_bytes(self) -> int:
        """For whole pages and states, of which the tightest rank can hold its part."""
        whole, limits = self._footprints[0].whole, []
        for free, own in zip(self._ask_all("free_bytes"), self._footprints, strict=True):
            parts = (own.page_bytes, whole.page_bytes), (own.state_bytes, whole.state_bytes)
            limits += [free * total // part for part, total in parts if part]
        return int(min(limits))

    def allocate(self, pools: Pools) -> None:
        self._ask_all("allocate", pools)

    def begin(self, slot: int, snapshot: int | None) -> None:
        self._crew.command(self._ranks, "begin", slot, snapshot)

    def forward(self, spans: Sequence[Span]) -> Iterator[Outcome]:
        rows, traits = sum(len(span.tokens) for span in spans), self.traits
        most = _MICRO_BATCHES_PER_STAGE * traits.stages if traits.stages > 1 else 1
        count = max(1, min(most, rows // (_SMALLEST_MICRO_BATCH * traits.cheap_rows)))
        batches, answering = cut_batch(spans, -(-rows // count)), [self._first_of_last_stage]
        sent = [self._crew.command(self._ranks, "forward", [*batch.values()], answering=answering) for batch in batches]
        return self._outcomes(batches, [future for (future,) in sent])

    def _outcomes(self, batches: Sequence[MicroBatch], futures: Sequence[Future[list[Outcome]]]) -> Iterator[Outcome]:
        """Runs when the results are taken. The earlier stages then learn which drafts were accepted."""
        parts: list[tuple[int, Outcome]] = []
        for batch, future in zip(batches, futures, strict=True):
            parts += zip(batch, outcomes := future.result(), strict=True)
            if any(span.checks for span in batch.values()):
                accepted = [len(outcome.accepted) for outcome in outcomes]
                self._crew.command(range(self._first_of_last_stage), "settle", [*batch.values()], accepted)
        yield from join_outcomes(parts)

    def host_buffer(self, size: int) -> memoryview:
        return np.empty(size, np.uint8).data

    def copy_out(self, moves: Sequence[Move]) -> Copy:
        answers = self._crew.command(self._ranks, "read", _slots(moves), answering=self._ranks)
        self._gathering = _Gathering([Future() for _ in answers])
        for answer, footprint, placed in zip(answers, self._footprints, self._gathering.futures, strict=True):
            answer.add_done_callback(functools.partial(_place, moves, footprint, placed))
        return self._gathering

    def copy_in(self, moves: Sequence[Move]) -> Copy:
        self._gathering.wait()  # It may be filling these very buffers.
        for rank, footprint in enumerate(self._footprints):
            parts = [b"".join(view.tobytes() for view in _views(move, footprint)) for move in moves]
            self._crew.command([rank], "write", _slots(moves), parts)
        return Copied()

    def close(self) -> None:
        self._crew.close()

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        return [each.result() for each in self._crew.command(self._ranks, method, *arguments, answering=self._ranks)]


def _slots(moves: Sequence[Move]) -> list[tuple[str, int]]:
    return [(move.component, move.slot) for move in moves]


def _views(move: Move, footprint: Footprint) -> list[Bytes]:
    whole = np.frombuffer(move.data, np.uint8)
    return footprint.within_page(whole) if move.component == KV else footprint.within_state(whole)


def _place(moves: Sequence[Move], footprint: Footprint, placed: Future[None], answer: Future[list[bytes]]) -> None:
    """Put one rank's parts where they belong in the whole blocks."""
    try:
        for move, part in zip(moves, answer.result(), strict=True):
            values = np.frombuffer(part, np.uint8)
            for view in _views(move, footprint):
                view[...], values = values[: view.size].reshape(view.shape), values[view.size :]
    except Exception as error:
        placed.set_exception(error)
    else:
        placed.set_result(None)
