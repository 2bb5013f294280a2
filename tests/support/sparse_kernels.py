"""Checks of the kernels of sparse attention that hold for the CPU's and for Triton's. Every cache starts as NaN."""

import itertools

import attrs
import torch

from samebits_row_kernels import PAGE_TOKENS, reference, rotary_frequencies
from tensors import error, ints, normal, same_bits

EPS, SLOTS = 1e-6, 8


@attrs.frozen(kw_only=True)
class Shape:
    heads: int = 3
    size: int = 32
    pairs: int = 6
    pool: int = 4
    budget: int = 16
    skip_first: bool = False


def rounded(x):
    return x.bfloat16().float()


class Rig:
    """Two sequences in shuffled pages. A piece is (sequence, start, stop). `on` is the CPU kernels' team, if any."""

    def __init__(self, kernels, device, tokens, **on):
        self.kernels, self.device, self.tokens, self.on = kernels, device, tokens, on
        self.count = 2 * -(-tokens // PAGE_TOKENS)
        self.pages = torch.randperm(self.count, generator=torch.Generator().manual_seed(0)).view(2, -1).int()

    def normal(self, *shape, seed):
        return normal(2, self.tokens, *shape, seed=seed).to(self.device)

    def nans(self, *shape, dtype=torch.bfloat16):
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)

    def pack(self, pieces, *parts):
        starts = ints([0, *itertools.accumulate(stop - start for _, start, stop in pieces)])
        tables = starts, ints([start for _, start, _ in pieces]), self.pages[[each[0] for each in pieces]]
        batch = self.kernels.PagedBatch(*(table.to(self.device) for table in tables))
        return batch, *(torch.cat([part[n, start:stop] for n, start, stop in pieces]) for part in parts)


