"""Constants, sampling parameters and argument checks that the CPU and Triton kernels share. Needs no compiler."""

import decimal
import hashlib
import math
import struct
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import attrs
import torch

PAGE_TOKENS = 16
"""Tokens in a page of the KV cache. It equals the number of lanes in a CPU vector."""
MAX_EXPERTS = 4096

Activation: TypeAlias = Literal["silu", "sigmoid"]
"""The function that `rms_norm` applies to its gate."""

_SETTINGS = struct.Struct("fffiII")


@attrs.frozen(kw_only=True)
class Sampler:
    """How one row is sampled. The filters apply in the order listed; tokens that tie at a threshold are all kept."""

    temperature: float = attrs.field(default=1.0, validator=attrs.validators.ge(0))
    """0 is greedy sampling; the lowest token id wins a tie."""
    top_k: int = attrs.field(default=0, validator=attrs.validators.ge(0))
    top_p: float = attrs.field(default=1.0, validator=[attrs.validators.ge(0), attrs.validators.le(1)])
    min_p: float = attrs.field(default=0.0, validator=[attrs.validators.ge(0), attrs.validators.le(1)])
    seed: int = 0
    stream: int = 0
    """Gives each of a request's `n` samples its own noise."""
    position: int = 0

    def _pack(self) -> bytes:
        """The bytes that a kernel reads: 1 / temperature, top_p, min_p, top_k, and two words that key the noise."""
        key = hashlib.sha256(f"{self.seed % 2**64} {self.stream} {self.position}".encode()).digest()
        inverse_temperature = min(1 / self.temperature, 1e30) if self.temperature else math.inf
        settings = inverse_temperature, self.top_p, self.min_p, min(self.top_k, 2**31 - 1)
        return _SETTINGS.pack(*settings, *struct.unpack_from("<II", key))


def rewrite_flags(rewrite: Sequence[bool], rows: int) -> Sequence[bool]:
    if len(rewrite) not in (0, rows):
        raise ValueError(f"rewrite must have a flag for each of the {rows} rows, not {len(rewrite)}")
    return [*map(bool, rewrite)] or [False] * rows


def check_activation(activation: str) -> None:
    if activation not in get_args(Activation):
        raise ValueError(f"activation must be {' or '.join(map(repr, get_args(Activation)))}, not {activation!r}")


def check_shared_expert(shared: torch.Tensor | None, gate: torch.Tensor | None) -> None:
    if (shared is None) != (gate is None):
        raise ValueError("a shared expert needs both `shared` and `gate`; give neither if the model has none")


def check_rotary_scale(scale: float) -> None:
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")


def count_streams(width: int, size: int) -> int:
    if not size or not width or width % size:
        raise ValueError(f"rows of {width} values do not divide into streams of {size}")
    return width // size


def rotary_frequencies(dimensions: int, base: float) -> torch.Tensor:
    """RoPE's inverse frequencies in FP32: base ** (-2i / dimensions) for each of the dimensions / 2 pairs."""
    if dimensions < 2 or dimensions % 2 or not base > 0:
        raise ValueError(f"rotary dimensions must be even and the base positive, not {dimensions} and {base}")
    exact = decimal.Context(prec=40)
    powers = [exact.power(decimal.Decimal(base), exact.divide(-i, dimensions)) for i in range(0, dimensions, 2)]
    return torch.tensor([float(power) for power in powers], dtype=torch.float32, device="cpu")
