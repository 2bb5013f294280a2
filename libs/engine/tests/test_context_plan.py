"""The plans of context-parallel ranks, followed by a model in which a partial is the list of the pages that it read."""

import itertools
import random

import numpy as np
import pytest

from samebits_engine._backend import ScheduledChunk
from samebits_engine._runner.context_plan import ContextPlanner

STARTS = [0, 32, 64, 128, 192, 320, 448, 576]  # They grow, as on a GPU.
RANK_PAGES = 40
ROOMY = {"most_borrowed": 40, "partial_bytes": 1, "rank_slots": 999, "all_slots": 9999, "window_pages": 40}


def planners(ranks, **limits):
    common = {"ranks": ranks, "rank_pages": RANK_PAGES, "split_starts": np.array(STARTS), "token_bytes": 1}
    return [ContextPlanner(rank=rank, **common, **ROOMY | limits) for rank in range(ranks)]


def chunk(pages, end, rows=1):
    return ScheduledChunk(slot=0, start=end - rows, tokens=[0] * rows, pages=pages)


def splits_seen(row, position, start, stop, table):
    """`table` begins with the page of `start`."""
    spans = [(a, min(b, stop, position + 1)) for a, b in itertools.pairwise(STARTS) if a >= start]
    return [(row, a, b, table[(a - start) // 16 : -((start - b) // 16)]) for a, b in spans if a < b]


def attend_splits(work, pool, slots):
    table = [pool.get(page) for page in work.pages.tolist()]
    for items, most_rows in work.launches:
        written = [slot + row for _, rows, *_, slot, _ in items.tolist() for row in range(rows)]
        assert len(set(written)) == len(written), "items run at the same time"
        for first, rows, position, start, stop, first_page, slot, continues in items.tolist():
            assert rows <= most_rows
            for row in range(rows):
                if seen := splits_seen(first + row, position + row, start, stop, table[first_page:]):
                    slots[slot + row] = slots[slot + row] + seen if continues else seen


def received(by_rank):
    assert all(each.counts == [len(other.own) for other in by_rank] for each in by_rank)
    return [rank * RANK_PAGES + page for rank, each in enumerate(by_rank) for page in each.own]


def follow(group, chunks, batch_rows):
    """For each rank, what each row has merged."""
    merged = [{} for _ in group]
    for rounds in zip(*(each.plan(chunks, batch_rows) for each in group), strict=True):
        borrowed, exchanged = received([each.borrowed for each in rounds]), []
        assert len(borrowed) <= group[0].most_borrowed
        for rank, each in enumerate(rounds):
            assert each.counts == rounds[0].counts
            assert each.counts[rank] <= group[0].rank_slots
            pool = dict(enumerate([*range(rank * RANK_PAGES, (rank + 1) * RANK_PAGES), *borrowed]))
            attend_splits(each.own_work, pool, computed := [None] * each.counts[rank])
            exchanged += computed
        partials = [exchanged + [None] * (group[0].all_slots - len(exchanged)) for _ in group]
        for windows in zip(*(each.windows for each in rounds), strict=True):
            pages = received([each.pages for each in windows])
            assert len(pages) <= group[0].window_pages
            for window, slots in zip(windows, partials, strict=True):
                attend_splits(window.work, dict(enumerate(pages)), slots)
        for each, slots, rows in zip(rounds, partials, merged, strict=True):
            assert len(each.starts) == batch_rows + 1
            for row in np.flatnonzero(np.diff(each.starts)).tolist():
                first, *later = (slots[slot] for slot in each.slots[each.starts[row] : each.starts[row + 1]])
                assert all(len(one) == 1 for one in later), "only the first splits may be merged ahead"
                rows[row] = [*first, *itertools.chain(*later)]
    return merged


def random_batch(chance, ranks):
    """Sequences that share prefixes, with some pages on another rank than their split's."""
    strays, chunks = chance.choice([0, 0.1, 1]), []
    for _ in range(chance.randint(1, 5)):
        end = min(max(chance.choice(STARTS) + chance.choice([-17, -1, 0, 1, 2, 16, 40]), 1), STARTS[-1])
        pages = list(chance.choice(chunks).pages[: chance.randrange(20)]) if chunks else []
        rank = chance.randrange(ranks)
        while len(pages) * 16 < end + 16:
            if len(pages) * 16 in STARTS or chance.random() < strays:
                rank = chance.randrange(ranks)
            pages.append(rank * RANK_PAGES + chance.randrange(RANK_PAGES))
        chunks.append(chunk(pages, end, min(end, chance.choice([1, 1, 4, 16, 17, 70]))))
    return chunks


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_row_merges_its_own_splits_in_order_within_the_buffers(ranks):
    for seed in range(60):
        chance = random.Random(seed)
        chunks, slots = random_batch(chance, ranks), chance.choice([7, 30, 999])
        limits = {"most_borrowed": [0, 3, 40], "partial_bytes": [1, 4, 99], "window_pages": [8, 11, 40]}
        limits = {name: chance.choice(values) for name, values in limits.items()}
        rows = [(position, each.pages) for each in chunks for position in range(each.start, each.end)]
        expected = {row: splits_seen(row, at, 0, STARTS[-1], pages) for row, (at, pages) in enumerate(rows)}
        group = planners(ranks, rank_slots=slots, all_slots=ranks * slots + 8, **limits)
        assert follow(group, chunks, len(rows) + chance.choice([0, 5])) == [expected] * ranks, seed


def test_the_end_of_a_system_prompt_is_sent_once_and_no_sequence_s_own_page_at_all():
    system, chunks = [0, 1, 2, 3, 4], []
    for number in range(8):
        own = (1 + number % 2) * RANK_PAGES + 3 * number
        chunks.append(chunk([*system, own, own + 1, own + 2], 128))
    (plan,) = planners(3, most_borrowed=1)[0].plan(chunks, 8)
    assert (plan.borrowed.own, plan.borrowed.counts, plan.counts, plan.windows) == ([4], [1, 0, 0], [16, 4, 4], [])
