"""Checkpoints store the same matrices in several ways. The model asks for them in one: each projection by itself.

Experts may be fused into `gate_up_proj` [experts, gate | up, hidden] and `down_proj` [experts, hidden, size].
Qwen3-Next fuses a Gated DeltaNet layer's projections, with the rows that belong to each key head together.
"""

import itertools
import re
from collections.abc import Sequence

import attrs

from .config import DeltaShape, ModelConfig

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_DELTA = re.compile(r"(.+\.in_proj)_(qkv|z|b|a)\.weight")


@attrs.frozen
class Part:
    """Some rows of a stored tensor, or of one expert's matrix in it."""

    name: str
    shape: tuple[int, ...]
    rows: Sequence[int]
    expert: int | None = None


def fused_part(name: str, config: ModelConfig) -> Part | None:
    """Where the named matrix would be, in a checkpoint that fuses it with others."""
    if config.experts and (match := _EXPERT.fullmatch(name)):
        prefix, expert, kind = match.groups()
        count, size, hidden = config.experts.count, config.experts.size, config.hidden
        if kind == "down":
            return Part(f"{prefix}.down_proj", (count, hidden, size), range(hidden), int(expert))
        rows = range(size) if kind == "gate" else range(size, 2 * size)
        return Part(f"{prefix}.gate_up_proj", (count, 2 * size, hidden), rows, int(expert))
    if config.delta and (match := _DELTA.fullmatch(name)):
        return _delta_part(match[1], match[2], config.delta, config.hidden)
    return None


def _delta_part(prefix: str, wanted: str, shape: DeltaShape, hidden: int) -> Part:
    ratio = shape.value_heads // shape.key_heads
    keys, values = shape.key_size, ratio * shape.value_size
    sizes = {"b": ratio, "a": ratio} if wanted in "ba" else {"q": keys, "k": keys, "v": values, "z": values}
    starts, group = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False)), sum(sizes.values())
    rows = [
        head * group + starts[letter] + row
        for letter in wanted
        for head in range(shape.key_heads)
        for row in range(sizes[letter])
    ]
    return Part(f"{prefix}_{''.join(sizes)}.weight", (shape.key_heads * group, hidden), rows)
