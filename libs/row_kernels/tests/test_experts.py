import hashlib

import pytest
import torch

from samebits_row_kernels import (
    ExpertWeights,
    Graph,
    Team,
    Weight,
    add_experts,
    expert_linear,
    linear,
    reference,
    route,
)
from tensors import error, ints, normal, same_bits

DTYPES = [torch.bfloat16, torch.int8]


def pack(*stacks, dtype=torch.bfloat16):
    weights = ExpertWeights.empty(*stacks[0].shape, dtype, gated=len(stacks) == 2)
    for expert, matrices in enumerate(zip(*stacks, strict=True)):
        weights.fill(expert, *matrices)
    return weights


def skewed(rows, top, experts, seed=0):
    """The first experts serve most rows, and the last ones few."""
    return reference.route(normal(rows, experts, seed=seed) - torch.linspace(0, 4, experts), top)[0].int()


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("experts", "top"), [(1, 1), (12, 3), (37, 37), (256, 8), (512, 10), (4096, 17)])
def test_routing_agrees_with_float64(experts, top, normalize):
    logits = 3 * normal(9, experts + 1)[:, :experts]
    chosen, shares = route(logits, top, normalize=normalize)
    exact_chosen, exact_shares = reference.route(logits, top, normalize)
    assert chosen.tolist() == exact_chosen.tolist()
    assert error(shares, exact_shares) < 1e-6
    alone = [route(logits[r : r + 1], top, normalize=normalize)[1] for r in range(9)]
    assert same_bits(torch.cat(alone), shares)


