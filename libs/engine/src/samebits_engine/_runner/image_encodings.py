"""Runs the vision tower for the scheduler: a few of its slices at a time, and on several images by turns."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import attrs
import numpy as np
import torch

from .._api.images import Image, VisionInfo, most_tokens
from .._api.options import EngineOptions
from .._backend import OVERTAKING_RATIO, fingerprint_of
from .._models.config import ModelConfig
from .._vision.tower import VisionTower


@attrs.frozen
class VisionOptions:
    mmproj: Path | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None

    @classmethod
    def of(cls, options: EngineOptions) -> Self:
        mmproj = None if options.mmproj is None else Path(options.mmproj)
        return cls(mmproj, options.image_min_tokens, options.image_max_tokens)


class ImageEncodings:
    def __init__(self, tower: VisionTower, model: ModelConfig, options: VisionOptions) -> None:
        self._tower, self._options, self._hidden_size = tower, options, model.hidden_size
        self._token_operations = 24 * len(model.layers) * model.hidden_size**2
        """About what a prefill takes for each token: two for each of a usual transformer's weights."""
        self._open: dict[str, tuple[Iterator[int], torch.Tensor]] = {}
        self.embedding_bytes = model.hidden_size * torch.bfloat16.itemsize

    def info(self, numerics: Mapping[str, str]) -> VisionInfo:
        """A limit that was asked for moves the checkpoint's other one, if that is in its way."""
        config, options, area = self._tower.config, self._options, self._tower.config.token_pixels**2
        least, most = (tokens and tokens * area for tokens in (options.min_tokens, options.max_tokens))
        return VisionInfo(
            image_token=config.image_token,
            token_pixels=config.token_pixels,
            min_pixels=least or min(config.min_pixels, most or config.min_pixels),
            max_pixels=most or max(config.max_pixels, least or 0),
            fingerprint=fingerprint_of(numerics),
        )

    def most_bytes(self, vision: VisionInfo) -> int:
        """The most device memory that open encodings take together."""
        tokens, unit = most_tokens(vision), vision.token_pixels
        largest = self._tower.work_bytes(unit, tokens * unit) + tokens * self.embedding_bytes
        return largest * OVERTAKING_RATIO // (OVERTAKING_RATIO - 1)

    def warm_up(self) -> None:
        unit = self._tower.config.token_pixels
        self.encode("", Image(bytes(3 * unit**2), unit, unit), tokens=2**31)

    def encode(self, key: str, image: Image | None, tokens: int) -> bytes | None:
        """As `Backend.encode_image`."""
        slices, out = self._open.pop(key) if image is None else self._begin(image)
        budget = tokens * self._token_operations
        for operations in slices:
            if (budget := budget - operations) <= 0:
                self._open[key] = slices, out
                return None
        return out.to("cpu").view(torch.int16).numpy().tobytes()

    def drop(self, key: str) -> None:
        del self._open[key]

    def _begin(self, image: Image) -> tuple[Iterator[int], torch.Tensor]:
        pixels = np.frombuffer(bytearray(image.pixels), np.uint8).reshape(image.height, image.width, 3)
        tokens = image.width * image.height // self._tower.config.token_pixels**2
        out = self._tower.device.zeros((tokens, self._hidden_size), torch.bfloat16)
        return self._tower.encode(torch.from_numpy(pixels), out), out
