"""Rotary position embedding (RoPE), with linear, Llama 3 and YaRN scaling.

Frequencies are computed in Python floats and decimals, never by the platform's maths library, so that they have the
same bits on every machine.
"""

import decimal
import logging
import math
from typing import Self

import attrs
import torch

from samebits_row_kernels import rotary_frequencies

from .._api.validators import instance, one_of
from .._checkpoint.hf_config import LARGEST_SIZE, HfConfig
from .device import Device
from .forward_batch import ForwardBatch

_log = logging.getLogger(__package__)

_DEFAULT_THETA = 10_000
_ALSO_AT_TOP_LEVEL = "rope_theta", "partial_rotary_factor"


@attrs.frozen(kw_only=True)
class Llama3Scaling:
    """Wavelengths below `short` are kept and those above `long` are stretched in full, with a blend in between."""

    short: float
    long: float

    def kept(self, pair: int, frequency: float) -> float:
        fast, slow = math.tau / self.short, math.tau / self.long
        return (frequency - slow) / (fast - slow) if slow < frequency < fast else float(frequency >= fast)


@attrs.frozen(kw_only=True)
class YarnScaling:
    """Pairs of dimensions below `low` are kept and those above `high` are stretched in full, with a blend between."""

    low: float
    high: float
    attention_factor: float
    """Multiplies the cosines and sines."""

    def kept(self, pair: int, frequency: float) -> float:
        return 1 - min(max((pair - self.low) / (self.high - self.low), 0), 1)


@attrs.frozen(kw_only=True)
class RopeConfig:
    rotary_dim: int
    theta: float
    factor: float = 1.0
    """Divides the frequencies, except for the part of each that `scaling` keeps."""
    scaling: Llama3Scaling | YarnScaling | None = None
    divisors: tuple[float, ...] = ()
    """One more for each frequency. GGUF files store Llama 3's scaling in this form."""
    max_positions: int
    """The model's context length."""

    @classmethod
    def read(cls, hf: HfConfig, head_dim: int, *, partial: float | None = None) -> Self:
        """`partial` is the default `partial_rotary_factor`, in a family that has that setting."""
        context, hf = hf.size("max_position_embeddings"), _rope_settings(hf)
        if hf.values.get("partial_rotary_factor", partial) is None:  # Null turns the family's default off.
            partial = None
        rotary_dim = head_dim if partial is None else int(head_dim * hf.number("partial_rotary_factor", partial))
        if not 0 < rotary_dim <= head_dim or rotary_dim % 2:
            raise hf.error(f"partial_rotary_factor would rotate {rotary_dim} of a head's {head_dim} dimensions")
        theta, divisors = hf.number("rope_theta", _DEFAULT_THETA), hf.get("divisors", instance(tuple), ())
        plain = cls(rotary_dim=rotary_dim, theta=theta, divisors=divisors, max_positions=context)
        kind = hf.get("rope_type", one_of("default", "linear", "llama3", "yarn"), hf.values.get("type") or "default")
        if kind == "default":
            return plain
        if kind == "linear":
            return attrs.evolve(plain, factor=hf.number("factor"))
        original = hf.size("original_max_position_embeddings", context)
        if kind == "llama3":
            short, long = original / hf.number("high_freq_factor"), original / hf.number("low_freq_factor")
            return attrs.evolve(plain, factor=hf.number("factor"), scaling=Llama3Scaling(short=short, long=long))
        # Qwen's instructions add YaRN and leave max_position_embeddings as it is, so the factor sets the context.
        factor = hf.number("factor", context / original)
        if (extended := int(original * factor)) > LARGEST_SIZE:
            raise hf.error(f"YaRN's factor of {factor:g} makes a context above the limit of {LARGEST_SIZE} tokens")
        scaling = _read_yarn(hf, plain, original, factor)
        return attrs.evolve(plain, factor=factor, scaling=scaling, max_positions=max(context, extended))

    @property
    def scale(self) -> float:
        """Multiplies the cosines and sines."""
        return self.scaling.attention_factor if isinstance(self.scaling, YarnScaling) else 1.0

    def frequencies(self) -> torch.Tensor:
        scaled = []
        for pair, frequency in enumerate(rotary_frequencies(self.rotary_dim, self.theta).tolist()):
            kept = self.scaling.kept(pair, frequency) if self.scaling else 0.0
            divisor = self.divisors[pair] if self.divisors else 1
            scaled.append(frequency * (kept + (1 - kept) / self.factor) / divisor)
        return torch.tensor(scaled, dtype=torch.float32)


