"""Gets the embeddings of the images that running prefills are about to reach: from a cache, or from the vision tower.

The tower runs between steps, for about as long as a step's prefill takes, so sequences that decode beside it keep
their pace. A prefill stops before an image until its embeddings are there, and holds them until it has passed it. So
the cache may be of any size, and an image that lies in a reused prefix is never asked for.

Images are encoded one at a time, in the order of their sequences, and sequences that need the same one share its
encoding. But a much smaller image does not wait for a large one: they take turns. An encoding that has begun goes on
even if its sequence is preempted.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

import attrs

from samebits_hicache import Lookup, Tiers

from .._api.stats import Counters
from .._backend import OVERTAKING_RATIO, Backend, BackendInfo
from .._cache.encoder_cache import DEFAULT_BYTES, EncoderCache
from .._cache.image_keys import ImageIds
from .._config import EngineConfig
from .pixel_loader import PixelLoader
from .prompt_images import PlacedImage, PromptImages
from .sequence import RunningState, Sequence


@attrs.define(eq=False)
class _Need:
    """An image whose embeddings some sequences are waiting for."""

    placed: PlacedImage
    lookup: Lookup
    seqs: dict[Sequence, None] = attrs.field(factory=dict)


class EncodingError(Exception):
    """The tower failed on an image that these sequences need."""

    def __init__(self, seqs: Iterable[Sequence], cause: Exception) -> None:
        self.seqs, self.cause = list(seqs), cause


class ImageEncoder:
    def __init__(
        self,
        backend: Backend,
        config: EngineConfig,
        tiers: Tiers,
        counters: Counters,
        is_open: Callable[[Sequence], bool],
    ) -> None:
        """`is_open` says whether a sequence is still running or waiting."""
        self._backend, self._config, self._counters, self._is_open = backend, config, counters, is_open
        capacity = config.options.encoder_cache
        self.cache = EncoderCache(DEFAULT_BYTES if capacity is None else capacity, tiers)
        self._ids, self._pixels = ImageIds(), PixelLoader()
        self._needs: dict[str, _Need] = {}
        self._begun: OrderedDict[str, _Need] = OrderedDict()
        """The encodings that the back end has open, the next in turn first."""
        self._just_begun = False

    def place(self, seqs: Iterable[Sequence], info: BackendInfo) -> None:
        """Key the images of sequences that are being queued by the tower that will encode them."""
        first = None
        for seq in seqs:
            seq.images_encoded = 0
            if first is not None and seq.request_index == first.request_index:
                seq.images, seq.prompt = first.images, first.prompt
            elif seq.request.images and info.vision:
                first, seq.images = seq, PromptImages.of(seq.request, info.vision)
                seq.prompt = seq.images.with_ids(seq.request.prompt, self._ids)

    def is_blocked(self, seq: Sequence, state: RunningState) -> bool:
        """Whether a running sequence can do nothing before the store has answered, or pixels have been loaded."""
        if not self._needs or state.in_flight:
            return False
        next_step = seq.images.within(state.scheduled, state.scheduled + self._config.grid.step)
        needs = (self._needs.get(each.key) for each in next_step if each.key not in state.embeddings)
        no_turn = self._pixels.busy and not self._begun
        return any(need is not None and (no_turn or not need.lookup.done) for need in needs)

    def step(self, running: Mapping[Sequence, RunningState]) -> bool:
        """Hand out what has arrived, and run the tower if an image needs it. Returns whether it ran."""
        asked = {key for seq, state in running.items() if seq.images.placed for key in self._ask(seq, state)}
        self._needs = {key: need for key, need in self._needs.items() if key in asked or key in self._begun}
        for need in list(self._needs.values()):
            if need.lookup.payload is not None:
                self._hand_out(need, need.lookup.payload, running)
        self._pixels.keep_only(self._needs)
        if (turn := self._next_turn()) is None:
            return False
        budget, decodes = self._config.budget, any(state.scheduled >= state.prefill_end for state in running.values())
        tokens = min(budget.paced_tokens or budget.tokens, budget.tokens) // 2 if decodes else budget.tokens
        key = turn.placed.key
        self._just_begun = key not in self._begun
        self._begun[key] = turn
        self._begun.move_to_end(key)
        try:
            image = self._pixels.take(turn.placed) if self._just_begun else None
            embeddings = self._backend.encode_image(key, image, tokens)
        except Exception as error:
            del self._needs[key], self._begun[key]
            raise EncodingError(turn.seqs, error) from error
        if embeddings is not None:
            del self._begun[key]
            self._counters.counts["encoded_images"] += 1
            self._hand_out(turn, embeddings, running, encoded=True)
        return True

    def forget_unneeded(self) -> None:
        """Give up the images whose sequences have all ended, or been taken out for new weights."""
        for key, need in list(self._needs.items()):
            need.seqs = dict.fromkeys(filter(self._is_open, need.seqs))
            if not need.seqs:
                del self._needs[key]
                if self._begun.pop(key, None):
                    self._backend.drop_image(key)

    def _ask(self, seq: Sequence, state: RunningState) -> list[str]:
        """For the images that its next chunk can touch. Returns the keys of those that it does not have."""
        near = seq.images.within(state.scheduled, state.scheduled + self._config.budget.tokens)
        state.embeddings = {each.key: state.embeddings[each.key] for each in near if each.key in state.embeddings}
        missing = {each.key: each for each in near if each.key not in state.embeddings}
        for key, placed in missing.items():
            if key not in self._needs:
                size = placed.tokens * self._config.info.embedding_bytes
                self._needs[key] = _Need(placed, self.cache.look_up(key, size))
            self._needs[key].seqs[seq] = None
        return list(missing)

    def _next_turn(self) -> _Need | None:
        """No two encodings begin in a row while another is open, so small images cannot starve a large one."""
        most = min((need.placed.tokens / OVERTAKING_RATIO for need in self._begun.values()), default=math.inf)
        ready = [need for need in self._needs.values() if need.lookup.done and need.placed.tokens <= most]
        if ready and not (self._begun and self._just_begun):
            first = min(ready, key=lambda need: min(seq.request.priority for seq in need.seqs))
            if self._pixels.ask(first.placed):
                return first
        return next(iter(self._begun.values()), None)

    def _hand_out(
        self, need: _Need, embeddings: bytes, running: Mapping[Sequence, RunningState], *, encoded: bool = False
    ) -> None:
        del self._needs[key := need.placed.key]
        self.cache.keep(key, embeddings)
        next(iter(need.seqs)).images_encoded += encoded
        takers = [running[seq] for seq in need.seqs if seq in running]
        self._counters.counts["encoder_cache_hits"] += max(len(takers) - encoded, 0)
        for state in takers:
            state.embeddings[key] = embeddings
