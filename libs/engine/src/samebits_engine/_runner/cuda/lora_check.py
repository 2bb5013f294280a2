"""The self-test of the LoRA kernels, which runs when a GPU is given its first adapter.

They promise the bits of `linear`, which start-up has compared with float64. So this compares bits, for decode's few
rows and for more than a tile.
"""

import torch

import samebits_row_kernels.triton as row

from ..self_test import SelfTestError

_ROWS = 3, 70
_OUTPUTS, _RANK = 96, 32


def check_lora(inputs: int, where: torch.device) -> None:
    """Every other row has the adapter. Raises `SelfTestError`."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).mul(shape[-1] ** -0.5).bfloat16()

    def packed(matrix: torch.Tensor) -> row.Weight:
        return row.Weight.pack(matrix, device=where)

    base, a, b = normal(2, _OUTPUTS, inputs), normal(2, _RANK, inputs), normal(2, _OUTPUTS, _RANK)
    fused = row.Weight.pack_swiglu(*base, device=where)
    weights = row.LoraWeights(1, [_OUTPUTS] * 2, inputs, _RANK, device=where)
    weights.put(0, weights.pack(list(zip(a, b, strict=True))))
    for rows in _ROWS:
        x, adapters = normal(rows, inputs).to(where), -(torch.arange(rows, dtype=torch.int32, device=where) % 2)
        added = row.linear(x, packed(base.flatten(0, 1)))
        expected, gated = added.clone(), row.linear(x, fused)
        for part, columns in enumerate(expected[::2].split(_OUTPUTS, 1)):
            row.linear(row.linear(x[::2], packed(a[part])), packed(b[part]), out=columns, add=True)
        row.add_lora(x, weights, adapters, added)
        _require_equal(added, expected, "two calls of linear")

        row.silu_and_mul(*expected.split(_OUTPUTS, 1))
        gated[::2] = expected[::2, :_OUTPUTS]
        row.add_lora(x, weights, adapters, got := torch.empty_like(gated), swiglu=row.linear(x, fused.unfused()))
        _require_equal(got, gated, "SwiGLU")


def _require_equal(got: torch.Tensor, expected: torch.Tensor, definition: str) -> None:
    if differing := float((got != expected).float().mean()):
        raise SelfTestError(f"the kernel add_lora differs from {definition} in {differing:.1%} of its results")