def test_the_lower_expert_wins_a_tie():
    logits = torch.zeros(3, 40)
    logits[0, [35, 3, 19]], logits[1, 0], logits[2, 1:] = 1, -0.0, -torch.inf
    chosen, shares = route(logits, 4)
    assert chosen.tolist() == [[3, 19, 35, 0], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert shares[1:].tolist() == [[0.25] * 4, [1, 0, 0, 0]]


@pytest.mark.parametrize(("columns", "poison"), [(5, torch.nan), (5, torch.inf), (..., torch.nan), (..., -torch.inf)])
def test_non_finite_logits_affect_their_own_row_only(columns, poison):
    logits = normal(3, 20)
    clean = route(logits, 4)[1]
    logits[1, columns] = poison
    chosen, shares = route(logits, 4)
    assert len(set(chosen[1].tolist()) & set(range(20))) == 4
    assert shares[1].isnan().all()
    assert same_bits(shares[::2], clean[::2])


def test_padding_rows_are_routed_like_the_first():
    logits = normal(6, 20)
    plain = route(logits, 3)[0].tolist()
    assert route(logits, 3, live=ints([2]))[0].tolist() == plain[:2] + plain[:1] * 4 != plain


@pytest.mark.parametrize("shape", [(40, 48), (40, 3, 48)], ids=["one input", "an input for each choice"])
def test_products_agree_with_float64(shape):
    x, matrices, chosen = normal(*shape).bfloat16().float(), normal(7, 70, 48).bfloat16(), skewed(40, 3, 7)
    assert error(expert_linear(x, pack(matrices), chosen), reference.expert_linear(x, matrices, chosen)) < 1e-6


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("outputs", [8, 40, 64, 150])
def test_a_product_has_the_bits_of_linear_at_any_batch_size_and_thread_count(outputs, gated, dtype):
    stacks = [normal(9, outputs, 208, seed=seed) / 8 for seed in range(1 + gated)]
    x, chosen, weights = normal(70, 208), skewed(70, 3, 9), pack(*stacks, dtype=dtype)
    plain = Weight.pack_swiglu if gated else Weight.pack
    by_expert = torch.stack([linear(x, plain(*matrices, dtype)) for matrices in zip(*stacks, strict=True)], 1)
    expected = by_expert[torch.arange(70)[:, None], chosen]
    for threads in (1, 3):
        with Team(threads) as team:
            for rows in (slice(0, 0), slice(4, 5), slice(1, 13), slice(2, 15), slice(0, 70)):
                assert same_bits(expert_linear(x[rows], weights, chosen[rows], on=team), expected[rows])


def test_a_graph_follows_the_routing_of_each_replay():
    x, weights, chosen = normal(30, 32), pack(normal(9, 20, 32)), torch.zeros(30, 2, dtype=torch.int32)
    frame = torch.full((30, 50), torch.nan)
    with Team(2) as team:
        graph = Graph(team)
        out = expert_linear(x, weights, chosen, out=frame[:, 5:45].unflatten(1, (2, 20)), on=graph)
        for routing in (skewed(30, 2, 9), torch.full((30, 2), 8), torch.arange(60).view(30, 2) % 9):
            chosen.copy_(routing)
            graph.replay()
            assert same_bits(out, expert_linear(x, weights, chosen))
    assert frame.isnan().sum() == 30 * 10


def test_add_experts_agrees_with_float64_and_leaves_other_columns():
    parts, frame = (normal(5, 3, 37), normal(5, 3), normal(5, 37), normal(5, 9)[:, 8:]), normal(5, 50)
    expected = frame.double()
    expected[:, 3:40] += reference.mix_experts(*parts)
    add_experts(frame[:, 3:40], *parts)
    assert error(frame, expected) < 1e-6


def test_adding_without_a_shared_expert_agrees_with_float64_and_is_batch_invariant():
    products, shares, residual = normal(5, 3, 37), normal(5, 3), normal(5, 37)
    whole = residual.clone()
    add_experts(whole, products, shares)
    assert error(whole, residual + reference.mix_experts(products, shares)) < 1e-6
    for rows in (slice(0, 0), slice(3, 4)):
        add_experts(alone := residual[rows].clone(), products[rows], shares[rows])
        assert same_bits(alone, whole[rows])


def test_experts_are_added_by_rank_then_the_shared_one_then_the_residual():
    products = torch.tensor([[1, 2**24, -(2**24)], [2**24, -(2**24), 1], [1, 2**24, 0], [2**24, 0, 0]]).float()
    shared, out = torch.tensor([[0], [0], [-(2.0**25)], [-(2.0**25)]]), torch.tensor([[0.0], [0], [0], [1]])
    add_experts(out, products[..., None], torch.ones(4, 3), shared, torch.zeros(4, 1))
    assert out[:, 0].tolist() == [0, 1, 0, 1]


def test_the_bits_of_route_and_add_experts_are_pinned():
    """If they change, raise ARITHMETIC_VERSION. Inputs come from a hash: torch's RNG differs by processor."""
    noise = torch.frombuffer(bytearray(hashlib.shake_128(b"experts").digest(2 * 50 * 145)), dtype=torch.int16)
    logits, products, shared, out, gate = (noise / 2**13).view(50, 145).split([39, 75, 15, 15, 1], dim=1)
    shares = [route(logits, 5, normalize=normalize)[1] for normalize in (True, False)]
    add_experts(out, products.unflatten(1, (5, 15)), shares[0], shared, gate)
    assert hashlib.sha256(torch.cat([*shares, out], 1).numpy().tobytes()).hexdigest()[:16] == "bc52f4f33b3926db"


@pytest.mark.parametrize("expert", [-1, 4])
def test_refuses_an_expert_that_does_not_exist(expert):
    with pytest.raises(IndexError, match="group_by_expert"):
        expert_linear(normal(1, 16), ExpertWeights.empty(4, 8, 16), ints([[0, expert]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: route(normal(2, 4), 5), "5 of 4 experts"),
        (lambda: route(normal(2, 4097), 1), "up to 4096"),
        (lambda: route(normal(2, 4), 2, out=(normal(2, 2), normal(2, 2))), "must be torch.int32"),
        (lambda: ExpertWeights.empty(0, 8, 16), "1 to 4096 experts"),
        (lambda: ExpertWeights.empty(4, 8, 16).fill(4, normal(8, 16)), "do not fit expert 4"),
        (lambda: ExpertWeights.empty(4, 8, 16, gated=True).fill(0, normal(8, 16)), "do not fit expert 0"),
        (lambda: expert_linear(normal(1, 3, 16), ExpertWeights.empty(4, 8, 16), ints([[0, 1]])), r"\[1, 2, 16\]"),
        (lambda: add_experts(normal(1, 8), normal(1, 2, 8), normal(1, 3), normal(1, 8), normal(1, 1)), "shares must"),
        (lambda: add_experts(normal(1, 8), normal(1, 2, 8), normal(1, 2), normal(1, 8)), "both `shared` and `gate`"),
        (lambda: add_experts(normal(1, 8), normal(1, 2, 8), normal(1, 2), gate=normal(1, 1)), "both `shared` and"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
