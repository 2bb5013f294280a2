"""The matrix product is the only kernel with code for particular processors. As a script, this prints its digest."""

import hashlib

import numpy as np
import pytest
import torch

from processors import FEATURES, run_on
from quantized import FORMATS, random_matrix
from samebits_row_kernels import Weight, linear

pytestmark = pytest.mark.slow

QUANTIZED = ["Q2_K", "Q4_K", "Q5_1", "Q6_K", "IQ4", "NVFP4", "W8", "FP8"]  # Each takes another path on some processor.


def values(rows, exponents):
    """Each row has its own magnitude, so that products and sums land in, above and below the subnormal range."""
    noise = np.frombuffer(hashlib.shake_128(bytes([rows])).digest(2 * rows * 208), np.int16).reshape(rows, 208)
    return torch.from_numpy(np.ldexp(noise / 2**15, np.resize(exponents, (rows, 1)))).float()


def digest():
    x, matrix = values(25, [0, -50, -55, -63, -70, -127, -140, 40]), values(70, [0, -52, -56, -64, -75, -128, 60])
    weights = [Weight.pack(matrix, dtype) for dtype in (torch.bfloat16, torch.int8)]
    weights += [Weight.pack(random_matrix(FORMATS[name], 70, 208)) for name in QUANTIZED]
    results = [linear(x[:rows], weight) for weight in weights for rows in (*range(1, 13), 25)]
    return hashlib.sha256(torch.cat(results).numpy().tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("processor", FEATURES)
def test_every_instruction_set_gives_the_same_bits_subnormals_included(processor):
    assert run_on(processor, __file__).strip() == digest()


if __name__ == "__main__":
    print(digest())
