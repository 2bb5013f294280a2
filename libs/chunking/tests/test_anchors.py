import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits_chunking import Anchor, Grid, fork_before, place_anchors, rolling_anchor

GRID = Grid(16)


def test_each_anchor_rounds_down():
    assert list(place_anchors(GRID, 5000, fork=4990, branch=1000, hints=[47]).items()) == [
        (32, Anchor.HINT),
        (992, Anchor.BRANCH),
        (4096, Anchor.PERIODIC),
        (4976, Anchor.FORK),
        (4992, Anchor.PROMPT_END),
    ]


def test_the_end_of_the_prompt_leaves_a_token_to_compute():
    assert place_anchors(GRID, 65) == {64: Anchor.PROMPT_END}
    assert place_anchors(GRID, 64) == {48: Anchor.PROMPT_END}
    assert place_anchors(GRID, 64, fork=64) == {48: Anchor.FORK}
    assert place_anchors(GRID, 16) == {}


def test_anchors_at_or_before_the_start_are_left_out():
    assert place_anchors(GRID, 100, start=64, fork=79, hints=[20, 80]) == {80: Anchor.HINT, 96: Anchor.PROMPT_END}


@pytest.mark.parametrize(("most", "expected"), [(4, [4096, 8192, 12288, 16384]), (3, [8192, 16384]), (0, [])])
def test_periodic_anchors_spread_out_to_keep_their_limit(most, expected):
    anchors = place_anchors(GRID, 20_000, most_periodic=most)
    assert [position for position, anchor in anchors.items() if anchor is Anchor.PERIODIC] == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 64), st.integers(1, 20_000), st.data())
def test_the_fork_costs_at_most_one_grid_step(step, length, data):
    fork = data.draw(st.integers(0, length))
    anchors = place_anchors(Grid(step), length, fork=fork, hints=data.draw(st.lists(st.integers(0, length))))
    assert all(0 < position < length and position % step == 0 for position in anchors)
    assert fork - max([0, *(position for position in anchors if position <= fork)]) <= step


def test_the_fork_token_counts_only_among_the_final_sixteen_ids():
    assert fork_before([7, 1, 7, 1, 1], 7) == 2
    assert fork_before([1, 7] + [1] * 15, 7) == 1
    assert fork_before([1, 7] + [1] * 16, 7) is None
    assert fork_before([], 7) is None


@pytest.mark.parametrize(
    ("prompt", "start", "stop", "same", "different"),
    [
        (40, 47, 48, 48, None),
        (40, 48, 49, None, None),
        (40, 0, 40, None, None),
        (48, 0, 48, 48, 48),
        (40, 0, 70, 64, None),
    ],
)
def test_the_rolling_anchor_follows_the_output_only_where_decode_equals_prefill(prompt, start, stop, same, different):
    assert rolling_anchor(GRID, prompt, start, stop, decode_equals_prefill=True) == same
    assert rolling_anchor(GRID, prompt, start, stop, decode_equals_prefill=False) == different
