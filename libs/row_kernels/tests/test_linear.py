import pytest
import torch

from samebits_row_kernels import Team, Weight, add_bias, embed, linear, reference
from tensors import error, ints, normal, same_bits

DTYPES = [torch.bfloat16, torch.int8]
TOLERANCE = {torch.bfloat16: 1e-6, torch.int8: 0.015}


def rounded(*shape, seed=0):
    return normal(*shape, seed=seed).bfloat16().float()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 16), (13, 300, 176), (530, 65, 64), (7, 128, 1040)])
def test_agrees_with_float64(rows, outputs, inputs, dtype):
    x, matrix = rounded(rows, inputs, seed=1), rounded(outputs, inputs)
    exact, scale = reference.linear(x, matrix), x.norm() * matrix.norm() / inputs**0.5
    assert (linear(x, Weight.pack(matrix, dtype)) - exact).norm() < TOLERANCE[dtype] * scale


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("outputs", [16, 50, 176])
def test_swiglu_agrees_with_float64(outputs, dtype):
    x, gate, up = rounded(9, 96), rounded(outputs, 96, seed=1) / 8, rounded(outputs, 96, seed=2)
    got = linear(x, Weight.pack_swiglu(gate, up, dtype))
    assert error(got, reference.swiglu(x, gate, up)) < 2 * TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_at_any_batch_size_and_thread_count(dtype):
    x, weight = normal(600, 208), Weight.pack(normal(333, 208), dtype)
    whole = linear(x, weight)
    for threads in (1, 3):
        with Team(threads) as team:
            for count in [*range(1, 15), 25, 590]:
                assert same_bits(linear(x[5 : 5 + count], weight, on=team), whole[5 : 5 + count])


def test_adds_into_a_strided_output_and_leaves_other_columns():
    x, weight, frame = normal(5, 32), Weight.pack(normal(37, 32)), normal(5, 50)
    expected = frame.clone()
    expected[:, 3:40] += linear(x, weight)
    linear(x, weight, out=frame[:, 3:40], add=True)
    assert same_bits(frame, expected)


@pytest.mark.parametrize("width", [1, 16, 37])
def test_a_bias_is_correctly_rounded_in_any_batch_and_leaves_other_columns(width):
    before, bias = normal(35, 50), normal(width)
    expected, columns = before.clone(), slice(3, 3 + width)
    expected[:, columns] = reference.add_bias(before[:, columns], bias)
    for rows in (slice(0, 0), slice(33, 34), slice(0, 35)):
        frame = before[rows].clone()
        add_bias(frame[:, columns], bias)
        assert same_bits(frame, expected[rows])


def test_each_row_may_have_a_bias_of_its_own():
    x, terms = normal(35, 37), normal(35, 50, seed=1)[:, 3:40]
    expected = x + terms
    add_bias(x, terms)
    assert same_bits(x, expected)


def test_inputs_round_to_nearest_even_and_tiny_ones_to_zero():
    x = torch.zeros(5, 16)
    x[:, 0] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 2.0**-56, 2.0**-57, 1e-40])
    assert linear(x, Weight.pack(torch.ones(1, 16)))[:, 0].tolist() == [1, 1 + 2**-6, 2.0**-56, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_affects_its_own_row_only(dtype, poison):
    x, weight = normal(3, 256), Weight.pack(normal(20, 256), dtype)
    clean = linear(x, weight)
    x[1, 200] = poison
    got = linear(x, weight)
    assert not got[1].isfinite().any()
    assert same_bits(got[::2], clean[::2])


def test_int8_copes_with_an_outlier_and_with_zeros():
    x, matrix = rounded(4, 256), rounded(64, 256)
    x[0, 7], x[1], matrix[:, 7] = 300, 0, 0.01 * matrix[:, 7]
    got = linear(x, Weight.pack(matrix, torch.int8))
    # Without the Hadamard transform, the rest of the outlier's group would round to zero.
    assert error(got[0], reference.linear(x, matrix)[0]) < 0.2
    assert got[1].tolist() == [0] * 64


@pytest.mark.parametrize("dtype", DTYPES)
def test_filling_in_pieces_equals_packing(dtype):
    matrix, x, weight = normal(100, 48), normal(3, 48), Weight.empty(100, 48, dtype)
    for first, end in ((70, 100), (0, 9), (9, 70)):
        weight.fill(first, matrix[first:end])
    assert same_bits(linear(x, weight), linear(x, Weight.pack(matrix, dtype)))


def test_embeds_from_the_packed_weight():
    matrix, tokens = rounded(300, 80), [0, 299, 17, 17]
    assert same_bits(embed(ints(tokens), Weight.pack(matrix)), matrix[tokens])
    assert error(embed(ints(tokens), Weight.pack(matrix, torch.int8)), matrix[tokens]) < 0.01


@pytest.mark.parametrize("token", [-1, 300])
def test_refuses_a_token_outside_the_embedding(token):
    with pytest.raises(IndexError, match="embed"):
        embed(ints([1, token]), Weight.empty(300, 16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Weight.empty(4, 20), "multiple of 16"),
        (lambda: Weight.empty(4, 16, torch.float16), "not torch.float16"),
        (lambda: Weight.empty(4, 16).fill(2, normal(3, 16)), "3 rows from 2 on"),
        (lambda: linear(normal(2, 32), Weight.empty(4, 16)), r"x must have the shape \[any, 16\], not \[2, 32\]"),
        (lambda: linear(normal(2, 16).double(), Weight.empty(4, 16)), "not torch.float64"),
        (lambda: linear(normal(16, 2).T, Weight.empty(4, 16)), "contiguous rows"),
        (lambda: linear(normal(2, 16), Weight.empty(4, 16), out=normal(2, 3)), "out must have the shape"),
        (lambda: linear(normal(2, 16), Weight.empty(4, 16), add=True), "needs an `out`"),
        (lambda: add_bias(normal(2, 16), normal(15)), r"bias must have the shape \[16\], not \[15\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_empty_batch_gives_an_empty_result():
    assert linear(normal(0, 16), Weight.empty(4, 16)).shape == (0, 4)
