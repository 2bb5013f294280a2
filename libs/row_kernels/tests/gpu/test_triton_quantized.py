"""A quantised weight gives the bits of a bfloat16 weight with its dequantised values, in every batch and tile."""

import importlib

import attrs
import pytest
import torch

from triton_rig import DEVICE, INTERPRETED, ints, nans, normal, on_gpu, rounded, shapes  # isort: skip

from quantized import FORMATS, random_matrix
from samebits_row_kernels import QuantFormat, reference
from samebits_row_kernels._triton import experts, packing
from samebits_row_kernels._triton.gemm import Tile
from samebits_row_kernels.triton import ExpertWeights, Weight, embed, expert_linear, linear, silu_and_mul
from tensors import error, same_bits

dense = importlib.import_module("samebits_row_kernels._triton.linear")

FP32, FP16, BF16, E4M3, E8M0 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
ALL_FORMATS = FORMATS | {
    "inexact product": QuantFormat(bits=6, scales=((FP32, 96),), mins=((FP32, 64),)),
    "inexact offset": QuantFormat(bits=5, scales=((FP32, 384), (BF16, 64)), zero_point=13),
    "zero points and mins": QuantFormat(bits=3, scales=((FP16, 16),), mins=((BF16, 0), (E4M3, 64)), zero_point=None),
    "table and mins": QuantFormat(bits=2, scales=((E8M0, 160),), mins=((FP16, 512),), table=(-128, 3, 0, 127), unit=4),
    "FP8 by rows": QuantFormat(bits=8, scales=((BF16, 0),), fp8=True, reordered=True),
}
every_format = pytest.mark.parametrize("form", ALL_FORMATS.values(), ids=ALL_FORMATS)
Q4_K, GPTQ = FORMATS["Q4_K"], FORMATS["GPTQ"]


def like_bfloat16(x, *matrices, **settings):
    """A reordered weight sums its inputs in the order of its columns."""
    order = slice(None) if matrices[0].order is None else matrices[0].order.to(DEVICE)
    stored = [matrix.dequantize().to(DEVICE)[:, order] for matrix in matrices]
    return linear(x[:, order], pack(*stored), **settings)


def pack(*matrices):
    return (Weight.pack_swiglu if len(matrices) == 2 else Weight.pack)(*matrices, device=DEVICE)


