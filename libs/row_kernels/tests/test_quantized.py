"""Products on quantised codes: against float64, against the order of sums that is promised, and in any batch."""

import mmap
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch

from quantized import FORMATS, random_matrix
from samebits_row_kernels import (
    ExpertWeights,
    Graph,
    QuantFormat,
    QuantizedMatrix,
    Team,
    Weight,
    embed,
    expert_linear,
    linear,
    silu_and_mul,
)

OUTPUTS, INPUTS = 70, 592  # Neither fills its last panel, block, group or chunk.
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
some_formats = pytest.mark.parametrize("name", ["Q4_K", "GPTQ", "FP8"])


def inputs(*rows, width=INPUTS):
    return torch.randn(*rows, width, generator=torch.Generator().manual_seed(1))


def rounded_to_int8(x, order):
    """What the kernels multiply by."""
    x = x if order is None else x[:, order]
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    scales = blocks.abs().amax(2, keepdim=True) / 127
    rounded = ((blocks.double() * (1 / scales)).round() * scales).flatten(1)[:, : x.shape[1]]
    return rounded if order is None else rounded[:, order.argsort()]


@every_format
def test_the_product_is_that_of_the_files_own_numbers(form):
    matrix, x = random_matrix(form, OUTPUTS, INPUTS), inputs(9)
    got = linear(x, Weight.pack(matrix))
    if form.fp8:
        assert got.equal(linear(x, Weight.pack(matrix.dequantize())))
    else:
        expected = rounded_to_int8(x, matrix.order) @ matrix.dequantize().double().T
        assert (got - expected).abs().max() < 1e-5 * expected.std()


@every_format
def test_the_largest_codes_and_activations_overflow_nothing(form):
    matrix = random_matrix(form, 1 << form.bits, 64)
    codes = torch.arange(1 << form.bits, dtype=torch.uint8)[:, None].repeat(1, 64)
    matrix = attrs.evolve(matrix, codes=codes.masked_fill(codes & 0x7F == 0x7F, 0) if form.fp8 else codes)
    x, weights = torch.tensor([[127.0], [-127.0]]).repeat(4, 64), matrix.dequantize()
    weights = (weights.bfloat16() if form.fp8 else weights).double()
    for rows in (2, 8):
        error = linear(x[:rows], Weight.pack(matrix)) - x[:rows].double() @ weights.T
        assert error.abs().max() < 1e-6 * 127 * 64 * weights.abs().max()


@every_format
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(form):
    weight, x = Weight.pack(random_matrix(form, OUTPUTS, INPUTS)), inputs(1100)
    with Team(3) as team:
        graph = Graph(team)
        whole = linear(x, weight, on=graph)
        graph.replay()
    for rows in (*range(1, 26), 529):
        assert linear(x[rows : 2 * rows], weight).equal(whole[rows : 2 * rows])


@every_format
def test_an_embedding_is_the_dequantised_row(form):
    matrix, tokens = random_matrix(form, OUTPUTS, INPUTS), torch.arange(OUTPUTS).int().flip(0)
    expected = matrix.dequantize()[tokens]
    assert embed(tokens, Weight.pack(matrix)).equal(expected.bfloat16().float() if form.fp8 else expected)
    with pytest.raises(IndexError):
        embed(tokens + 1, Weight.pack(matrix))


@some_formats
def test_pieces_residuals_and_swiglu(name):
    (gate, up), x = (random_matrix(FORMATS[name], OUTPUTS, INPUTS, seed) for seed in (0, 1)), inputs(7)
    weight = Weight.empty(OUTPUTS, INPUTS, FORMATS[name])
    for piece in (slice(37, 70), slice(0, 5), slice(5, 5), slice(5, 37)):
        weight.fill(piece.start, gate[piece])
    product = linear(x, Weight.pack(gate))
    assert linear(x, weight, out=torch.ones(7, OUTPUTS), add=True).equal(product + 1)
    silu_and_mul(product, linear(x, Weight.pack(up)))
    assert linear(x, Weight.pack_swiglu(gate, up)).equal(product)