class Indexer(Rig):
    def __init__(self, kernels, device, tokens, shape, **on):
        super().__init__(kernels, device, tokens, **on)
        self.shape, self.rules = shape, {"pool": shape.pool, "skip_first": shape.skip_first}
        self.q, self.k = rounded(self.normal(shape.heads, shape.size, seed=0)), self.normal(shape.size, seed=1)
        self.scale = (1 + normal(shape.size) / 4).to(device)
        self.frequencies = rotary_frequencies(2 * shape.pairs, 100.0).to(device)
        self.positions = (torch.arange(tokens, dtype=torch.int32) * 7 % 101).to(device)  # As images make them.
        self.angles = kernels.rotary_angles(self.positions, self.frequencies).expand(2, -1, -1, -1)
        self.pooled = self.nans(self.count, PAGE_TOKENS // shape.pool * shape.size)
        self.states = self.nans(SLOTS, 2, 2, shape.size, dtype=torch.float32)

    def add(self, *pieces, snapshots=(), states=None):
        """`snapshots` are pairs of a row and a slot. Sequence n has slot n."""
        batch, k, angles = self.pack(pieces, self.k, self.angles)
        places = ints([dict(snapshots).get(row, -1) for row in range(len(k))]).to(self.device)
        open_pools = self.states if states is None else states, ints([each[0] for each in pieces]).to(self.device)
        arguments = k, angles, self.scale, EPS, self.pooled, batch, *open_pools, places
        self.kernels.pool_keys(*arguments, **self.rules, **self.on)

    def choose(self, *pieces):
        batch, q = self.pack(pieces, self.q)
        return self.kernels.choose_tokens(q, self.pooled, batch, budget=self.shape.budget, **self.rules, **self.on)

    def keys(self):
        """Those of the first sequence's full pools."""
        skipped, every = int(self.shape.skip_first), self.pooled[self.pages[0].long()].view(-1, self.shape.size)
        return every[skipped:][: (self.tokens - skipped) // self.shape.pool].float()

    def plant(self, keys):
        """Give the first sequence's slots these keys."""
        self.pooled[self.pages[0].long()] = keys.to(self.pooled).view(self.count // 2, -1)

    def expected(self, start):
        """The plain reference's choice, for the first sequence from `start` on."""
        shape, skipped = self.shape, int(self.shape.skip_first)
        queries = self.q[0, max(start, skipped) :]
        chosen = reference.choose_tokens(queries, self.keys(), self.tokens - skipped, shape.pool, shape.budget)
        chosen = torch.where(chosen < 0, chosen, chosen + skipped)
        if start < skipped:
            return torch.cat([ints([[0] + [-1] * (chosen.shape[1] - 1)]).to(chosen), chosen])
        return chosen


def check_indexer_against_float64(indexer):
    shape, skipped = indexer.shape, int(indexer.shape.skip_first)
    indexer.add((0, 0, indexer.tokens))
    k, positions = indexer.k[0, skipped:], indexer.positions[skipped:]
    exact = reference.pool_keys(k, positions, indexer.frequencies, indexer.scale, EPS, shape.pool)
    assert error(indexer.keys(), exact) < 3e-3
    assert indexer.pooled[indexer.pages[0, 0]].isfinite().all(), "a page that is stored would hold stale bytes"
    assert indexer.choose((0, 0, indexer.tokens)).equal(indexer.expected(0))


def check_cuts_and_snapshots_of_the_indexer(whole, cut, cuts):
    """Before each step, drafts run ahead twice and are dropped: once by a snapshot, and once on a copy of the state."""
    whole.add((0, 0, whole.tokens), snapshots=[(cuts[3] - 1, 5)])
    expected = whole.choose((0, 0, whole.tokens))
    for turn, (start, stop) in enumerate(itertools.pairwise([*cuts, cut.tokens])):
        pieces, ahead, true_keys = [(1, turn, turn + 1), (0, start, stop)], min(stop + 5, cut.tokens), cut.k.clone()
        cut.k[0, stop:] += 1
        cut.add(pieces[0], (0, start, ahead), snapshots=[(stop - start, 4)])
        cut.states[0] = cut.states[4]
        if stop < ahead:
            cut.add((0, stop, ahead), states=cut.states[:, 1:])
        cut.k = true_keys
        assert cut.choose(*pieces)[1:].equal(expected[start:stop]), (start, stop)
        if stop == cuts[3]:
            assert same_bits(cut.states[0, 0], whole.states[5, 1])
    assert same_bits(cut.keys(), whole.keys())
    assert same_bits(cut.states[0], whole.states[0])


def check_ties(indexer, rows):
    """Small integers make every sum exact, most scores equal, and all of the last row's 0."""
    shape, start = indexer.shape, indexer.tokens - rows
    slots = indexer.count // 2 * PAGE_TOKENS // shape.pool
    indexer.plant(normal(slots, shape.size).round() * (torch.arange(shape.size) < 2))
    indexer.q = indexer.q.round()
    indexer.q[0, -1] = 0
    chosen = indexer.choose((0, start, indexer.tokens))
    assert chosen.equal(indexer.expected(start))
    assert chosen[-1, : shape.budget].tolist() == [*range(shape.skip_first, shape.budget + shape.skip_first)]


class Attention(Rig):
    """Each row chooses up to `width` of its earlier tokens, but never one whose key and value are NaN."""

    def __init__(self, kernels, device, tokens, heads, kv_heads, size, width, **on):
        super().__init__(kernels, device, tokens, **on)
        self.q, self.k, self.v, self.gate = (
            rounded(self.normal(count, size, seed=seed))
            for seed, count in enumerate([heads, kv_heads, kv_heads, heads])
        )
        every = torch.arange(tokens)
        self.k[:, 1::5] = self.v[:, 1::5] = torch.nan
        draws = normal(tokens, tokens).masked_fill((every > every[:, None]) | (every % 5 == 1), -torch.inf).topk(width)
        chosen = draws.indices.masked_fill(draws.values.isinf(), tokens).sort().values
        self.chosen = chosen.masked_fill(chosen == tokens, -1).int().to(device).expand(2, -1, -1)
        self.cache = self.nans(2, kv_heads, self.count, PAGE_TOKENS * size)
        batch, k, v = self.pack([(0, 0, tokens), (1, 0, min(tokens, 20))], self.k, self.v)
        kernels.store_token_kv(k, v, self.cache, batch, **on)

    def attend(self, *pieces):
        batch, q, chosen, gate = self.pack(pieces, self.q, self.chosen, self.gate)
        return self.kernels.attend_chosen(q, self.cache, batch, chosen, gate=gate, **self.on)

    def exact(self, rows):
        return reference.attend_chosen(self.q[0, rows], self.k[0], self.v[0], self.chosen[0, rows], self.gate[0, rows])
