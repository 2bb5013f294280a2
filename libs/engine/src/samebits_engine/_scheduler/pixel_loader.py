"""Gets back the pixels of images that came without them, one image at a time and beside the engine's thread."""

import threading
from collections.abc import Container
from concurrent.futures import Future

from .._api.images import Image, with_pixels
from .prompt_images import PlacedImage


class PixelLoader:
    def __init__(self) -> None:
        self._latest: tuple[str, Future[Image]] | None = None

    @property
    def busy(self) -> bool:
        return self._latest is not None and not self._latest[1].done()

    def ask(self, placed: PlacedImage) -> bool:
        """Whether `take` can be called. If not, it begins to load the pixels, unless it is busy."""
        if placed.image.pixels:
            return True
        if self.busy:
            return False
        if self._latest is not None and self._latest[0] == placed.key:
            return True
        self._latest = placed.key, (loaded := Future[Image]())
        threading.Thread(target=_load, args=(placed.image, loaded), name="samebits-pixels", daemon=True).start()
        return False

    def take(self, placed: PlacedImage) -> Image:
        """Raises what loading has raised."""
        if placed.image.pixels:
            return placed.image
        assert self._latest is not None
        (_, loaded), self._latest = self._latest, None
        return loaded.result()

    def keep_only(self, keys: Container[str]) -> None:
        if self._latest is not None and self._latest[0] not in keys and not self.busy:
            self._latest = None


def _load(image: Image, loaded: Future[Image]) -> None:
    try:
        loaded.set_result(with_pixels(image))
    except BaseException as error:
        loaded.set_exception(RuntimeError(f"an image's pixels could not be loaded: {type(error).__name__}: {error}"))