@some_formats
@pytest.mark.parametrize("rows", [1, 40, 600])
def test_an_expert_has_the_bits_of_a_linear_layer(name, rows):
    pairs = [[random_matrix(FORMATS[name], 40, 96, 2 * expert + i) for i in (0, 1)] for expert in range(5)]
    weights, x = ExpertWeights.empty(5, 40, 96, FORMATS[name], gated=True), inputs(rows, 2, width=96)
    for expert, pair in enumerate(pairs):
        weights.fill(expert, *pair)
    chosen = torch.stack([torch.full((rows,), 3), torch.arange(rows) ** 2 % 5], 1).int()
    got = expert_linear(x, weights, chosen)
    for expert, pair in enumerate(pairs):
        assert got[chosen == expert].equal(linear(x[chosen == expert], Weight.pack_swiglu(*pair)))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(bad):
    weight, x = Weight.pack(random_matrix(FORMATS["Q4_K"], OUTPUTS, INPUTS)), inputs(5)
    x[1] = 0
    clean = linear(x, weight)
    x[2, 590] = bad
    got = linear(x, weight)
    assert got[2].isnan().all()
    assert got[[0, 1, 3, 4]].equal(clean[[0, 1, 3, 4]])
    assert not got[1].any()


def test_fp8_rounds_ties_flushes_and_spreads_nan_as_bfloat16_does():
    """With the code of 1, a weight is its scale. These scales are at and beside every tie between two bfloat16."""
    bits = 0x3F800000 + (np.arange(128)[:, None] << 16) + np.array([0x7FFF, 0x8000, 0x8001])
    scales = torch.cat(
        [torch.from_numpy(bits.astype(np.int32)).view(torch.float32).flatten(), 2.0 ** -torch.arange(45, 70)]
    )
    codes = random_matrix(FORMATS["FP8"], len(scales), 128).codes
    codes[:, 0], codes[7, 9] = 0x38, 0xFF
    matrix = QuantizedMatrix(FORMATS["FP8"], codes, (scales[:, None],))
    got, expected = (linear(torch.eye(128), Weight.pack(each)) for each in (matrix, matrix.dequantize()))
    assert got.nan_to_num(7).equal(expected.nan_to_num(7))
    assert got[:, 7].isnan().all()


def test_a_weight_takes_about_the_memory_of_its_file():
    for name, file_bits in {"Q4_K": 4.5, "Q6_K": 6.5625, "Q8_0": 8.5, "MXFP4": 4.25, "NVFP4": 4.5, "FP8": 8}.items():
        storage = Weight.empty(256, 2048, FORMATS[name])._quantized
        assert file_bits <= 8 * storage.memory.nbytes / 256 / 2048 < 1.04 * file_bits


def test_rows_that_do_not_fit_are_refused():
    matrix = random_matrix(FORMATS["GPTQ"], 16, 64)
    weight = Weight.pack(matrix)
    for rows, message in [
        (matrix.dequantize(), "do not fit a weight of"),
        (random_matrix(FORMATS["Q4_K"], 16, 64), "do not fit a weight of"),
        (random_matrix(FORMATS["GPTQ"], 16, 96), "must have 64 inputs"),
        (random_matrix(FORMATS["GPTQ"], 16, 64, seed=2), "same order"),
    ]:
        with pytest.raises(ValueError, match=message):
            weight.fill(0, rows)
    with pytest.raises(ValueError, match="do not fit a weight of"):
        Weight.empty(16, 64).fill(0, matrix)
    with pytest.raises(ValueError, match="each of the 64 inputs once"):
        attrs.evolve(matrix, order=matrix.order + 1)
    with pytest.raises(ValueError, match="the factors must be"):
        attrs.evolve(matrix, factors=matrix.factors[:1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 7}, "not 7"),
        ({"scales": ()}, "one or two factors"),
        ({"scales": ((torch.float16, 48),)}, "not 48"),
        ({"scales": ((torch.float64, 32),)}, "not as torch.float64"),
        ({"zero_point": 16}, "no zero point"),
        ({"table": (1, 2)}, "for each code"),
        ({"fp8": True}, "have 8 bits"),
        ({"unit": 0.3}, "power of two"),
    ],
)
def test_a_format_that_no_kernel_can_compute_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        QuantFormat(**{"bits": 4, "scales": ((torch.float16, 32),)} | change)


def test_a_weight_that_is_dropped_gives_its_memory_back_and_spares_its_neighbours():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    matrix, x = random_matrix(FORMATS["Q8_0"], OUTPUTS, INPUTS), inputs(2)
    before, large, after = Weight.pack(matrix), Weight.empty(1 << 16, 1024, matrix.format), Weight.pack(matrix)
    large._quantized.memory.fill_(1)
    expected, held = linear(x, before), resident()
    del large
    assert held - resident() > 60 << 20
    assert linear(x, before).equal(expected)
    assert linear(x, after).equal(expected)