@every_format
@pytest.mark.parametrize("inputs", [592, 16][: 1 + INTERPRETED])
def test_embedding_from_a_weight_that_was_filled_in_pieces(form, inputs, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_CODES", 4 * inputs)
    matrix, weight = random_matrix(form, 13, inputs), Weight.empty(13, inputs, form, device=DEVICE)
    for rows in (slice(7, 13), slice(0, 1), slice(1, 7)):
        weight.fill(rows.start, matrix[rows])
    tokens = ints([*range(12, -1, -1), 7, 13, -1])
    found = embed(tokens, weight)
    assert same_bits(found[:-2], rounded(matrix.dequantize()).to(DEVICE)[tokens[:-2]])
    assert found[-2:].isnan().all()


@every_format
@pytest.mark.parametrize(("outputs", "inputs"), [(43, 720), (5, 336)][: 1 + INTERPRETED])
def test_linear_has_the_bits_of_bfloat16(form, outputs, inputs):
    x, matrix = normal(3, inputs), random_matrix(form, outputs, inputs)
    product = linear(x, pack(matrix))
    assert error(product, reference.linear(rounded(x), rounded(matrix.dequantize()).to(DEVICE))) < 1e-4
    assert same_bits(product, like_bfloat16(x, matrix))


@pytest.mark.parametrize("dtype", [E4M3, E8M0, torch.int8])
def test_every_value_of_a_factor_of_one_byte(dtype):
    """But for NaN and the largest of E8M0. The unit keeps the weights normal, as the interpreter needs."""
    matrix = random_matrix(QuantFormat(bits=4, scales=((dtype, 16),), zero_point=8, unit=4), 4, 1024)
    values = torch.arange(256, dtype=torch.uint8).view(4, 64)
    values[~(values.view(dtype).float() < 2.0**102)] = 0
    matrix = attrs.evolve(matrix, factors=(values.view(dtype),))
    assert same_bits(embed(ints([0, 1, 2, 3]), pack(matrix)).cpu(), rounded(matrix.dequantize()))


@pytest.mark.parametrize(
    ("form", "codes", "factors"),
    [
        (QuantFormat(bits=4, scales=((FP32, 0),), mins=((FP32, 0),)), 3, (1 + 2**-23, 3)),
        (QuantFormat(bits=4, scales=((FP32, 0),), zero_point=7), 7, (1 + 2**-23,)),
        (QuantFormat(bits=4, scales=((FP32, 0),), zero_point=None), 7, (1 + 2**-23, 7)),
    ],
)
def test_nothing_is_fused_that_would_round_otherwise(form, codes, factors):
    stored = tuple(
        torch.tensor([[value]], dtype=dtype) for value, (dtype, _) in zip(factors, form.factors, strict=True)
    )
    matrix = attrs.evolve(random_matrix(form, 1, 16), codes=torch.full((1, 16), codes).byte(), factors=stored)
    assert same_bits(linear(x := normal(1, 16), pack(matrix)), like_bfloat16(x, matrix))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", [Q4_K, GPTQ], ids=["Q4_K", "GPTQ"])
@pytest.mark.parametrize(("outputs", "inputs"), shapes([(270, 240)], [(4100, 4096)]))
def test_every_batch_size_and_the_scratch_give_the_same_bits(form, outputs, inputs, gated, monkeypatch):
    counts = shapes([0, 1, 17, 70], [300, 1024, 2000])
    monkeypatch.setattr(dense, "MOST_PACKED_ROWS", counts[-2])
    monkeypatch.setattr(dense, "SCRATCH_BYTES", outputs * inputs)
    matrices = [random_matrix(form, outputs, inputs, seed) for seed in range(1 + gated)]
    x, weight, before = normal(counts[-1], inputs), pack(*matrices), normal(counts[-1], outputs, seed=1)
    expected = like_bfloat16(x, *matrices, out=before.clone(), add=not gated)
    with dense.TILES.forced(None) as slabs:
        for count in counts:
            assert same_bits(linear(x[:count], weight, out=before[:count].clone(), add=not gated), expected[:count])
    assert len(slabs) > 1


@pytest.mark.parametrize(
    "tile", [Tile(16, 32, 256, 4, 3), Tile(128, 128, 128, 8, 2), Tile(16, 64, 512, 4, 2, swapped=True)], ids=str
)
@pytest.mark.parametrize("name", ["Q5_1", "IQ4", "inexact offset"])
def test_every_kind_of_tile_gives_the_same_bits(name, tile):
    x, matrix = normal(18, 1008), random_matrix(ALL_FORMATS[name], 70, 1008)
    with dense.PACKED_TILES.forced(tile):
        assert same_bits(linear(x, pack(matrix)), like_bfloat16(x, matrix))


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_weights_in_different_formats_write_unaligned_columns_and_nothing_else(dtype):
    x, widths, frame = normal(5, 64), [17, 4, 4, 3], nans(7, 31, dtype=dtype)
    for name, columns in zip(["Q4_K", "Q8_0", "GPTQ", "Q4_K"], frame[1:-1, 1:-2].split(widths, 1), strict=True):
        matrix = random_matrix(FORMATS[name], columns.shape[1], 64)
        assert linear(x, pack(matrix), out=columns).equal(like_bfloat16(x, matrix).to(dtype))
    assert frame.isfinite().sum() == 5 * sum(widths)


def pack_experts(form, count, outputs, inputs, gated):
    matrices = [[random_matrix(form, outputs, inputs, 2 * e + n) for n in range(1 + gated)] for e in range(count)]
    weights = ExpertWeights.empty(count, outputs, inputs, form, gated=gated, device=DEVICE)
    for expert, own in enumerate(matrices):
        weights.fill(expert, *own)
    return weights, matrices


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ["Q6_K", "MXFP4", "GPTQ"])
@pytest.mark.parametrize(("outputs", "inputs"), shapes([(38, 272)], [(512, 2048)]))
def test_an_experts_product_has_the_bits_of_bfloat16_in_every_tile(name, outputs, inputs, gated):
    """As in a model, gated experts share a row's input, and the others each have their own."""
    weights, matrices = pack_experts(FORMATS[name], 3, outputs, inputs, gated)
    x, chosen = normal(70, 1 if gated else 2, inputs), reference.route(normal(70, 3), 2)[0].int()
    by_expert = torch.stack([like_bfloat16(x.flatten(0, 1), *own).view(70, -1, outputs) for own in matrices], 2)
    expected = by_expert.expand(-1, 2, -1, -1).take_along_dim(chosen[..., None, None].long(), 2)[:, :, 0]
    with experts.PACKED_TILES.forced(None) as lookups:
        for rows in (slice(0, 0), slice(4, 5), slice(0, 70)):
            assert same_bits(expert_linear(x[rows].squeeze(1), weights, chosen[rows]), expected[rows])
    assert len({tile for _, tile in lookups}) == 2


