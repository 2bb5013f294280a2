"""Keeps images apart in every tier of the cache, although all have the same placeholder in a prompt.

In memory, a sequence's placeholders are replaced by an id that stands for that image alone. Ids are counted up from
above the vocabulary and never given out twice, so no collision of hashes can take one image for another. They mean
nothing to another process, so a stored block's key covers the image's whole digest instead.
"""

import hashlib
import itertools
import json
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from .._api.images import Image, VisionInfo

FIRST_IMAGE_ID = 2**31
"""In the keys of stored blocks, this stands for every token of an image."""
_REMEMBERED_IMAGES = 2**17


def image_key(image: Image, vision: VisionInfo, salt: str) -> str:
    """Identifies an image's embeddings. It is part of the stored format."""
    return hashlib.sha256(json.dumps([vision.fingerprint, salt, image.digest.hex()]).encode()).hexdigest()


def without_image_ids(tokens: Sequence[int]) -> list[int]:
    ids: list[int] = np.minimum(np.asarray(tokens, np.uint32), np.uint32(FIRST_IMAGE_ID)).tolist()
    return ids


class ImageIds:
    """An image that has been forgotten gets a new id, which only makes a miss."""

    def __init__(self) -> None:
        self._ids: OrderedDict[str, int] = OrderedDict()
        self._unused = itertools.count(FIRST_IMAGE_ID)

    def of(self, key: str) -> int:
        self._ids[key] = number = self._ids.pop(key, None) or next(self._unused)
        if len(self._ids) > _REMEMBERED_IMAGES:
            self._ids.popitem(last=False)
        return number
