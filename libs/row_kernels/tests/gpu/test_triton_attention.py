"""Paged attention. Caches start as NaN, so reading an unwritten token shows."""

import itertools

import pytest
import torch

from triton_rig import DEVICE, INTERPRETED, ints, nans, normal, on_gpu, rounded, shapes  # isort: skip

from samebits_row_kernels import reference
from samebits_row_kernels._partials import PARTIAL_HEADER, WORK_COLUMNS
from samebits_row_kernels._triton import attention, attention_plan
from samebits_row_kernels._triton.attention import TILES, Tile
from samebits_row_kernels._triton.hardware import current_architecture
from samebits_row_kernels.triton import (
    PAGE_TOKENS,
    PagedBatch,
    attend,
    attend_splits,
    merge_partials,
    split_starts,
    store_kv,
)
from tensors import error, same_bits


class Sequences:
    """Random sequences in shuffled pages. A piece is (sequence, start, stop)."""

    def __init__(self, lengths, heads, kv_heads, size, spare_pages=0):
        self.q, self.k, self.v, self.gate = (
            [normal(length, count, size, seed=(part, n)) for n, length in enumerate(lengths)]
            for part, count in enumerate([heads, kv_heads, kv_heads, heads])
        )
        width = -(-max(lengths) // PAGE_TOKENS)
        order = torch.randperm(len(lengths) * width, generator=torch.Generator().manual_seed(0)) + spare_pages
        self.pages = order.view(-1, width).int().to(DEVICE)
        self.cache = nans(2, kv_heads, len(order) + spare_pages, PAGE_TOKENS * size, dtype=torch.bfloat16)

    def pack(self, pieces, *parts):
        starts = [0, *itertools.accumulate(stop - start for _, start, stop in pieces)]
        batch = PagedBatch(ints(starts), ints([each[1] for each in pieces]), self.pages[[each[0] for each in pieces]])
        return batch, *(torch.cat([part[n][start:stop] for n, start, stop in pieces]) for part in parts)

    def store(self, *pieces):
        batch, k, v = self.pack(pieces, self.k, self.v)
        store_kv(k, v, self.cache, batch)

    def attend(self, *pieces, **options):
        batch, q, gate = self.pack(pieces, self.q, self.gate)
        return attend(q, self.cache, batch, gate=gate, **options)

    def exact(self, n, start, stop, first=0):
        k, v = (rounded(part[n][first:stop]) for part in (self.k, self.v))
        return reference.attend(rounded(self.q[n][start:stop]), k, v, self.gate[n][start:stop])


@pytest.mark.parametrize("shape", shapes([(6, 2, 48), (2, 2, 256)], [(8, 2, 256), (24, 4, 256), (9, 3, 64)]))
def test_decode_and_chunked_prefill_have_the_bits_of_a_whole_prefill(shape):
    whole, cut = (Sequences([70, 9], *shape) for _ in range(2))
    whole.store((0, 0, 70))
    expected = whole.attend((0, 0, 70))
    assert error(expected, whole.exact(0, 0, 70)) < 3e-3
    for n, (start, stop) in enumerate(itertools.pairwise([0, 1, 31, 64, 65, 70])):
        pieces = (1, n, n + 1), (1, 0, 0), (0, start, stop)
        cut.store(*pieces)
        assert same_bits(cut.attend(*pieces)[1:], expected[start:stop])


@pytest.fixture
def unit(monkeypatch):
    """The tokens of the shortest split. The interpreter gets shorter ones, so that it reaches the longest."""
    if INTERPRETED:
        monkeypatch.setattr(attention_plan, "_UNIT", type(attention_plan._UNIT)(64))
    return attention_plan._UNIT.value


@pytest.mark.parametrize(("units", "shape"), shapes([(2, (6, 2, 144)), (68, (1, 1, 16))], [(68, (4, 1, 256))]))
def test_split_kv_has_the_bits_of_a_single_pass(monkeypatch, unit, units, shape):
    edge = units * unit
    sequences = Sequences([edge + 4, 3], *shape)
    sequences.store((0, 0, edge + 4), (1, 0, 3))
    pieces = (1, 0, 3), (0, edge - 4, edge + 4)
    split_kv = sequences.attend(*pieces)
    assert error(split_kv[3:], sequences.exact(0, edge - 4, edge + 4)) < 3e-3
    monkeypatch.setattr(attention, "_SLOT_BYTES", 0)
    assert same_bits(sequences.attend(*pieces), split_kv)


@pytest.mark.parametrize("shape", shapes([(2, 1, 16)], [(16, 2, 256)]))
def test_sequences_that_find_no_slots_keep_their_bits(monkeypatch, unit, shape):
    """They want 40, 2, 6 and 3 slots. The prefill comes last in line, and its tiles end in different splits."""
    sequences = Sequences([2 * unit + 1], *shape)
    sequences.store((0, 0, 2 * unit + 1))
    pieces = (0, unit - 10, unit + 10), (0, unit, unit + 1), (0, unit, unit + 3), (0, 2 * unit, 2 * unit + 1)
    expected = torch.cat([sequences.attend(piece) for piece in pieces])
    for slots in (51, 8):
        monkeypatch.setattr(attention, "_SLOT_BYTES", slots * 4 * shape[0] * shape[2])
        with TILES.forced(Tile(16, 16, 4, 3) if INTERPRETED else None):
            assert same_bits(sequences.attend(*pieces), expected)


@pytest.mark.parametrize(
    ("slots", "spread"),
    [(5000, [20, 0, 0, 1, 4, 0]), (103, [0, 0, 0, 1, 4, 0]), (72, [20, 0, 0, 0, 4, 0]), (0, [0] * 6)],
)
def test_the_plan_spreads_long_sequences_with_few_rows_and_decodes_first(slots, spread):
    """They want 40 slots, none, none, 73, 12 and none. 255 empty sequences come between the first two."""
    rows, positions = [20, *[0] * 255, 1, 1900, 1, 4, 0], [1500, *[0] * 255, 1023, 5000, 200_000, 3000, 9000]
    plan, starts = ints([-1] * (4 * 261 + 1)), ints([0, *itertools.accumulate(rows)])
    attention_plan.plan_attention[1](plan, starts, ints(positions), 261, slots, 16, 4, 64)
    counts = plan[:-1].view(4, -1).diff(prepend=ints([[0]] * 4))[:, [0, *range(256, 261)]].tolist()
    whole_items, spread_items, spread_rows, _ = counts
    assert spread_rows == spread
    assert whole_items == [items * (not rows) for items, rows in zip([8, 4, 476, 4, 4, 0], spread, strict=True)]
    assert spread_items == [items * bool(rows) for items, rows in zip([16, 0, 0, 292, 12, 0], spread, strict=True)]
    assert attention_plan.most_splits(200_001) == 73


@pytest.mark.parametrize(
    "tile", [Tile(16, 64, 4, 3, 2), Tile(32, 32, 2, 3), Tile(64, 128, 4, 3), Tile(128, 256, 8, 3)], ids=str
)
@pytest.mark.parametrize("shape", shapes([(3, 1, 48)], [(32, 4, 128), (16, 4, 256)]))
def test_every_kind_of_tile_gives_the_same_bits(unit, shape, tile):
    if tile.queries * shape[2] > 64 * 256 and current_architecture() != 90:
        pytest.skip("fits only Hopper")
    sequences = Sequences([unit + 1, 50], *shape)
    sequences.store((0, 0, unit + 1), (1, 0, 50))
    pieces = (0, unit, unit + 1), (1, 0, 50)
    expected = sequences.attend(*pieces)
    with TILES.forced(tile):
        assert same_bits(sequences.attend(*pieces), expected)


@on_gpu
def test_decodes_have_the_bits_of_a_long_prefill_in_one_graph():
    sequences = Sequences([8192], 16, 4, 256)
    sequences.store((0, 0, 8192))
    expected = sequences.attend((0, 0, 8192))
    batch, q, gate = sequences.pack([(0, 0, 1)] * 8, sequences.q, sequences.gate)
    out, graph = attend(q, sequences.cache, batch, gate=gate), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        attend(q, sequences.cache, batch, gate=gate, out=out)
    for positions in ([0, 63, 64, 1023, 1024, 2047, 5000, 8191], [8191, 1, 2, 3, 4, 5, 6, 4096]):
        batch.positions.copy_(ints(positions))
        q.copy_(sequences.q[0][positions])
        gate.copy_(sequences.gate[0][positions])
        graph.replay()
        assert same_bits(out, expected[positions])


def test_more_sequences_than_one_block_of_a_search():
    sequences = Sequences([3], 1, 1, 16)
    pieces = [(0, 0, 0)] * 257 + [(0, 0, 3)]
    sequences.store(*pieces)
    assert error(sequences.attend(*pieces), sequences.exact(0, 0, 3)) < 3e-3


def test_rows_past_the_last_sequence_are_left_alone():
    sequences = Sequences([8], 2, 1, 16)
    batch, out = PagedBatch(ints([0, 5]), ints([0]), sequences.pages), nans(8, 2, 16)
    store_kv(sequences.k[0], sequences.v[0], sequences.cache, batch)
    attend(sequences.q[0], sequences.cache, batch, out=out)
    assert sequences.cache.isfinite().sum() == 2 * 5 * 16
    assert out.isfinite().all(2).all(1).tolist() == [True] * 5 + [False] * 3


def test_a_batch_of_no_sequences_touches_nothing():
    sequences, out = Sequences([16], 1, 1, 256), nans(16, 1, 256)
    batch = PagedBatch(ints([0]), ints([]), ints([]).view(0, 1))
    store_kv(sequences.k[0], sequences.v[0], sequences.cache, batch)
    attend(sequences.q[0], sequences.cache, batch, out=out)
    assert sequences.cache.isnan().all()
    assert out.isnan().all()


def test_the_first_token_can_be_skipped():
    sequences = Sequences([70], 2, 1, 16)
    sequences.store((0, 0, 70))
    exact = torch.cat([sequences.exact(0, 0, 1), sequences.exact(0, 1, 70, first=1)])
    whole = sequences.attend((0, 0, 70), skip_first=True)
    assert error(whole, exact) < 3e-3
    assert same_bits(sequences.attend((0, 69, 70), skip_first=True), whole[69:])


@on_gpu
def test_pages_past_32_bit_offsets():
    near, far = Sequences([40], 4, 1, 256), Sequences([40], 4, 1, 256, spare_pages=2**31 // (PAGE_TOKENS * 256))
    near.store((0, 0, 40))
    far.store((0, 0, 40))
    assert same_bits(far.attend((0, 0, 40)), near.attend((0, 0, 40)))


@pytest.mark.parametrize(("shape", "message"), [((3, 2, 16), "equal groups"), ((1, 1, 272), "up to 256, not 272")])
def test_refuses_unsupported_head_counts_and_sizes(shape, message):
    with pytest.raises(ValueError, match=message):
        Sequences([1], *shape).attend((0, 0, 1))


class Parts:
    """`attend_splits` and `merge_partials` on some pieces of `Sequences`, with slots that start as NaN."""

    def __init__(self, sequences, pieces, slots):
        self.sequences, self.pieces = sequences, pieces
        batch, self.q, self.gate = sequences.pack(pieces, sequences.q, sequences.gate)
        self.first_rows = batch.starts.tolist()
        self.partials = nans(slots, self.q.shape[1], PARTIAL_HEADER + self.q.shape[2])

    def attend(self, items, heads=slice(None), kv_heads=slice(None), **options):
        """An item is (piece, start, stop, first slot, continues). Only its own pages are listed."""
        work, pages = [], []
        for piece, start, stop, slot, continues in items:
            n, position, end = self.pieces[piece]
            work.append([self.first_rows[piece], end - position, position, start, stop, len(pages), slot, continues])
            pages += self.sequences.pages[n, start // PAGE_TOKENS : -(-min(stop, end) // PAGE_TOKENS)].tolist()
        cache, most_rows = self.sequences.cache[:, kv_heads], max(each[1] for each in work)
        tables = ints(work), ints(pages), self.partials[:, heads]
        attend_splits(self.q[:, heads], cache, *tables, most_rows=most_rows, **options)

    def attend_each_split(self, **options):
        """All in one call, the last first. Returns each row's slots."""
        items, lists, slot = [], [], 0
        for piece, (_, position, end) in enumerate(self.pieces):
            own = []
            for start, stop in itertools.pairwise(split_starts(end)):
                own.append((piece, start, stop, slot, 0))
                slot += end - position
            lists += [[each[3] + r for each in own if each[1] <= position + r] for r in range(end - position)]
            items += own
        self.attend(items[::-1], **options)
        return lists

    def merge(self, lists, heads=slice(None), out=None):
        out = nans(*self.q.shape) if out is None else out
        starts, slots = [0, *itertools.accumulate(map(len, lists))], [*itertools.chain(*lists)]
        merge_partials(self.partials[:, heads], ints(starts), ints(slots), gate=self.gate[:, heads], out=out[:, heads])
        return out


def test_the_host_knows_where_splits_start():
    starts = split_starts(80_000)
    assert starts == [*range(0, 16_384, 1024), *range(16_384, 65_536, 2048), *range(65_536, 81_921, 4096)]
    for count, start in enumerate(starts[:-1]):
        assert (split_starts(start), split_starts(start + 1)) == (starts[: count + 1], starts[: count + 2])


@pytest.mark.parametrize(
    ("units", "shape", "options"),
    shapes(
        [(2, (6, 2, 144), {}), (68, (1, 1, 16), {"skip_first": True, "scale": 0.3})],
        [(68, (16, 2, 256), {}), (3, (32, 8, 128), {"skip_first": True})],
    ),
)
def test_splits_in_slots_of_their_own_merge_to_the_bits_of_attend(unit, units, shape, options):
    edge = units * unit
    sequences = Sequences([edge + 3, 3], *shape)
    sequences.store((0, 0, edge + 3), (1, 0, 3))
    pieces = (1, 0, 3), (0, edge - 2, edge + 3), (0, unit, unit + 1)
    parts = Parts(sequences, pieces, slots=220)
    lists = parts.attend_each_split(**options)
    assert same_bits(parts.merge(lists), sequences.attend(*pieces, **options))
    written = parts.partials[:, :, 0].isfinite().any(1).nonzero().flatten().tolist()
    assert written == sorted(itertools.chain(*lists))


@pytest.mark.parametrize("cuts", [(), (1,), (1, 2), (2, 3)], ids=str)
@pytest.mark.parametrize("shape", shapes([(3, 1, 48)], [(16, 2, 256), (32, 4, 128)]))
def test_splits_that_continue_one_slot_have_the_bits_of_attend(unit, shape, cuts):
    """The prefill's rows lie on both sides of a split's start, also within one tile, and the decode ends earlier."""
    sequences = Sequences([3 * unit + 9, unit + 2], *shape)
    sequences.store((0, 0, 3 * unit + 9), (1, 0, unit + 2))
    pieces = (0, 3 * unit - (7 if INTERPRETED else 2500), 3 * unit + 9), (1, unit + 1, unit + 2)
    rows = pieces[0][2] - pieces[0][1]
    parts = Parts(sequences, pieces, slots=rows + 1)
    with TILES.forced(Tile(16, 16, 4, 3) if INTERPRETED else None):
        for start, stop in itertools.pairwise([0, *(cut * unit for cut in cuts), 3 * unit + 9]):
            parts.attend([(0, start, stop, 1, start), (1, start, stop, 0, start)])
    out = parts.merge([[(r + 1) % (rows + 1)] for r in range(rows + 1)])
    assert same_bits(out, sequences.attend(*pieces))


@pytest.mark.parametrize("shape", shapes([(4, 2, 16)], [(16, 2, 256)]))
def test_heads_can_be_taken_apart(unit, shape):
    """One KV head with all of its query heads, and the other's in two halves. Two splits share the first slot."""
    sequences, quarter = Sequences([2 * unit + 2], *shape), shape[0] // 4
    sequences.store((0, 0, 2 * unit + 2))
    piece = 0, 2 * unit, 2 * unit + 2
    parts = Parts(sequences, [piece], slots=4)
    parts.q, out = parts.q.bfloat16(), nans(*parts.q.shape, dtype=torch.bfloat16)  # The kernel reads such a q in place.
    for first, last, kv_head in (0, 2, 0), (2, 3, 1), (3, 4, 1):
        heads = slice(first * quarter, last * quarter)
        parts.attend([(0, 0, 2 * unit, 2, 0), (0, 2 * unit, 3 * unit, 0, 0)], heads, slice(kv_head, kv_head + 1))
        assert parts.partials[:, heads.stop :].isnan().all()
        parts.merge([[2, 0], [3, 1]], heads, out)
        assert out[:, heads.stop :].isnan().all()
    assert out.equal(sequences.attend(piece, out=torch.empty_like(out)))


def test_no_work_and_rows_without_slots_touch_nothing():
    sequences = Sequences([3], 2, 1, 16)
    sequences.store((0, 0, 3))
    parts, out = Parts(sequences, [(0, 0, 3)], slots=3), normal(3, 2, 16)
    attend_splits(parts.q, sequences.cache, ints([]).view(0, WORK_COLUMNS), ints([]), parts.partials, most_rows=0)
    assert parts.partials.isnan().all()
    parts.attend_each_split()
    expected = out.clone()
    expected[1] = attend(parts.q, sequences.cache, *sequences.pack([(0, 0, 3)]))[1]
    merge_partials(parts.partials, ints([0, 0, 1, 1]), ints([1]), out=out)
    assert same_bits(out, expected)


@on_gpu
def test_pages_and_slots_past_32_bit_offsets():
    far = 2**31 // (4 * (PARTIAL_HEADER + 256)) + 1
    sequences = Sequences([40], 4, 1, 256, spare_pages=2**31 // (PAGE_TOKENS * 256))
    sequences.store((0, 0, 40))
    parts = Parts(sequences, [(0, 0, 40)], slots=far + 40)
    parts.attend([(0, 0, 40, far, 0)])
    assert same_bits(parts.merge([[far + r] for r in range(40)]), sequences.attend((0, 0, 40)))


def test_the_parts_refuse_tables_of_the_wrong_shape():
    sequences, work, partials = Sequences([1], 2, 1, 16), ints([[0, 1, 0, 0, 1, 0, 0, 0]]), nans(1, 2, 32)
    q, cache, pages = sequences.q[0], sequences.cache, ints([0])
    with pytest.raises(ValueError, match=r"partials must have the shape \[any, 2, 32\]"):
        attend_splits(q, cache, work, pages, nans(1, 2, 16), most_rows=1)
    with pytest.raises(ValueError, match=r"work must have the shape \[any, 8\]"):
        attend_splits(q, cache, work[:, :7], pages, partials, most_rows=1)
    with pytest.raises(ValueError, match="most_rows must be at least 1"):
        attend_splits(q, cache, work, pages, partials, most_rows=0)
    with pytest.raises(ValueError, match=r"starts must have the shape \[2\]"):
        merge_partials(partials, ints([0]), pages, out=nans(1, 2, 16))
