import pytest
import torch

from samebits_row_kernels import reference, replace_rows, rms_norm, rotary_angles, rotary_frequencies, rotate
from tensors import error, ints, normal, same_bits


@pytest.mark.parametrize(("gated", "activation"), [(False, "silu"), (True, "silu"), (True, "sigmoid")])
@pytest.mark.parametrize(("width", "run"), [(1024, 1024), (96, 32), (21, 7), (100, 100)])
def test_norm_agrees_with_float64_and_is_batch_invariant(width, run, gated, activation):
    x, scale, gate = 30 * normal(19, width), normal(run), 5 * normal(19, width, seed=1) if gated else None
    got = rms_norm(x, scale, 1e-6, gate=gate, activation=activation)
    assert error(got, reference.rms_norm(x, scale, 1e-6, gate, activation)) < 3e-7
    alone = x[11:12].clone()
    rms_norm(alone, scale, 1e-6, gate=gate[11:12] if gated else None, activation=activation, out=alone)
    assert same_bits(alone, got[11:12])


def test_the_silu_gate_is_accurate_over_its_whole_range():
    gate = torch.cat([torch.linspace(-80, 80, 4094), torch.tensor([-1e30, 1e30])])[None]
    got = rms_norm(torch.ones_like(gate), torch.ones(1), 0, gate=gate)[0]
    exact = torch.nn.functional.silu(gate[0].double())
    assert ((got - exact) / exact)[:-2].abs().max() < 4e-7
    assert got[-2:].tolist() == [0, pytest.approx(1e30)]


def test_the_sigmoid_gate_is_accurate_over_its_whole_range():
    gate = torch.cat([torch.linspace(-80, 80, 4094), torch.tensor([-1e30, 1e30])])[None]
    got = rms_norm(torch.ones_like(gate), torch.ones(1), 0, gate=gate, activation="sigmoid")[0]
    assert (got / gate[0].double().sigmoid() - 1)[:-2].abs().max() < 4e-7
    assert got[-2:].tolist() == [pytest.approx(0, abs=1e-38), 1]


def test_refuses_an_unknown_activation():
    with pytest.raises(ValueError, match="must be 'silu' or 'sigmoid', not 'gelu'"):
        rms_norm(normal(1, 4), normal(4), 1e-6, gate=normal(1, 4), activation="gelu")


def test_refuses_a_scale_that_does_not_divide_the_row():
    with pytest.raises(ValueError, match="10 columns"):
        rms_norm(normal(1, 10), normal(4), 1e-6)


def test_frequencies_are_correctly_rounded():
    assert rotary_frequencies(8, 10_000).tolist() == torch.tensor([1, 0.1, 0.01, 0.001]).tolist()


@pytest.mark.parametrize(("size", "rotated"), [(256, 64), (64, 64), (32, 8), (48, 42)])
def test_rotation_agrees_with_float64_at_far_positions(size, rotated):
    x, positions = normal(12, 3, size), ints([0, 1, 2, 3, 15, 16, 999, 4096, 65_535, 262_143, 1_000_000, 7])
    frequencies = rotary_frequencies(rotated, 1e7)
    got = x.clone()
    rotate(got, rotary_angles(positions, frequencies))
    assert (got - reference.rotate(x, positions, frequencies)).abs().max() < 1e-6
    assert same_bits(got[..., rotated:], x[..., rotated:])


def test_a_rotary_scale_multiplies_the_rotated_columns_only_and_is_batch_invariant():
    x, positions, frequencies = normal(19, 3, 48), ints(range(0, 190_000, 10_000)), rotary_frequencies(42, 1e6)
    angles, got = rotary_angles(positions, frequencies, scale=1.1386), x.clone()
    rotate(got, angles)
    assert (got - reference.rotate(x, positions, frequencies, 1.1386)).abs().max() < 1e-6
    assert same_bits(angles, rotary_angles(positions, frequencies) * 1.1386)
    assert same_bits(rotary_angles(positions[17:18], frequencies, scale=1.1386), angles[17:18])


@pytest.mark.parametrize("scale", [0, -1, torch.inf, torch.nan])
def test_refuses_a_rotary_scale_out_of_range(scale):
    with pytest.raises(ValueError, match=f"positive and finite, not {scale}"):
        rotary_angles(ints([1]), rotary_frequencies(8, 1e4), scale=scale)


def test_each_pair_of_mrope_has_the_angle_of_its_own_axis():
    positions = ints([[5, 6, 7, 900], [11, 0, 3, 900], [2, 40, 8, 900]])[:, :3]
    frequencies = rotary_frequencies(24, 1e4)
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