def test_a_reordered_expert_that_does_not_exist_writes_nothing():
    weights, _ = pack_experts(GPTQ, 4, 8, 16, gated=False)
    out = expert_linear(normal(1, 16), weights, ints([[-1, 3, 4, 0, 2**30]]), out=nans(1, 5, 8))
    assert out.isfinite().sum(2).tolist() == [[0, 8, 0, 8, 0]]


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_weight_takes_hardly_more_memory_than_its_format(form):
    words = Weight.empty(1024, 2560, form, device=DEVICE)._matrix.words
    assert 8 * words.nbytes <= 1.01 * form.bits_per_weight() * 1024 * 2560


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("width", [37, 1030])
def test_silu_and_mul_agrees_with_float64_and_leaves_other_columns(width, dtype):
    frame, up = (3 * normal(3, width + 5)).to(dtype), normal(3, width + 1, seed=1).to(dtype)[:, 1:]
    expected, alone = frame.to(torch.float64), frame[2:].clone()
    expected[:, 3:-2] = torch.nn.functional.silu(expected[:, 3:-2]) * up
    silu_and_mul(frame[:, 3:-2], up)
    silu_and_mul(alone[:, 3:-2], up[2:])
    assert error(frame, expected) < (1e-6 if dtype == FP32 else 3e-3)
    assert alone.equal(frame[2:])


def fill_twice(weight, first, second):
    weight.fill(0, first)
    weight.fill(len(first), second)


def sample(form, seed=0):
    return random_matrix(form, 2, 32, seed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fill_twice(Weight.empty(4, 32, GPTQ, device=DEVICE), sample(GPTQ), sample(GPTQ, 2)), "same order"),
        (lambda: pack(sample(GPTQ), sample(GPTQ, 2)), "same order"),
        (lambda: pack_experts(GPTQ, 1, 2, 32, True)[0].fill(0, sample(GPTQ), sample(GPTQ, 2)), "same order"),
        (lambda: pack(sample(Q4_K), sample(GPTQ)), "cannot take rows in QuantFormat"),
        (lambda: pack(sample(Q4_K), normal(2, 32)), "cannot take rows in torch.bfloat16"),
        (lambda: pack(normal(2, 32), sample(Q4_K)), "in torch.bfloat16 cannot take rows in QuantFormat"),
        (lambda: pack(sample(Q4_K), sample(Q4_K)[:1]), r"up must have the shape \[2, 32\]"),
        (lambda: pack(attrs.evolve(sample(FORMATS["FP8"]), codes=torch.full((2, 32), 127).byte())), "holds NaN"),
        (lambda: pack(attrs.evolve(sample(FORMATS["FP8"]), factors=(torch.full((2, 1), -(2.0**104)),))), "below 2"),
        (lambda: Weight.empty(1 << 20, 1 << 14, Q4_K, device=DEVICE), "smaller than 8 GiB"),
        (lambda: Weight.empty(4, 32, torch.int8, device=DEVICE), "bfloat16 or a QuantFormat, not in torch.int8"),
        (lambda: silu_and_mul(normal(2, 8), normal(2, 9)), r"up must have the shape \[2, 8\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@on_gpu
@pytest.mark.parametrize("rows", [8, 2048])
def test_a_graph_can_hold_the_reordering_and_the_scratch(rows):
    x, weight = normal(rows, 256), pack(random_matrix(GPTQ, 64, 256))
    linear(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear(x, weight)
    x.copy_(normal(rows, 256, seed=1))
    graph.replay()
    assert same_bits(out, linear(x, weight))
