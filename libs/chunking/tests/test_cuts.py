import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits_chunking import Budget, Grid, Shares

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def test_grids_compose_by_least_common_multiple():
    assert Grid.common(16, 1, 1) == Grid(16)
    assert Grid.common(16, 64, 24) == Grid(192)


@pytest.mark.parametrize("step", [0, -16, 1.5, True, "16"])
def test_a_step_is_a_positive_integer(step):
    with pytest.raises(ValueError, match="positive integer"):
        Grid(step)
    with pytest.raises(ValueError, match="positive integer"):
        Grid.common(16, step)


@pytest.mark.parametrize(
    ("start", "end", "tokens", "stop"),
    [
        pytest.param(0, 100, 40, 32, id="a new request rounds down"),
        pytest.param(32, 100, 40, 64, id="so does a continuing one"),
        pytest.param(32, 100, 15, 32, id="a cut that rounds to nothing waits"),
        pytest.param(96, 100, 15, 100, id="the final chunk may be short"),
        pytest.param(0, 100, 100, 100, id="an exactly filled budget"),
        pytest.param(0, 100, 99, 96, id="one token short"),
        pytest.param(5, 100, 20, 16, id="a start off the grid returns to it"),
        pytest.param(5, 100, 3, 5, id="and never goes backwards"),
    ],
)
def test_a_chunk_ends_on_the_grid_unless_it_is_the_last(start, end, tokens, stop):
    assert Grid(16).cut(start, end, tokens) == stop


def test_a_budget_below_the_grid_is_refused():
    with pytest.raises(ValueError, match="15 tokens a step is below the grid of 16"):
        Budget(15, Grid(16))
    with pytest.raises(ValueError, match="15 tokens a step is below the grid of 16"):
        Budget(64, Grid(16), paced_tokens=15)


def test_prefills_are_paced_only_beside_decode_rows():
    budget, prefills = Budget(256, Grid(16), paced_tokens=64), [(0, 20), (0, 500)]
    assert budget.divide(0, 3, prefills) == Shares(3, (20, 32))
    assert budget.divide(0, 0, prefills) == Shares(0, (20, 224))
    assert budget.divide(0, 220, prefills) == Shares(220, (20, 16))


def test_decode_rows_come_first_and_prefills_fill_the_rest():
    assert Budget(64, Grid(16)).divide(0, 3, [(0, 500), (32, 40), (0, 500)]) == Shares(3, (48, 40, 0))


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    budget = Budget(64, Grid(16))
    assert [budget.divide(turn, 0, [(0, 9000), (0, 20)]).stops for turn in (0, 2)] == [(64, 0), (32, 20)]


def test_many_decoders_yield_a_grid_step_on_every_second_turn():
    budget = Budget(20, Grid(16))
    assert [budget.divide(turn, 30, [(0, 100)]) for turn in (0, 1)] == [Shares(4, (16,)), Shares(20, (0,))]
    assert budget.divide(0, 30, []) == Shares(20, ())


@quick
@given(
    step=st.integers(1, 32),
    extra=st.integers(0, 100),
    paced=st.none() | st.integers(0, 100),
    decodes=st.integers(0, 150),
    work=st.lists(st.tuples(st.integers(0, 5), st.integers(1, 200)), max_size=5),
    first_turn=st.integers(0, 3),
)
def test_any_four_turns_keep_the_budget_and_the_grid_and_starve_nothing(step, extra, paced, decodes, work, first_turn):
    budget = Budget(step + extra, Grid(step), None if paced is None else step + paced)
    prefills = [(done * step, done * step + left) for done, left in work]
    turns = [budget.divide(turn, decodes, prefills) for turn in range(first_turn, first_turn + 4)]
    for shares in turns:
        spans = list(zip(prefills, shares.stops, strict=True))
        assert 0 <= shares.decodes <= decodes
        assert shares.decodes + sum(stop - start for (start, _), stop in spans) <= budget.tokens
        assert all(stop == end or (start <= stop < end and stop % step == 0) for (start, end), stop in spans)
    assert not decodes or any(shares.decodes for shares in turns)
    assert not prefills or any(shares.stops[0] > prefills[0][0] for shares in turns)
