import itertools

import pytest
import torch

from samebits_gdn_kernels import StateBatch, causal_conv, dilated_conv, gated_delta_rule, gates, reference
from samebits_row_kernels import Team
from tensors import error, ints, normal, same_bits

TOKENS, SLOTS = 70, 12


class Delta:
    def __init__(self, key_heads, heads, key_size, value_size, seed=0):
        q, k = (normal(TOKENS, key_heads, key_size, seed=seed + i) for i in (1, 2))
        g, beta = -0.05 * normal(TOKENS, heads, seed=seed).abs(), normal(TOKENS, heads, seed=seed + 3).sigmoid()
        self.rows = q, k, normal(TOKENS, heads, value_size, seed=seed + 4), g, beta
        self.state = normal(heads, key_size, value_size, seed=seed)

    run = staticmethod(gated_delta_rule)

    def exact(self):
        return reference.gated_delta_rule(*self.rows, self.state)


class Conv:
    def __init__(self, channels, seed=0):
        self.rows, self.state = (normal(TOKENS, channels, seed=seed),), normal(3, channels, seed=seed)
        self.weight = normal(4, channels)

    def run(self, x, states, batch, on=None):
        return causal_conv(x, self.weight, states, batch, on=on)

    def exact(self):
        return reference.causal_conv(*self.rows, self.weight, self.state)


class Dilated:
    def __init__(self, channels, taps, dilation, seed=0):
        self.rows, self.weight, self.dilation = (normal(TOKENS, channels, seed=seed),), normal(taps, channels), dilation
        self.state = normal((taps - 1) * dilation, channels, seed=seed)

    def run(self, x, states, batch, on=None):
        return dilated_conv(x, self.weight, states, batch, dilation=self.dilation, on=on)

    def exact(self):
        return reference.dilated_conv(*self.rows, self.weight, self.state, self.dilation)


CASES = [(Delta, (2, 2, 128, 128)), (Delta, (2, 6, 16, 32)), (Delta, (1, 2, 21, 75)), (Conv, (37,)), (Conv, (4200,))]
CASES += [(Dilated, (1100, 4, 3)), (Dilated, (37, 2, 2))]


def pool(*cases):
    states = torch.full((SLOTS, *cases[0].state.shape), torch.nan)
    states[: len(cases)] = torch.stack([case.state for case in cases])
    return states


def step(states, parts, team=None):
    """Each part is (case, slot, start, end, {position: snapshot slot})."""
    starts = itertools.accumulate((end - start for _, _, start, end, _ in parts), initial=0)
    snapshots = [wanted.get(t + 1, -1) for _, _, start, end, wanted in parts for t in range(start, end)]
    batch = StateBatch(ints(list(starts)), ints([part[1] for part in parts]), ints(snapshots))
    pieces = [[rows[start:end] for rows in case.rows] for case, _, start, end, _ in parts]
    return parts[0][0].run(*map(torch.cat, zip(*pieces, strict=True)), states, batch, on=team)


@pytest.mark.parametrize(("kind", "shape"), CASES)
def test_outputs_and_snapshots_agree_with_float64(kind, shape):
    case, wanted = kind(*shape), {1: 5, 2: 9, 33: 2, TOKENS: 7}
    states = pool(case)
    outputs, after = case.exact()
    assert error(step(states, [(case, 0, 0, TOKENS, wanted)]), outputs) < 1e-6
    for position, slot in [*wanted.items(), (TOKENS, 0)]:
        assert error(states[slot], after[position - 1]) < 1e-6
    assert states[[1, 3, 4, 6, 8, 10, 11]].isnan().all()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("kind", "shape"), CASES)
def test_chunking_batching_and_threads_change_no_bit(kind, shape, threads):
    case, other, wanted = kind(*shape), kind(*shape, seed=9), {1: 2, 3: 3, 4: 4, 20: 5, 69: 6}
    expected, states = pool(case), pool(case, other)
    whole = step(expected, [(case, 0, 0, TOKENS, wanted)])
    with Team(threads) as team:
        for turn, (start, end) in enumerate(itertools.pairwise([0, 1, 2, 4, 4, 7, 40, 69, TOKENS])):
            got = step(states, [(other, 1, 3 * turn, 3 * turn + 3, {}), (case, 0, start, end, wanted)], team)
            assert same_bits(got[3:], whole[start:end])
    assert same_bits(states[[0, 2, 3, 4, 5, 6]], expected[[0, 2, 3, 4, 5, 6]])


@pytest.mark.parametrize(("kind", "shape"), CASES)
def test_a_snapshot_continues_exactly_and_a_rounded_one_would_not(kind, shape):
    case = kind(*shape)
    states = pool(case)
    whole = step(states, [(case, 0, 0, TOKENS, {29: 1})])
    states[2] = states[1].bfloat16()
    assert not same_bits(step(states, [(case, 2, 29, TOKENS, {})]), whole[29:])
    assert same_bits(step(states, [(case, 1, 29, TOKENS, {})]), whole[29:])


@pytest.mark.parametrize("case", [Delta(1, 1, 16, 16), Conv(16), Dilated(16, 2, 2)])
@pytest.mark.parametrize(
    ("starts", "slot", "snapshot"), [([0, 1], SLOTS, -1), ([0, 1], -1, -1), ([0, 1], 0, SLOTS), ([0, 2], 0, -1)]
)
def test_refuses_slots_and_starts_that_are_out_of_range(case, starts, slot, snapshot):
    with pytest.raises(IndexError, match="out of range"):
        case.run(
            *(rows[:1] for rows in case.rows), pool(case), StateBatch(ints(starts), ints([slot]), ints([snapshot]))
        )


def test_a_transposed_state_is_refused():
    case = Delta(1, 1, 16, 32)
    with pytest.raises(ValueError, match=r"states must have the shape \[any, 1, 16, 32\], not \[12, 1, 32, 16\]"):
        step(pool(case).mT.contiguous(), [(case, 0, 0, 1, {})])


@pytest.mark.parametrize("options", [{}, {"allow_neg_eigval": True}])
def test_gates_agree_with_float64_over_their_whole_range(options):
    arguments = 12 * normal(130, 19), 12 * normal(130, 19, seed=1), normal(19), torch.zeros(19)
    for got, exact in zip(gates(*arguments, **options), reference.gates(*arguments, **options), strict=True):
        assert ((got - exact) / exact).abs().max() < 6e-7
