"""Linear layers, norms and RoPE: close to float64, and the same bits in any batch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from triton_rig import DEVICE, ints, nans, normal, rounded, shapes  # isort: skip

import quantized
from samebits_row_kernels import reference
from samebits_row_kernels._triton.gemm import Tile
from samebits_row_kernels._triton.hardware import current_architecture, has_warpgroups
from samebits_row_kernels._triton.linear import TILES
from samebits_row_kernels.triton import (
    Weight,
    add_bias,
    embed,
    linear,
    replace_rows,
    rms_norm,
    rotary_angles,
    rotary_frequencies,
    rotate,
)
from tensors import error, same_bits

LINEAR = shapes([(75, 80), (32, 192)], [(12288, 4096), (4096, 12288), (248320, 1024)])


@pytest.mark.parametrize(("outputs", "inputs"), LINEAR)
def test_linear_adds_to_its_output_and_writes_nothing_outside_it(outputs, inputs):
    x, matrix, before = normal(70, inputs), rounded(normal(outputs, inputs)), normal(70, outputs, seed=1)
    whole = nans(72, outputs + 3)
    out = whole[1:71, 1:-2].copy_(before)
    linear(x, Weight.pack(matrix, device=DEVICE), out=out, add=True)
    assert error(out, reference.linear(rounded(x), matrix) + before) < 1e-4
    assert whole.isfinite().sum() == out.numel()


@pytest.mark.parametrize("inputs", [32, 128, 256])
@pytest.mark.parametrize("name", ["bfloat16", "Q4_K"])
def test_the_output_is_added_after_the_products_however_few_they_are(name, inputs):
    form = quantized.FORMATS.get(name)
    weight = Weight.pack(quantized.random_matrix(form, 16, inputs) if form else normal(16, inputs), device=DEVICE)
    x, before = normal(3, inputs), normal(3, 16, seed=1)
    assert same_bits(linear(x, weight, out=before.clone(), add=True), linear(x, weight) + before)


ONE_STEP = """
import torch
from samebits_row_kernels.triton import Weight, linear
from triton_build import compiling

with compiling(89):
    x = torch.empty(3, 32, dtype=torch.bfloat16, device="meta")
    linear(x, Weight.empty(32, 32, device="meta"), out=torch.empty_like(x), add=True)
