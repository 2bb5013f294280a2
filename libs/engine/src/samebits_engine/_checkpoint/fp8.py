"""FP8 (E4M3) matrices with a scale for each block. A value times its scale is rounded to FP32, then to bfloat16.

Values are looked up in a table for each block, with numpy. torch converts FP8 slowly, and its threads would compete
with those that pack the weights.
"""

from collections.abc import Sequence

import numpy as np
import torch

BLOCK = 128
SCALES_SUFFIX = "_scale_inv"
SUPPORTED_CONFIG = {
    "quant_method": "fp8",
    "weight_block_size": [BLOCK, BLOCK],
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
}
"""The one `quantization_config` that can be read."""

_CODES = 256
_ROWS_AT_ONCE = 32  # Their indices stay in the cache.


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-2], *(-(-size // BLOCK) for size in shape[-2:])


def dequantize(values: torch.Tensor, scales: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """`values` are these `rows` of the matrix that `scales` belong to."""
    decoded = torch.arange(_CODES, dtype=torch.uint8).view(values.dtype).float()
    tables = (scales.float()[..., None] * decoded).bfloat16().view(torch.int16).numpy()
    by_row = np.array(rows)[:, None] // BLOCK * scales.shape[1] * _CODES
    by_column = np.arange(values.shape[1]) // BLOCK * _CODES
    codes, result = values.view(torch.uint8).numpy(), np.empty(values.shape, np.int16)
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        some = slice(first, first + _ROWS_AT_ONCE)
        places = codes[some] + by_column
        places += by_row[some]
        tables.take(places, out=result[some], mode="wrap")  # All are in range; the default mode would copy.
    return torch.from_numpy(result).view(torch.bfloat16)
