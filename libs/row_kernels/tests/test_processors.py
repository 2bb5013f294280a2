"""The matrix product is the only kernel with code for particular processors. As a script, this prints its digest."""

import hashlib
import os
import sys

import numpy as np
import pytest
import torch

from processors import FEATURES, run_on
from quantized import FORMATS, random_matrix
from samebits_row_kernels import Weight, linear

pytestmark = pytest.mark.slow

QUANTIZED = ["Q2_K", "Q4_K", "Q5_1", "Q6_K", "IQ4", "NVFP4", "W8", "FP8"]  # Each takes another path on some processor.
FEWER = {
    "arm": ["Q4_K", "W8"],  # It differs from arm-dot only in how bytes are multiplied, small or of 8 bits.
    "portable": ["Q4_K", "IQ4", "NVFP4", "W8", "FP8"],  # The others differ from these only in code that all share.
}
"""A format takes these two the longest to compile. ALL_FORMATS=1 gives them all of `QUANTIZED`."""


def values(rows, exponents):
    """Each row has its own magnitude, so that products and sums land in, above and below the subnormal range."""
    noise = np.frombuffer(hashlib.shake_128(bytes([rows])).digest(2 * rows * 208), np.int16).reshape(rows, 208)
    return torch.from_numpy(np.ldexp(noise / 2**15, np.resize(exponents, (rows, 1)))).float()


def digest(formats):
    x, matrix = values(25, [0, -50, -55, -63, -70, -127, -140, 40]), values(70, [0, -52, -56, -64, -75, -128, 60])
    weights = [Weight.pack(matrix, dtype) for dtype in (torch.bfloat16, torch.int8)]
    weights += [Weight.pack(random_matrix(FORMATS[name], 70, 208)) for name in formats]
    results = [linear(x[:rows], weight) for weight in weights for rows in (*range(1, 13), 25)]
    return hashlib.sha256(torch.cat(results).numpy().tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("processor", FEATURES)
def test_every_instruction_set_gives_the_same_bits_subnormals_included(processor):
    formats = QUANTIZED if os.environ.get("ALL_FORMATS") == "1" else FEWER.get(processor, QUANTIZED)
    assert run_on(processor, __file__, *formats).strip() == digest(formats)


if __name__ == "__main__":
    print(digest(sys.argv[1:] or QUANTIZED))
