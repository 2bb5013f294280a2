"""Routing and experts: close to float64, and the same bits in any batch."""

import pytest
import torch

from triton_rig import DEVICE, ints, nans, normal, on_gpu, rounded, shapes  # isort: skip

from samebits_row_kernels import reference
from samebits_row_kernels._triton.experts import TILES
from samebits_row_kernels._triton.gemm import Tile
from samebits_row_kernels.triton import ExpertWeights, Weight, add_experts, expert_linear, linear, route
from tensors import error, same_bits


def pack(*stacks):
    weights = ExpertWeights.empty(*stacks[0].shape, gated=len(stacks) == 2, device=DEVICE)
    for expert, matrices in enumerate(zip(*stacks, strict=True)):
        weights.fill(expert, *(matrix.cpu() for matrix in matrices))
    return weights


def skewed(rows, top, experts):
    """The first experts serve most rows, and the last ones few."""
    return reference.route(normal(rows, experts) - torch.linspace(0, 4, experts, device=DEVICE), top)[0].int()


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("experts", "top"), [(1, 1), (12, 3), (256, 8), (600, 10)])
def test_routing_agrees_with_float64(experts, top, normalize):
    logits = (3 * normal(3, experts + 1))[:, :experts]
    chosen, shares = route(logits, top, normalize=normalize)
    exact_chosen, exact_shares = reference.route(logits, top, normalize)
    assert chosen.tolist() == exact_chosen.tolist()
    assert error(shares, exact_shares) < 1e-5
    assert same_bits(route(logits[2:], top, normalize=normalize)[1], shares[2:])


def test_ties_nans_and_padding():
    logits = torch.zeros(6, 40, device=DEVICE)
    logits[0, [35, 3, 19]], logits[1, 0], logits[2, 1:] = 1, -0.0, -torch.inf
    logits[3, 30], logits[4] = torch.nan, torch.nan
    chosen, shares = route(logits, 4, live=ints([5]))
    assert chosen.tolist() == [[3, 19, 35, 0], *[[0, 1, 2, 3]] * 4, [3, 19, 35, 0]]
    assert shares[1:3].tolist() == [[0.25] * 4, [1, 0, 0, 0]]
    assert shares[3:5].isnan().all()


@pytest.mark.parametrize(("experts", "outputs", "inputs"), shapes([(7, 38, 80)], [(256, 2048, 512)]))
def test_an_input_for_each_expert_agrees_with_float64_and_writes_only_its_output(experts, outputs, inputs):
    x, matrices, chosen = (
        rounded(normal(5, 2, inputs)),
        rounded(normal(experts, outputs, inputs)),
        skewed(5, 2, experts),
    )
    whole = nans(7, 2 * outputs + 4)
    out = expert_linear(x, pack(matrices), chosen, out=whole[1:6, :-4].unflatten(1, (2, -1)))
    assert error(out, reference.expert_linear(x, matrices, chosen)) < 1e-4
    assert whole.isfinite().sum() == out.numel()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), shapes([(72, 80)], [(512, 2048)]))
def test_a_product_has_the_bits_of_linear_in_every_tile(outputs, inputs, gated):
    stacks = [normal(5, outputs, inputs, seed=seed) / 8 for seed in range(1 + gated)]
    x, chosen, weights = normal(350, inputs), skewed(350, 3, 5), pack(*stacks)
    plain = Weight.pack_swiglu if gated else Weight.pack
    by_expert = torch.stack([linear(x, plain(*matrices, device=DEVICE)) for matrices in zip(*stacks, strict=True)], 1)
    expected = by_expert[torch.arange(350, device=DEVICE)[:, None], chosen]
    with TILES.forced(None) as lookups:
        for rows in (slice(0, 0), slice(4, 5), slice(4, 20), slice(3, 73), slice(0, 350)):
            assert same_bits(expert_linear(x[rows], weights, chosen[rows]), expected[rows])
    assert len({tile for _, tile in lookups}) == 3
    for tile in (Tile(16, 64, 32, 4, 3), Tile(32, 64, 128, 4, 3, swapped=True)):
        with TILES.forced(tile):
            for rows in (slice(4, 9), slice(3, 23)):
                assert same_bits(expert_linear(x[rows], weights, chosen[rows]), expected[rows])


def test_more_pairs_than_are_grouped_in_one_block():
    x, matrices, chosen = rounded(normal(2100, 16)), rounded(normal(3, 4, 16)), skewed(2100, 2, 3)
    out = expert_linear(x, pack(matrices), chosen, out=nans(2100, 2, 4))
    assert error(out, reference.expert_linear(x, matrices, chosen)) < 1e-4


@pytest.mark.parametrize("rows", [1, 20])
def test_an_expert_that_does_not_exist_writes_nothing_and_one_may_be_chosen_twice(rows):
    chosen = ints([[-1, 3, 4, 0, 99, 3]] * rows)
    out = expert_linear(normal(rows, 16), pack(normal(4, 8, 16)), chosen, out=nans(rows, 6, 8))
    assert out.isfinite().sum(2).tolist() == [[0, 8, 0, 8, 0, 8]] * rows


def test_add_experts_agrees_with_float64_and_leaves_other_columns():
    parts, frame = (normal(3, 3, 520), normal(3, 3), normal(3, 520), normal(3, 9)[:, 8:]), normal(3, 528)
    expected = frame.double()
    expected[:, 4:-4] += reference.mix_experts(*parts)
    add_experts(frame[:, 4:-4], *parts)
    assert error(frame, expected) < 1e-6


def test_adding_without_a_shared_expert():
    products, shares, whole = normal(3, 2, 520), normal(3, 2), normal(3, 520)
    expected, alone = whole + reference.mix_experts(products, shares), whole[2:].clone()
    add_experts(whole, products, shares)
    add_experts(alone, products[2:], shares[2:])
    assert error(whole, expected) < 1e-6
    assert same_bits(alone, whole[2:])
    with pytest.raises(ValueError, match="both `shared` and `gate`"):
        add_experts(whole, products, shares, whole)


@on_gpu
def test_a_graph_follows_the_routing_of_each_replay():
    x, weights, logits = normal(64, 64), pack(normal(9, 32, 64)), normal(64, 9)

    def run():
        return expert_linear(x, weights, route(logits, 2)[0])

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    for routing in (normal(64, 9, seed=1), torch.zeros_like(logits)):
        logits.copy_(routing)
        graph.replay()
        assert same_bits(out, run())
