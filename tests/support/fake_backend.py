"""A back end that hashes tokens through its pages and states, so that any wrong page or snapshot changes the answer."""

import struct

import attrs

from samebits_engine import Engine, EngineOptions, Token
from samebits_engine._backend import KV, Outcome, Traits
from samebits_hicache import Copied
from tier_rig import LateCopy, Stream

TRAITS = Traits(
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


class FakeBackend:
    """Keyword arguments replace traits. Set `before_forward` to watch, hold up or break a step."""

    def __init__(self, free_bytes=2**30, **traits):
        self.traits = attrs.evolve(TRAITS, **traits)
        self.before_forward = lambda spans: None
        self.closed = False
        self._free_bytes = free_bytes
        self._under_way = []
        self._kv = {}
        self._states = {}
        self._snapshots = {}
        self._stream = Stream()
        self._last_copy_in = Copied()

    def free_bytes(self):
        return self._free_bytes

    def allocate(self, pools):
        self.pools = pools

    def begin(self, slot, snapshot):
        assert 0 <= slot < self.pools.running
        assert all(span.slot != slot for batch in self._under_way for span in batch)
        self._last_copy_in.wait()
        self._states[slot] = 0 if snapshot is None else self._snapshots[snapshot]

    def forward(self, spans):
        self.before_forward(spans)
        self._check(spans)
        self._last_copy_in.wait()
        return self._in_order([self._verify(span) for span in spans], spans)

    def _in_order(self, outcomes, spans):
        """With several stages, the results are taken later."""
        self._under_way.append(spans)
        assert len(self._under_way) <= self.traits.stages
        slots = [span.slot for batch in self._under_way for span in batch]
        assert len(set(slots)) == len(slots)
        assert sum(len(span.checks) for batch in self._under_way for span in batch) <= self.pools.drafts

        def taken():
            assert self._under_way.pop(0) is spans
            yield from outcomes

        return taken()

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
            return self._kv, [(move.slot, offset) for offset in range(self.traits.page_tokens)]
        return self._snapshots, [move.slot]

    def _check(self, spans):
        """The scheduler's side of the contract."""
        size = self.traits.page_tokens
        assert 0 < sum(len(span.tokens) for span in spans) <= self.pools.step_tokens
        assert len({span.slot for span in spans}) == len(spans)
        slots = [slot for span in spans for _, slot in span.snapshots]
        assert len(set(slots)) == len(slots)
        assert all(0 <= slot < self.pools.snapshots for slot in slots)
        for span in spans:
            end = span.start + len(span.tokens)
            assert span.start < end <= end + span.guesses <= min(len(span.pages) * size, self.traits.context)
            assert all(0 <= page < self.pools.pages for page in span.pages)
            assert len(span.tokens) == 1 + len(span.checks) if span.decode else span.start % self.traits.cut_grid == 0
            assert len(dict(span.snapshots)) == len(span.snapshots)
            assert all(span.start < at <= end and at % self.traits.snapshot_grid == 0 for at, _ in span.snapshots)
            written = set(span.pages[span.start // size :])
            assert all(written.isdisjoint(other.pages) for other in spans if other is not span)

    def _verify(self, span):
        """Drafts are taken one at a time, and leave rubbish in the KV of the rows that are not reached."""
        size, accepted = self.traits.page_tokens, []
        first = len(span.tokens) - len(span.checks)
        for position in range(span.start + first, span.start + len(span.tokens) + span.guesses):
            self._kv[span.pages[position // size], position % size] = -1
        part = attrs.evolve(span, tokens=span.tokens[:first])
        for draw, draft in zip([*span.checks, span.draw], [*span.tokens[first:], None], strict=True):
            outcome = self._compute(attrs.evolve(part, draw=draw))
            if outcome.drawn is None or outcome.drawn.id != draft:
                break
            accepted.append(outcome.drawn)
            part = attrs.evolve(span, start=part.start + len(part.tokens), tokens=[draft])
        guesses = [1 + (span.start + depth) % 2 for depth in range(span.guesses)]
        return attrs.evolve(outcome, accepted=accepted, guesses=guesses)

    def _compute(self, span):
        size = self.traits.page_tokens
        arithmetic = span.decode and not self.traits.decode_equals_prefill
        attended = 0
        for position in range(span.start):
            attended = hash((attended, self._kv[span.pages[position // size], position % size]))

        state, snapshots, hidden = self._states[span.slot], dict(span.snapshots), []
        for position, token in enumerate(span.tokens, span.start):
            if self.traits.snapshot_bytes:
                state = hash((state, token, arithmetic))
            entry = hash((attended, state, token, position, arithmetic))
            self._kv[span.pages[position // size], position % size] = entry
            attended = hash((attended, entry))
            hidden.append(attended)
            if position + 1 in snapshots:
                self._snapshots[snapshots[position + 1]] = state
        self._states[span.slot] = state

        scores = [_scored(row, target) for row, target in zip(hidden, span.targets, strict=False)]
        return Outcome(scores) if span.draw is None else self._draw(span.draw, hidden[-1], scores)

    def _draw(self, draw, hidden, scores):
        tokens = range(self.traits.vocabulary)
        if draw.allowed is not None:
            tokens = [token for token in tokens if draw.allowed[token // 32] >> token % 32 & 1]
        if not tokens:
            return Outcome(scores, error="the mask allows no token")
        noise = (draw.seed, draw.choice) if draw.sampling.temperature else ()
        penalties = (len(draw.prompt), *draw.output) if draw.sampling.presence_penalty else ()
        return Outcome(scores, _scored(hidden, tokens[hash((hidden, noise, penalties)) % len(tokens)]))


def _scored(hidden, token):
    return Token(token, -(hash((hidden, token)) % 2**40) / 2**36)


class FakeEngine(Engine):
    """The real engine on a `FakeBackend`."""

    def __init__(self, options=None, **traits):
        self.backend = FakeBackend(**traits)
        super().__init__("fake", options or EngineOptions())

    def _load(self, model, options):
        return self.backend
