"""The seam between the scheduler, which decides, and a back end, which computes.

The scheduler deals in integers alone: pages of KV, running slots and snapshot slots. What they hold is the back
end's business. A position counts tokens: the snapshot at position p is the state after tokens [0, p).
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from samebits_hicache import Device

from ._api.events import ErrorInfo, Token
from ._api.requests import Sampling

KV, SNAPSHOT = "kv", "snapshot"
"""The components of a `Move`, whose slot is a page or a snapshot slot."""


def fingerprint_of(numerics: Mapping[str, str]) -> str:
    return "sb_" + hashlib.sha256(json.dumps(numerics, sort_keys=True).encode()).hexdigest()[:32]


@attrs.frozen(kw_only=True)
class BackendInfo:
    """What a back end with a loaded model declares."""

    fingerprint: str
    numerics: Mapping[str, str] = attrs.field(factory=dict)
    """The named parts from which the fingerprint is made, so that two servers can say how they differ."""
    vocabulary: int
    context: int
    end_tokens: frozenset[int]
    page_tokens: int
    cut_grid: int
    snapshot_grid: int
    decode_equals_prefill: bool
    page_bytes: int
    snapshot_bytes: int
    """0 for a model without recurrent layers, which needs no snapshots."""
    mtp: bool = False
    """Pages and snapshots hold the MTP head's state too, and a span may ask for guesses."""
    cheap_rows: int = 16
    """About how many rows take as long to compute as the weights take to read."""
    paced_tokens: int | None = None
    """How many prompt tokens a decoding stream waits for in one step, by default."""
    stages: int = 1
    """How many batches can be computed at a time."""
    batch_invariant: bool = True
    """False if bits may change with the batch or with the cuts. Such state must never outlive the process."""
    self_test_tokens: int = 0
    """The length of the prompt on which the promise is tried at start-up, or 0 for no such test."""
    memory_fraction: float = 0.4
    """How much of the free memory the pools take by default."""
    default_max_running: int = 32
    """The most requests that run at a time by default."""
    running_extra_bytes: int = 0
    """What a running slot holds beyond a snapshot."""

    @property
    def state_format(self) -> str:
        """Keys stored state. The MTP head changes no logit, and so no fingerprint, but it adds to every block."""
        return f"{self.fingerprint}+mtp" if self.mtp else self.fingerprint


@attrs.frozen(kw_only=True)
class PoolSizes:
    """How many of each slot there are. Each kind is numbered from 0."""

    pages: int
    running: int
    snapshots: int
    step_tokens: int
    """The most rows that one step holds."""
    drafts: int = 0
    """The most draft tokens that are being verified at a time. Each needs a state to roll back to."""


@attrs.frozen(kw_only=True)
class SamplingInput:
    """Choose the token at the end of a span."""

    sampling: Sampling
    seed: int
    choice: int
    prompt: Sequence[int]
    output: Sequence[int]
    allowed: NDArray[np.int32] | None = None


@attrs.frozen(kw_only=True)
class ScheduledChunk:
    """Consecutive tokens of one sequence, to be computed in this step."""

    slot: int
    """The running slot, whose state is at `start` now and at the span's end afterwards."""
    start: int
    tokens: Sequence[int]
    pages: Sequence[int]
    """The sequence's KV pages from position 0 to at least the span's end."""
    snapshots: Sequence[tuple[int, int]] = ()
    """(position, snapshot slot) pairs to write in passing, at distinct positions with start < position <= end."""
    targets: Sequence[int] = ()
    """Tokens to score: targets[i] is the one that follows tokens[i]."""
    sample: SamplingInput | None = None
    top_logprobs: int = 0
    decode: bool = False
    """The span is one output token and its drafts. Where decode differs from prefill, this alone tells them apart."""
    verify: Sequence[SamplingInput] = ()
    """The span ends in this many drafts, and each of these chooses the token that belongs in the place of one.

    The span is cut short before the first draft that differs: the state ends there, and later snapshots are not
    written.
    """
    next_drafts: int = 0
    """How many tokens the MTP head is to guess after the one that is drawn. `pages` has room for them."""


@attrs.frozen
class StepOutput:
    """The result of one span."""

    scores: Sequence[Token] = ()
    sampled: Token | None = None
    error: ErrorInfo | None = None
    """Why nothing could be drawn: the mask allows no token, or the logits are not finite."""
    accepted: Sequence[Token] = ()
    """The drafts that were right. `drawn` or `error` is for the place after them."""
    next_drafts: Sequence[int] = ()


class Backend(Device, Protocol):
    """Its copies to and from the host take effect in order with `begin` and `forward`, and may finish later."""

    @property
    def info(self) -> BackendInfo: ...

    def free_bytes(self) -> int:
        """The memory that is free for pools."""

    def allocate(self, pools: PoolSizes) -> None:
        """Make the pools. Called once, before the methods below."""

    def begin(self, slot: int, snapshot: int | None) -> None:
        """Set a running slot to a copy of a snapshot, or to the state before any token."""

    def forward(self, chunks: Sequence[ScheduledChunk]) -> Iterable[StepOutput]:
        """Compute the spans in one pass. Each has its own running slot, and writes no page that another reads.

        With several stages it returns at once, and iterating waits. Results must be taken in order of the calls.
        """

    def close(self) -> None:
        """Release threads and memory."""
