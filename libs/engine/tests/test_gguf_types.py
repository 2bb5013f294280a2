"""Every tensor type against `gguf.quants.dequantize`, on random bytes, so that every bit of a block counts."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from samebits_engine._checkpoint.gguf.block_types import TYPES

# Those that `gguf` 0.19 can dequantise, with the bits that a weight takes in memory.
BITS = (
    {"Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6, "Q8_0": 8.5, "TQ1_0": 2.0625, "TQ2_0": 2.0625}
    | {"Q2_K": 3.125, "Q3_K": 3.5625, "Q4_K": 4.625, "Q5_K": 5.625, "Q6_K": 6.5625, "MXFP4": 4.25, "NVFP4": 4.5}
    | {"IQ1_S": 2.3125, "IQ1_M": 3.5625, "IQ2_XXS": 3.3125, "IQ2_XS": 3.5625, "IQ2_S": 3.5625}
    | {"IQ3_XXS": 4.3125, "IQ3_S": 4.3125, "IQ4_NL": 4.5, "IQ4_XS": 4.3125}
)


def random_rows(name, rows, blocks):
    size = gguf.GGML_QUANT_SIZES[Type[name]][1]
    data = np.random.default_rng(rows).integers(0, 256, (rows, blocks, size), dtype=np.uint8)
    if name in ("MXFP4", "NVFP4"):  # No quantiser writes a scale of 255.
        scales = data[..., : 1 if name == "MXFP4" else 4]
        scales[scales == 255] = 127
    return data.reshape(rows, -1)


@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (3, 1), (200, 3)])
@pytest.mark.parametrize("name", [*BITS, "F32", "F16", "BF16"])
def test_a_type_gives_exactly_the_oracles_numbers(name, rows, blocks):
    data = random_rows(name, rows, blocks)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(data.copy(), Type[name])
    actual = TYPES[Type[name]].floats(data).float().numpy()
    finite = np.isfinite(expected)
    assert finite.mean() > 0.6
    assert np.array_equal(np.isfinite(actual), finite)
    assert np.array_equal(actual[finite], expected[finite])


@pytest.mark.parametrize("name", BITS)
def test_codes_fill_their_bits(name):
    matrix = TYPES[Type[name]].quantized(random_rows(name, 50, 2))
    assert int(matrix.codes.max()).bit_length() == matrix.format.bits
    assert matrix.format.bits_per_weight() == BITS[name]


@pytest.mark.parametrize(
    ("number", "values"), [(41, [-1, -1, 1, -1, -1, 1, 1, 1] + [-1] * 120), (42, [-1, 0, 1, 2] + [-1] * 60)]
)
def test_q1_0_and_q2_0_which_gguf_cannot_dequantise(number, values):
    block = np.frombuffer(bytearray(np.float16(0.25).tobytes() + bytes([0b11100100]) + bytes(15)), np.uint8)
    assert TYPES[number].floats(block[None]).tolist() == [[value / 4 for value in values]]
