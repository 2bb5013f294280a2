"""The interface between the scheduler, which decides what to compute, and a back end, which computes it.

The scheduler sees only integers: KV pages, running slots (one recurrent state for each running sequence) and snapshot
slots (cached copies of such states). What they hold is up to the back end. A position counts tokens: the snapshot at
position p is the state after tokens [0, p).
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from samebits_hicache import Device

from ._api.events import ErrorInfo, Token
from ._api.images import Image, VisionInfo
from ._api.requests import Sampling

KV, SNAPSHOT = "kv", "snapshot"
"""The components of a `Move`, whose slot is a page or a snapshot slot."""
OVERTAKING_RATIO = 4
"""An encoding begins beside others only if its image has at most this fraction of the tokens of each."""


def fingerprint_of(numerics: Mapping[str, str]) -> str:
    return "sb_" + hashlib.sha256(json.dumps(numerics, sort_keys=True).encode()).hexdigest()[:32]


class Adapter(Protocol):
    """A LoRA adapter in host memory, checked against the model. The scheduler only hands it back to its back end."""

    @property
    def digest(self) -> str:
        """A hash of all in it that changes a bit."""

    @property
    def rank(self) -> int: ...

    @property
    def changes_tower(self) -> bool:
        """It was trained with changes to the vision tower, which are not applied. So it takes no images."""


@attrs.frozen(kw_only=True)
class BackendInfo:
    """What a back end declares about itself and its model."""

    fingerprint: str
    numerics: Mapping[str, str] = attrs.field(factory=dict)
    """The named parts from which the fingerprint is made, so that two servers can say how they differ."""
    vocabulary: int
    context: int
    end_tokens: frozenset[int]
    page_tokens: int
    cut_grid: int
    """A prefill may be split only at multiples of this."""
    snapshot_grid: int
    """Snapshots can be taken only at multiples of this."""
    decode_equals_prefill: bool
    """A token has the same bits whether it is decoded or prefilled."""
    page_bytes: int
    snapshot_bytes: int
    """0 for a model without recurrent layers, which needs no snapshots."""
    mtp: bool = False
    """Pages and snapshots hold the MTP module's state too, and a chunk may ask for drafts."""
    kept_mtp: str = ""
    """After an update that left the MTP module as it was: the fingerprint of the weights that the module came with."""
    cheap_rows: int = 16
    """About the batch size, in tokens, up to which a step is bound by reading the weights and not by compute."""
    paced_tokens: int | None = None
    """The default limit on prompt tokens in a step that also decodes."""
    stages: int = 1
    """Pipeline stages, and so how many batches can be in flight."""
    context_ranks: int = 1
    """Context-parallel ranks, which each hold one range of `pages_per_rank` pages."""
    split_starts: Sequence[int] = attrs.field(default=(), repr=False)
    """With such ranks, where attention cuts a sequence's keys. It is fastest if each split's pages are on one rank."""
    state_copies: int = 1
    """How many ranks hold each part of a recurrent state, and so how often it counts against `free_bytes`."""
    asynchronous: bool = False
    """It is an `AsyncBackend`, with one stage."""
    batch_invariant: bool = True
    """False if bits may change with the batch or the chunking. Such state must never outlive the process."""
    self_test_tokens: int = 0
    """The length of the prompt for the invariance test at start-up, or 0 for no such test."""
    memory_fraction: float = 0.4
    """How much of the free memory the pools take by default."""
    default_max_running: int = 32
    """The most requests that run at a time by default."""
    running_extra_bytes: int = 0
    """What a running slot holds beyond a snapshot."""
    vision: VisionInfo | None = None
    embedding_bytes: int = 0
    """Of one token of an encoded image."""

    @property
    def state_format(self) -> str:
        return self.state_format_with(None)

    def fingerprint_with(self, adapter: Adapter | None, *, images: bool = False) -> str:
        parts = {} if adapter is None else {"adapter": adapter.digest}
        if images and self.vision is not None:
            parts["vision"] = self.vision.fingerprint
        return fingerprint_of({"base": self.fingerprint} | parts) if parts else self.fingerprint

    def state_format_with(self, adapter: Adapter | None) -> str:
        """Keys cached state. MTP changes no logit, and so no fingerprint, but it adds bytes to every block."""
        return self.fingerprint_with(adapter) + (f"+mtp{self.kept_mtp}" if self.mtp else "")


@attrs.frozen(kw_only=True)
class PoolSizes:
    """How many of each slot there are. Each kind is numbered from 0."""

    pages: int
    running: int
    snapshots: int
    step_tokens: int
    """The most tokens in one batch."""
    drafts: int = 0
    """The most draft tokens that are being verified at a time. Each needs a state to roll back to."""
    adapters: int = 0
    adapter_rank: int = 0
    """The highest rank that an adapter slot holds. A slot takes no memory before `load_adapter`."""


