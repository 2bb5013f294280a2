"""A back end that hashes tokens through its pages and states, so that any wrong page or snapshot changes the answer.

Its weights are a name, which is their fingerprint too, and an adapter is the name of its folder. Both enter every hash.
Its tower hashes an image and the tower's name into 8 bytes for each token, which enter the hashes with their positions.
"""

import hashlib
import struct
import zlib

import attrs

from samebits_engine import CheckpointError, Engine, EngineOptions, ErrorKind, Image, Token, VisionInfo
from samebits_engine._api.events import ErrorInfo
from samebits_engine._backend import KV, OVERTAKING_RATIO, BackendInfo, StepOutput
from samebits_hicache import Copied
from tier_rig import LateCopy, Stream

INFO = BackendInfo(
    fingerprint="fake",
    vocabulary=100,
    context=4096,
    end_tokens=frozenset({0}),
    page_tokens=16,
    cut_grid=1,
    snapshot_grid=1,
    decode_equals_prefill=True,
    page_bytes=1024,
    snapshot_bytes=4096,
)
VISION = {
    "vision": VisionInfo(image_token=4, token_pixels=1, min_pixels=1, max_pixels=400, fingerprint="tower"),
    "embedding_bytes": 8,
}
"""The traits of a back end that takes images. Encoding a token takes as long as prefilling two."""


def fake_image(shade, width, height):
    return Image(bytes([shade]) * 3 * width * height, width, height)


@attrs.frozen
class FakeAdapter:
    digest: str
    rank: int
    changes_tower: bool = False