class RotaryEmbedding:
    def __init__(self, config: RopeConfig, device: Device) -> None:
        self._frequencies = device.place(config.frequencies())
        self._scale = config.scale

    def angles(self, batch: ForwardBatch) -> torch.Tensor:
        """[rows, cos and sin, pairs], which all layers share."""
        out = batch.buffer("angles", 2 * len(self._frequencies)).unflatten(1, (2, -1))
        images = batch.images
        positions, section = (images.rope_positions, images.mrope_section) if images else (batch.positions, None)
        return batch.kernels.rotary_angles(
            positions, self._frequencies, scale=self._scale, mrope_section=section, out=out
        )


def _rope_settings(hf: HfConfig) -> HfConfig:
    """As in `transformers`, the older `rope_scaling` replaces `rope_parameters`, and the top level fills some gaps."""
    older, newer = (hf.get(name, instance(dict), {}) for name in ("rope_scaling", "rope_parameters"))
    values = {name: hf.values[name] for name in _ALSO_AT_TOP_LEVEL if name in hf.values} | (older or newer)
    if original := hf.values.get("original_max_position_embeddings"):  # For this one setting, the top level wins.
        values["original_max_position_embeddings"] = original
    # `transformers` would drop these in silence, which nobody who adds `rope_scaling` to a config intends.
    for name, default in (("rope_theta", _DEFAULT_THETA), ("partial_rotary_factor", None)):
        if name in newer and name not in older and newer[name] != values.get(name, default):
            conflict = (
                f"in transformers, rope_scaling replaces rope_parameters, and so loses its {name} of {newer[name]!r}; "
                "move the scaling into rope_parameters"
            )
            if "yarn" in (older.get("rope_type"), older.get("type")):
                raise hf.error(conflict)
            _log.warning("%s: %s. Here it is kept", hf.path, conflict)  # Released: such models may have stored state.
            values[name] = newer[name]
    return HfConfig(hf.path, values)


def _read_yarn(hf: HfConfig, rope: RopeConfig, original: int, factor: float) -> YarnScaling:
    def pair_that_turns(rotations: float) -> float:
        """The pair of dimensions that rotates this often over the original context."""
        return rope.rotary_dim * _ln(original / (rotations * math.tau)) / (2 * _ln(rope.theta))

    def magnitude(mscale: float) -> float:
        return 0.1 * mscale * _ln(factor) + 1 if factor > 1 else 1.0

    if rope.theta <= 1:
        raise hf.error(f"YaRN needs a rope_theta above 1, not {rope.theta:g}")
    low, high = pair_that_turns(hf.number("beta_fast", 32)), pair_that_turns(hf.number("beta_slow", 1))
    if hf.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = float(max(low, 0)), float(min(high, rope.rotary_dim - 1))
    default = magnitude(1)
    if hf.values.get("mscale") and hf.values.get("mscale_all_dim"):
        default = magnitude(hf.number("mscale")) / magnitude(hf.number("mscale_all_dim"))
    attention_factor = hf.number("attention_factor", default)
    return YarnScaling(low=low, high=high + 0.001 if high == low else high, attention_factor=attention_factor)


def _ln(value: float) -> float:
    return float(decimal.Context(prec=40).ln(decimal.Decimal(value)))
