"""A vision tower's settings. What would give other embeddings than `transformers` does is refused."""

import json
import math
from pathlib import Path
from typing import Self

import attrs
import numpy as np
import torch

from .._api.validators import InvalidValueError, instance, number, one_of
from .._checkpoint.hf_config import HfConfig
from .._layers.linear import ALIGNMENT

CHANNELS = 3
_LARGEST_HEAD = 128
_BICUBIC = 3
_MOST_PIXELS = 1 << 40
# Qwen3.5's published preprocessor.
_MIN_PIXELS, _MAX_PIXELS, _MEAN, _STD = 256**2, 4096**2, 0.5, 0.5


@attrs.frozen(kw_only=True)
class TowerConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    patch_size: int
    frames: int
    """A patch spans this many frames of a video. An image is repeated to fill them."""
    merge_size: int
    """The side of the square of patches that become one token."""
    table_side: int
    """The learned position embeddings form a square."""
    rope_theta: float
    tanh_gelu: bool
    """In the blocks. The merger's GELU is always the exact one."""

    @classmethod
    def read(cls, hf: HfConfig) -> Self:
        """`hf` holds a `vision_config`. The defaults are those of `transformers`."""
        hf.require(in_channels=CHANNELS, deepstack_visual_indexes=[])
        hidden, heads = hf.size("hidden_size", 1152, multiple=ALIGNMENT), hf.size("num_heads", 16)
        if hidden % (8 * heads) or hidden > _LARGEST_HEAD * heads:
            raise hf.error(f"a head's size must be a multiple of 8 up to {_LARGEST_HEAD}, not {hidden / heads:g}")
        hf.require(head_dim=hidden // heads)
        positions = hf.size("num_position_embeddings", 2304)
        if math.isqrt(positions) ** 2 != positions:
            raise hf.error(f"num_position_embeddings must be a square, not {positions}")
        rope = hf.section("rope_parameters")
        rope.get("rope_type", one_of("axial", "default"), "axial")
        activation = hf.get("hidden_act", one_of("gelu_pytorch_tanh", "gelu_new", "gelu"), "gelu_pytorch_tanh")
        return cls(
            depth=hf.size("depth", 27, most=4096),
            hidden_size=hidden,
            intermediate_size=hf.size("intermediate_size", 4304, multiple=ALIGNMENT),
            num_heads=heads,
            out_hidden_size=hf.size("out_hidden_size", multiple=ALIGNMENT),
            patch_size=hf.size("patch_size", 16, multiple=4, most=64),
            frames=hf.size("temporal_patch_size", 2, most=8),
            merge_size=hf.size("spatial_merge_size", 2, most=4),
            table_side=math.isqrt(positions),
            rope_theta=rope.number("rope_theta", 10_000),
            tanh_gelu=activation != "gelu",
        )

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return CHANNELS, self.frames, self.patch_size, self.patch_size

    @property
    def merged_size(self) -> int:
        return self.hidden_size * self.merge_size**2


@attrs.frozen(kw_only=True)
class Preprocessing:
    min_pixels: int
    max_pixels: int
    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(cls, hf: HfConfig, tower: TowerConfig) -> Self:
        """`hf` holds the settings of an image processor."""
        hf.require(patch_size=tower.patch_size, temporal_patch_size=tower.frames, merge_size=tower.merge_size)
        hf.require(resample=_BICUBIC)
        sizes = HfConfig(hf.path, hf.get("size", instance(dict), {}) | _given(hf, "min_pixels", "max_pixels"))
        most = sizes.size("max_pixels", sizes.values.get("longest_edge") or _MAX_PIXELS, most=_MOST_PIXELS)
        least = sizes.size("min_pixels", sizes.values.get("shortest_edge") or min(_MIN_PIXELS, most), most=most)
        normalizes = hf.flag("do_normalize", True)
        return cls(
            min_pixels=least,
            max_pixels=most,
            rescale=hf.number("rescale_factor", 1 / 255) if hf.flag("do_rescale", True) else 1.0,
            mean=_per_channel(hf, "image_mean", _MEAN, lowest=-1e6) if normalizes else (0.0,) * CHANNELS,
            std=_per_channel(hf, "image_std", _STD, lowest=1e-6) if normalizes else (1.0,) * CHANNELS,
        )

    def levels(self) -> torch.Tensor:
        """[channel, byte]: what each byte becomes. Every step is one IEEE operation, so all machines agree."""
        mean, std = (np.array(each, np.float32)[:, None] for each in (self.mean, self.std))
        return torch.from_numpy(((np.arange(256) * self.rescale).astype(np.float32) - mean) / std)


@attrs.frozen(kw_only=True)
class VisionConfig:
    tower: TowerConfig
    preprocessing: Preprocessing
    image_token: int
    mrope_section: tuple[int, int, int]
    """How many of the language model's rotary pairs follow time, height and width."""
    mmproj: Path | None = None
    """The tower's own file, unless it is in the checkpoint."""
    mmproj_given: bool = False
    """Whether the user named that file. If not, it was found beside the model."""

    @property
    def token_pixels(self) -> int:
        return self.tower.patch_size * self.tower.merge_size

    @property
    def min_pixels(self) -> int:
        return self.preprocessing.min_pixels

    @property
    def max_pixels(self) -> int:
        return self.preprocessing.max_pixels

    def numerics(self) -> dict[str, str]:
        """For the fingerprint, whose spelling is released. The limits on pixels are left out: they change no bit."""
        tower, pixels = self.tower, self.preprocessing
        settings = {
            "shape": [tower.depth, tower.hidden_size, tower.intermediate_size, tower.num_heads, tower.out_hidden_size],
            "patches": [tower.patch_size, tower.frames, tower.merge_size],
            "positions": [tower.table_side, tower.rope_theta],
            "gelu": "tanh" if tower.tanh_gelu else "exact",
            "pixels": [pixels.rescale, pixels.mean, pixels.std],
            "mrope_section": self.mrope_section,
        }
        return {f"vision.{name}": json.dumps(value) for name, value in settings.items()}


def _given(hf: HfConfig, *names: str) -> dict[str, object]:
    return {name: hf.values[name] for name in names if hf.values.get(name) is not None}


def _per_channel(hf: HfConfig, name: str, default: float, *, lowest: float) -> tuple[float, ...]:
    def check(value: object, name: str) -> tuple[float, ...]:
        values = value if isinstance(value, list) else [value] * CHANNELS
        if len(values) != CHANNELS:
            raise InvalidValueError(f"{name} must have {CHANNELS} values, not {len(values)}")
        return tuple(number(lowest, 1e6)(each, name) for each in values)

    values: tuple[float, ...] = hf.get(name, check, default)
    return values
