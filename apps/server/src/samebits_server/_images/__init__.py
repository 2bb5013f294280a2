"""Images, from what a request says of them to the pixels that the engine takes."""

from .cache import Decoded
from .reader import ImageFile, ImageOptions, ImageReader

__all__ = ["Decoded", "ImageFile", "ImageOptions", "ImageReader"]