"""


def test_the_compiler_starts_a_product_of_one_step_at_zero(tmp_path):
    """The interpreter does not rewrite sums, so there the test above cannot fail."""
    path = [str(Path(quantized.__file__).parent), *sys.path]
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(path)}
    subprocess.run([sys.executable, "-c", ONE_STEP], env=os.environ | settings, check=True)
    (code,) = (file.read_text() for file in tmp_path.glob("*/_linear.ttir"))
    (accumulator,) = re.findall(r"tt\.dot %\w+, %\w+, (%\w+)", code)
    assert f"{accumulator} = arith.constant dense<0.000000e+00>" in code


@pytest.mark.parametrize(("outputs", "inputs"), LINEAR[:3])
def test_swiglu_and_its_rounding_to_bfloat16(outputs, inputs):
    x, gate, up = (rounded(normal(count, inputs, seed=n)) for n, count in enumerate([5, outputs, outputs]))
    weight = Weight.pack_swiglu(gate, up, device=DEVICE)
    full = linear(x, weight)
    assert error(full, reference.swiglu(x, gate, up)) < 1e-4
    assert linear(x.bfloat16(), weight, out=nans(5, outputs, dtype=torch.bfloat16)).equal(full.bfloat16())


@pytest.mark.parametrize(("outputs", "inputs"), shapes([(75, 80)], [(12288, 4096), (4096, 12288), (2048, 4096)]))
def test_a_row_has_the_same_bits_in_the_tile_of_every_batch_size(outputs, inputs):
    counts = shapes([1, 17, 70, 600], [33, 129, 300, 2000, 4000, 8192])
    x, weight = normal(max(counts), inputs), Weight.pack(normal(outputs, inputs), device=DEVICE)
    whole = linear(x, weight)
    for count in counts[:-1]:
        assert same_bits(linear(x[-count:], weight), whole[-count:])


TILE_KINDS = {
    "deep": Tile(64, 16, 256, 4, 2),
    "shallow": Tile(64, 64, 32, 4, 4),
    "low": Tile(16, 64, 128, 4, 3),
    "swapped": Tile(16, 64, 128, 4, 3, swapped=True),
    "stored in parts": Tile(128, 128, 64, 8, 2),
    "tma": Tile(64, 32, 64, 4, 3, tma=True),
    "tma, stored in parts": Tile(128, 256, 64, 8, 3, tma=True),
}


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", TILE_KINDS)
@pytest.mark.parametrize(("outputs", "inputs"), shapes([(150, 144)], [(4100, 4112)]))
def test_every_kind_of_tile_gives_the_same_bits(outputs, inputs, kind, gated):
    if TILE_KINDS[kind].tma and not has_warpgroups(current_architecture()):
        pytest.skip("needs TMA")
    rows, matrices = shapes([70], [1100])[-1], [normal(outputs, inputs, seed=n) / 8 for n in range(1 + gated)]
    x, weight = normal(rows, inputs), (Weight.pack_swiglu if gated else Weight.pack)(*matrices, device=DEVICE)
    expected, frame = (normal(rows + 2, outputs + 3) for _ in range(2))
    linear(x, weight, out=expected[1:-1, 1:-2], add=not gated)
    with TILES.forced(TILE_KINDS[kind]):
        linear(x, weight, out=frame[1:-1, 1:-2], add=not gated)
    assert same_bits(frame, expected)


def test_a_tma_tile_takes_rows_that_no_descriptor_can_describe():
    x, weight = normal(1, 20).bfloat16()[:, :16], Weight.pack(normal(5, 16), device=DEVICE)
    expected = linear(x, weight)
    with TILES.forced(TILE_KINDS["tma"]):
        assert linear(x[:0], weight).shape == (0, 5)
        assert same_bits(linear(x, weight), expected)
        assert same_bits(linear(x.expand(3, 16), weight), expected.repeat(3, 1))


@pytest.mark.parametrize("width", [37, 1030])
def test_a_bias_is_correctly_rounded_in_any_batch_and_leaves_other_columns(width):
    whole, bias = normal(3, width + 5), normal(width)
    expected, alone = whole.clone(), whole[2:].clone()
    expected[:, 3:-2] = reference.add_bias(whole[:, 3:-2], bias)
    for frame in (whole, alone, whole[:0]):
        add_bias(frame[:, 3:-2], bias)
    assert same_bits(whole, expected)
    assert same_bits(alone, expected[2:])


def test_each_row_may_have_a_bias_of_its_own():
    x, terms = normal(3, 37), normal(3, 50, seed=1)[:, 3:40]
    expected = x + terms
    add_bias(x, terms)
    assert same_bits(x, expected)


def test_embedding_from_a_weight_that_was_filled_in_pieces():
    matrix, weight = normal(20, 272), Weight.empty(20, 272, device=DEVICE)
    weight.fill(7, matrix[7:].cpu())
    weight.fill(0, matrix[:7])
    tokens = ints([19, 0, 7, 7, 6, 1, 2, 3, 4, 20, -1])
    rows = embed(tokens, weight)
    assert rows[:9].equal(rounded(matrix)[tokens[:9]])
    assert rows[9:].isnan().all()


@pytest.mark.parametrize(("gated", "activation"), [(False, "silu"), (True, "silu"), (True, "sigmoid")])
@pytest.mark.parametrize(("run", "runs"), [(96, 1), (32, 5), (128, 32), (5120, 1)])
def test_norm_agrees_with_float64_and_is_batch_invariant(run, runs, gated, activation):
    x, scale, gate = normal(7, run * runs) * 30, normal(run), normal(7, run * runs, seed=1) if gated else None
    whole = rms_norm(x, scale, 1e-6, gate=gate, activation=activation)
    assert error(whole, reference.rms_norm(x, scale, 1e-6, gate, activation)) < 1e-6
    alone = x[5:6].clone()
    rms_norm(alone, scale, 1e-6, gate=gate[5:6] if gated else None, activation=activation, out=alone)
    assert same_bits(alone, whole[5:6])


@pytest.mark.parametrize("scale", [1, 1.1386])
@pytest.mark.parametrize(("size", "dimensions"), [(256, 64), (48, 48), (32, 6)])
def test_rotation_far_into_a_sequence(size, dimensions, scale):
    positions, frequencies = ints([0, 1, 4097, 262143] * 5), rotary_frequencies(dimensions, 1e7).to(DEVICE)
    x = normal(20, 3, size)
    turned, alone = x.clone(), x[3:4].clone()
    rotate(turned, rotary_angles(positions, frequencies, scale=scale))
    rotate(alone, rotary_angles(positions[3:4], frequencies, scale=scale))
    assert error(turned, reference.rotate(x, positions, frequencies, scale)) < 1e-6
    assert same_bits(alone, turned[3:4])


def test_each_pair_of_mrope_has_the_angle_of_its_own_axis():
    positions = ints([[5, 6, 7, 900], [11, 0, 3, 900], [2, 40, 8, 900]])[:, :3]
    frequencies = rotary_frequencies(24, 1e4).to(DEVICE)
    got = rotary_angles(positions, frequencies, scale=1.25, mrope_section=(7, 3, 2))
    by_axis = [rotary_angles(each, frequencies, scale=1.25) for each in positions]
    for pair, axis in enumerate([0, 1, 2, 0, 1, 2, 0, 1, 0, 0, 0, 0]):
        assert same_bits(got[:, :, pair], by_axis[axis][:, :, pair])


def test_only_flagged_rows_are_replaced():
    wide, source, flags = normal(35, 64), normal(35, 48, seed=1).bfloat16(), ints([0, 1, 1, 0, 0] * 7)
    expected = wide.clone()
    expected[flags > 0, :48] = source[flags > 0].float()
    replace_rows(wide[:, :48], source, flags)
    assert same_bits(wide, expected)


def test_an_empty_batch_gives_an_empty_result():
    assert linear(normal(0, 16), Weight.pack(normal(5, 16), device=DEVICE)).shape == (0, 5)
    assert rms_norm(normal(0, 16), normal(16), 1e-6).shape == (0, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rms_norm(normal(2, 20)[:, 1:17], normal(16), 1e-6), "each row of x must start at a multiple of 16"),
        (lambda: rms_norm(normal(2, 18)[:, :16], normal(16), 1e-6), "each row of x must start at a multiple of 16"),
        (lambda: rms_norm(normal(16, 16).T, normal(16), 1e-6), "x must have contiguous rows"),
        (lambda: rms_norm(normal(2, 16).double(), normal(16), 1e-6), "not torch.float64"),
        (lambda: rms_norm(normal(2, 16), normal(12), 1e-6), "no multiple of the 12 of scale"),
        (lambda: linear(normal(2, 32), Weight.empty(4, 16, device=DEVICE)), r"\[any, 16\], not \[2, 32\]"),
        (lambda: linear(normal(2, 16), Weight.empty(4, 16, device=DEVICE), add=True), "add needs an `out`"),
        (lambda: linear(normal(2, 16).double(), Weight.empty(4, 16, device=DEVICE)), "not torch.float64"),
        (lambda: rms_norm(normal(2, 16), normal(32)[::2], 1e-6), "scale must have contiguous rows"),
        (lambda: Tile(64, 48, 64, 4, 3), "columns must be a power of two from 16 up, not 48"),
        (lambda: Weight.empty(4, 20, device=DEVICE), "a multiple of 16"),
        (lambda: Weight.empty(4, 16, device=DEVICE).fill(3, normal(2, 16)), "do not fit"),
        (lambda: add_bias(normal(2, 16), normal(15)), r"bias must have the shape \[16\], not \[15\]"),
        (lambda: rms_norm(normal(2, 16), normal(16), 1e-6, activation="gelu"), "not 'gelu'"),
        (lambda: rotary_angles(ints([1]), normal(4), scale=0), "positive and finite, not 0"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