class FakeBackend:
    """Keyword arguments replace traits. Set `before_forward` or `before_results` to watch, hold up or break a step."""

    def __init__(self, free_bytes=2**30, **info):
        self.info = attrs.evolve(INFO, **info)
        self.before_forward = self.before_results = lambda chunks: None
        self.before_update = self.before_load = self.before_encoding = lambda source: None
        self.encodings = {}
        self.closed = False
        self.queued_ahead = 0
        self._free_bytes = free_bytes
        self._in_flight = []
        self._adapters = {}
        self._kv = {}
        self._states = {}
        self._snapshots = {}
        self._sampled = {}
        self._stream = Stream()
        self._last_copy_in = Copied()

    def free_bytes(self):
        return self._free_bytes

    def allocate(self, pools):
        self.pools = pools

    def begin(self, slot, snapshot):
        assert 0 <= slot < self.pools.running
        assert all(chunk.slot != slot or not chunk.sample for batch in self._in_flight for chunk in batch)
        assert self.info.asynchronous or all(chunk.slot != slot for batch in self._in_flight for chunk in batch)
        self._last_copy_in.wait()
        self._states[slot] = 0 if snapshot is None else self._snapshots[snapshot]

    def update_weights(self, weights):
        assert not self._in_flight
        self.before_update(weights)
        name = _read(weights)
        if name.startswith("tower"):
            self.info = attrs.evolve(self.info, vision=attrs.evolve(self.info.vision, fingerprint=name))
        else:
            self.info = attrs.evolve(self.info, fingerprint=name, numerics={"weights": name})

    def encode_image(self, key, image, tokens):
        assert 0 < tokens <= self.pools.step_tokens
        if image is not None:
            size = image.width * image.height
            assert all(size * OVERTAKING_RATIO <= each.width * each.height for each, *_ in self.encodings.values())
            self.encodings[key] = image, 2 * size, self.info.vision.fingerprint
        image, left, tower = self.encodings.pop(key)
        assert tower == self.info.vision.fingerprint
        self.before_encoding(image)
        if left > tokens:
            self.encodings[key] = image, left - tokens, tower
            return None
        return hashlib.shake_128(image.digest + tower.encode()).digest(8 * image.width * image.height)

    def drop_image(self, key):
        del self.encodings[key]

    def read_adapter(self, source, config=None):
        return FakeAdapter(_read(source), (config or {}).get("r", 8))

    def load_adapter(self, slot, adapter):
        assert not self._in_flight
        assert 0 <= slot < self.pools.adapters
        self._adapters.pop(slot, None)
        if adapter is not None:
            self.before_load(adapter)
            self._adapters[slot] = adapter

    def forward(self, chunks):
        self.before_forward(chunks)
        self._check(chunks)
        self._last_copy_in.wait()
        return self._in_order([self._verify(chunk) for chunk in chunks], chunks)

    def hidden_states(self, chunks):
        """Chunks with drafts are left to `outputs`, since it takes the sampled tokens to verify them."""
        assert self.info.asynchronous
        self.before_forward(chunks)
        self._check(chunks)
        self._last_copy_in.wait()
        self.queued_ahead += bool(self._in_flight)
        hidden = []
        for chunk in chunks:
            assert not (chunk.follows_sample and (chunk.snapshots or chunk.sample or chunk.verify))
            tokens = [self._sampled[chunk.slot]] if chunk.follows_sample else chunk.tokens
            hidden.append(None if chunk.verify else self._layers(attrs.evolve(chunk, tokens=tokens)))
        return chunks, hidden

    def outputs(self, chunks, hidden):
        outcomes = []
        for chunk, queued, rows in zip(chunks, *hidden, strict=True):
            assert (chunk.slot, chunk.start, chunk.end) == (queued.slot, queued.start, queued.end)
            assert chunk.follows_sample or chunk.snapshots == queued.snapshots
            assert chunk.end + chunk.next_drafts <= len(chunk.pages) * self.info.page_tokens
            for position, slot in chunk.snapshots if chunk.follows_sample else ():
                assert position == chunk.end
                self._snapshots[slot] = self._states[chunk.slot]
            outcomes.append(self._verify(chunk, rows))
        return self._in_order(outcomes, chunks)

    def _in_order(self, outcomes, chunks):
        """With several stages, the results are taken later."""
        self._in_flight.append(chunks)
        assert len(self._in_flight) <= self.info.stages
        slots = [chunk.slot for batch in self._in_flight for chunk in batch]
        assert len(set(slots)) == len(slots)
        assert sum(len(chunk.verify) for batch in self._in_flight for chunk in batch) <= self.pools.drafts

        def taken():
            assert self._in_flight.pop(0) is chunks
            self.before_results(chunks)
            yield from outcomes

        return taken()

    def holds_state(self, snapshot, tokens, weights):
        """Whether a snapshot slot has the state after these tokens, once all that is queued has run."""
        state = 0
        for token in tokens:
            state = hash((state, token, _hashed(weights)))
        return self._snapshots[snapshot] == state

    def host_buffer(self, size):
        return memoryview(bytearray(size))

    def copy_out(self, moves):
        """Copies in both directions happen as late as their order allows."""
        assert not self.closed
        self._last_copy_in.wait()
        values = [[pool[cell] for cell in cells] for pool, cells in map(self._cells, moves)]

        def fill():
            for move, numbers in zip(moves, values, strict=True):
                struct.pack_into(f"{len(numbers)}q", move.data, 0, *numbers)

        return LateCopy(self._stream, fill)

    def copy_in(self, moves):
        def fill():
            for move in moves:
                pool, cells = self._cells(move)
                pool.update(zip(cells, struct.unpack_from(f"{len(cells)}q", move.data), strict=True))

        self._last_copy_in = LateCopy(self._stream, fill)
        return self._last_copy_in

    def close(self):
        self.closed = True

    def _cells(self, move):
        if move.component == KV:
            return self._kv, [(move.slot, offset) for offset in range(self.info.page_tokens)]
        return self._snapshots, [move.slot]

    def _check(self, chunks):
        """The scheduler's side of the contract."""
        size = self.info.page_tokens
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.pools.step_tokens
        assert len({chunk.slot for chunk in chunks}) == len(chunks)
        slots = [slot for chunk in chunks for _, slot in chunk.snapshots]
        assert len(set(slots)) == len(slots)
        assert all(0 <= slot < self.pools.snapshots for slot in slots)
        for chunk in chunks:
            end = chunk.start + len(chunk.tokens)
            assert chunk.start < end <= end + chunk.next_drafts <= min(len(chunk.pages) * size, self.info.context)
            assert max(chunk.tokens) < self.info.vocabulary > max(chunk.targets, default=0)
            assert all(0 <= page < self.pools.pages for page in chunk.pages)
            assert len(chunk.tokens) == 1 + len(chunk.verify) if chunk.decode else chunk.start % self.info.cut_grid == 0
            assert len(dict(chunk.snapshots)) == len(chunk.snapshots)
            assert all(chunk.start < at <= end and at % self.info.snapshot_grid == 0 for at, _ in chunk.snapshots)
            written = set(chunk.pages[chunk.start // size :])
            assert all(written.isdisjoint(other.pages) for other in chunks if other is not chunk)

    def _verify(self, chunk, hidden=None):
        """Drafts are taken one at a time, and leave rubbish in the KV of the rows that are not reached."""
        size, accepted = self.info.page_tokens, []
        first = len(chunk.tokens) - len(chunk.verify)
        for position in range(chunk.start + first, chunk.start + len(chunk.tokens) + chunk.next_drafts):
            self._kv[chunk.pages[position // size], position % size] = -1
        part = attrs.evolve(chunk, tokens=chunk.tokens[:first])
        for sample, draft in zip([*chunk.verify, chunk.sample], [*chunk.tokens[first:], None], strict=True):
            outcome = self._outcome(attrs.evolve(part, sample=sample), hidden or self._layers(part))
            if outcome.sampled is None or outcome.sampled.id != draft:
                break
            accepted.append(outcome.sampled)
            part = attrs.evolve(chunk, start=part.start + len(part.tokens), tokens=[draft])
        plain = outcome.sampled and not chunk.verify and not chunk.next_drafts
        self._sampled[chunk.slot] = outcome.sampled.id if plain else -1
        next_drafts = [1 + (chunk.start + depth) % 2 for depth in range(chunk.next_drafts)]
        return attrs.evolve(outcome, accepted=accepted, next_drafts=next_drafts)

    def _layers(self, chunk):
        size = self.info.page_tokens
        weights = self.info.state_format_with(None if chunk.adapter is None else self._adapters[chunk.adapter])
        arithmetic = (chunk.decode and not self.info.decode_equals_prefill) + _hashed(weights)
        attended = 0
        for position in range(chunk.start):
            attended = hash((attended, self._kv[chunk.pages[position // size], position % size]))

        state, snapshots, hidden = self._states[chunk.slot], dict(chunk.snapshots), []
        for position, (token, *rope) in enumerate(_inputs(chunk), chunk.start):
            if self.info.snapshot_bytes:
                state = hash((state, token, arithmetic))
            entry = hash((attended, state, token, *rope, arithmetic))
            self._kv[chunk.pages[position // size], position % size] = entry
            attended = hash((attended, entry))
            hidden.append(attended)
            if position + 1 in snapshots:
                self._snapshots[snapshots[position + 1]] = state
        self._states[chunk.slot] = state
        return hidden

    def _outcome(self, chunk, hidden):
        scores = [_scored(row, target, chunk.top_logprobs) for row, target in zip(hidden, chunk.targets, strict=False)]
        return StepOutput(scores) if chunk.sample is None else self._draw(chunk.sample, hidden[-1], scores)

    def _draw(self, sample, hidden, scores):
        tokens = range(self.info.vocabulary)
        if sample.allowed is not None:
            tokens = [token for token in tokens if sample.allowed[token // 32] >> token % 32 & 1]
        if not tokens:
            return StepOutput(scores, error=ErrorInfo(ErrorKind.NO_TOKEN_ALLOWED, "the mask allows no token"))
        noise = (sample.seed, sample.choice) if sample.sampling.temperature else ()
        penalties = (len(sample.prompt), *sample.output, *sample.drafts) if sample.sampling.presence_penalty else ()
        return StepOutput(scores, _scored(hidden, tokens[hash((hidden, noise, penalties)) % len(tokens)]))


def _inputs(chunk):
    """Each row's token or embedding, and its RoPE positions, of which text has one."""
    if chunk.images is None:
        return zip(chunk.tokens, range(chunk.start + chunk.rope_delta, chunk.end + chunk.rope_delta), strict=True)
    rows = iter(chunk.images.embeddings.view("i8")[:, 0].tolist())
    inputs = zip(chunk.tokens, chunk.images.is_image, chunk.images.rope_positions.T.tolist(), strict=True)
    return [(next(rows), *rope) if is_image else (token, *set(rope)) for token, is_image, rope in inputs]


def _read(source):
    if source.name == "damaged":
        raise CheckpointError(f"{source} is damaged")
    return source.name


def _hashed(weights):
    return zlib.crc32(weights.removesuffix("+mtp").encode()) - zlib.crc32(INFO.fingerprint.encode())


def _scored(hidden, token, alternatives=0):
    top = tuple((other, _scored(hidden, other).logprob) for other in range(alternatives))
    return Token(token, -(hash((hidden, token)) % 2**40) / 2**36, top)


class FakeEngine(Engine):
    """The real engine on a `FakeBackend`."""

    def __init__(self, options=None, **info):
        self.backend = FakeBackend(**info)
        super().__init__("fake", options or EngineOptions())

    def _load(self, model, options):
        return self.backend
