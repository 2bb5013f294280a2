"""FP8 matrices as floats. A value times its scale is rounded to FP32, then to bfloat16, as in the CPU's kernel.

`--quantize int8` converts from these, so their bits are released.
"""

import numpy as np
import torch

from samebits_row_kernels import QuantizedMatrix

from ..arrays import bits_of, floats_of, from_bits

_VALUES_AT_ONCE = 1 << 16  # They stay in the cache.


def dequantize(matrix: QuantizedMatrix) -> torch.Tensor:
    """For a format with one factor."""
    ((_, group),), codes, inputs = matrix.format.scales, matrix.codes.numpy(), matrix.shape[1]
    table = floats_of(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn))
    scales, result = floats_of(matrix.factors[0]), np.empty(codes.shape, np.uint16)
    count = max(1, _VALUES_AT_ONCE // inputs)
    for first in range(0, len(codes), count):
        some = slice(first, first + count)
        values = table.take(codes[some], mode="wrap")  # All are in range; the default mode would check.
        with np.errstate(all="ignore"):
            values *= scales[some].repeat(group, 1)[:, :inputs] if group else scales[some]
        bits = values.view(np.uint32)
        bits += (bits >> 16 & 1) + 0x7FFF  # Ties go to even.
        result[some] = bits >> 16
    return from_bits(result if matrix.order is None else result[:, bits_of(matrix.order).argsort()], torch.bfloat16)