def pages_per_rank(pools: PoolSizes, context_ranks: int) -> int:
    return -(-pools.pages // context_ranks)


@attrs.frozen(kw_only=True)
class SamplingInput:
    """All that is needed to sample one token.

    Between two calls of `begin` for a slot, its `output` only grows, and the fields before that do not change. So a
    back end can keep what it derives from them.
    """

    sampling: Sampling
    seed: int
    choice: int
    prompt: Sequence[int]
    output: Sequence[int]
    drafts: Sequence[int] = ()
    """Up to 31 tokens that follow `output`, and that may yet be rejected."""
    allowed: NDArray[np.int32] | None = None
    """The bitmask of the tokens that may be sampled."""

    @property
    def position(self) -> int:
        return len(self.prompt) + len(self.output) + len(self.drafts)


@attrs.frozen(eq=False)
class ImageInputs:
    """For the tokens of a chunk of which some belong to images."""

    rope_positions: NDArray[np.int32]
    """[3, tokens]: for time, height and width."""
    is_image: NDArray[np.bool_]
    embeddings: NDArray[np.uint8]
    """A row of what `encode_image` gave for each token of an image."""

    def split(self, tokens: int) -> tuple["ImageInputs", "ImageInputs"]:
        rows = np.count_nonzero(self.is_image[:tokens])
        return (
            ImageInputs(self.rope_positions[:, :tokens], self.is_image[:tokens], self.embeddings[:rows]),
            ImageInputs(self.rope_positions[:, tokens:], self.is_image[tokens:], self.embeddings[rows:]),
        )


@attrs.frozen(kw_only=True)
class ScheduledChunk:
    """Consecutive tokens of one sequence to compute in this step: a prefill chunk, or a decode and its drafts."""

    slot: int
    """The running slot, whose state is at `start` now and at the chunk's end afterwards."""
    start: int
    tokens: Sequence[int]
    pages: Sequence[int]
    """The sequence's page table, from position 0 to at least the chunk's end.

    From a slot's second decode chunk in a row on, and until `begin`, it only grows: a back end need read only its new
    end. Before that any page may be replaced, since the cache swaps a prefill's duplicate pages for its own when it
    takes the results. With async scheduling, the first decode chunk has been queued by then.
    """
    snapshots: Sequence[tuple[int, int]] = ()
    """(position, snapshot slot) pairs to write during the pass. Positions are distinct, and in (start, end]."""
    targets: Sequence[int] = ()
    """Tokens to score: targets[i] is the one that follows tokens[i]."""
    sample: SamplingInput | None = None
    """How to sample the token after the chunk, if one is wanted."""
    top_logprobs: int = 0
    decode: bool = False
    """The chunk is one output token and its drafts. This picks the arithmetic where decode differs from prefill."""
    verify: Sequence[SamplingInput] = ()
    """One for each draft at the end of `tokens`: how to sample the token that the draft must equal.

    The chunk is cut short before the first draft that differs: the state ends there, and later snapshots are not
    written.
    """
    next_drafts: int = 0
    """How many tokens the MTP module is to draft after the sampled one. `pages` has room for them."""
    follows_sample: bool = False
    """The first token is a placeholder for the one that this slot's last chunk sampled, which is still on the device.

    That chunk verified no drafts, none were drafted after it, and this one is a single token. See `AsyncBackend`.
    """
    adapter: int | None = None
    """The adapter slot, or None for the base model. It does not change between two calls of `begin` for `slot`."""
    images: ImageInputs | None = None
    rope_delta: int = 0
    """A token's RoPE position less its index, for the tokens after the chunk, and without `images` for its own."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@attrs.frozen
class StepOutput:
    """The result of one chunk."""

    scores: Sequence[Token] = ()
    sampled: Token | None = None
    error: ErrorInfo | None = None
    """Why no token could be sampled: the mask allows none, or the logits are not finite."""
    accepted: Sequence[Token] = ()
    """The drafts that were accepted. `sampled` or `error` is for the position after them."""
    next_drafts: Sequence[int] = ()


class Backend(Device, Protocol):
    """Its copies to and from the host take effect in order with `begin` and `forward`, and may finish later."""

    @property
    def info(self) -> BackendInfo: ...

    def free_bytes(self) -> int:
        """The memory that is free for pools. Call it only before `allocate`: a GPU runs steps on pools of its own."""

    def allocate(self, pools: PoolSizes) -> None:
        """Make the pools. Called once, before the methods below."""

    def begin(self, slot: int, snapshot: int | None) -> None:
        """Set a running slot to a copy of a snapshot, or to the state before any token."""

    def forward(self, chunks: Sequence[ScheduledChunk]) -> Iterable[StepOutput]:
        """Compute the chunks in one pass. Each has its own running slot, and writes no page that another reads.

        It may return before the work is done; iterating then waits. Results must be taken in the order of the calls.
        """

    def encode_image(self, key: str, image: Image | None, tokens: int) -> bytes | None:
        """Go on with the encoding `key`, which an `image` begins, for about as long as a prefill of `tokens` takes.

        Returns the embeddings once they are complete. That ends the encoding, and so does an exception. Batches may be
        in flight.
        """

    def drop_image(self, key: str) -> None:
        """Give up an encoding."""

    def update_weights(self, weights: Path | Mapping[str, Any]) -> None:
        """Take the weights of a checkpoint, or named tensors, with nothing in flight. Then `info` describes them.

        Pages, slots and adapters keep what they hold. `CheckpointError` means that nothing has changed, and any other
        exception that the weights are lost.
        """

    def read_adapter(self, source: Path | Mapping[str, Any], config: Mapping[str, Any] | None = None) -> Adapter:
        """Read a PEFT folder, or named tensors and their config, on any thread. Raises `CheckpointError`."""

    def load_adapter(self, slot: int, adapter: Any) -> None:
        """Copy a result of `read_adapter` to an adapter slot, with nothing in flight. None frees the slot.

        After an exception, such as for lack of memory, the slot is not used until it has been loaded again.
        """

    def close(self) -> None:
        """Release threads and memory."""


class AsyncBackend(Backend, Protocol):
    """A back end that queues its work, and whose `forward` comes in two halves. The host can work between them."""

    def hidden_states(self, chunks: Sequence[ScheduledChunk]) -> Any:
        """Queue the layers. A chunk may continue one whose results have not been taken yet."""

    def outputs(self, chunks: Sequence[ScheduledChunk], hidden: Any) -> Iterable[StepOutput]:
        """Queue the scoring and sampling, for the same chunks and the result of `hidden_states`.

        A chunk may have gained `sample` and `next_drafts`, and one that `follows_sample` gets its `snapshots` here.
        """
