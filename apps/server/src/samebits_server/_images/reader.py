"""Reads a request's images in two steps, both in its worker thread.

`measure` reads only headers, which tell how many tokens each image takes. So every limit, and the context, is checked
before `decode` makes a pixel, and counting tokens decodes nothing. Memory is taken from the budget before it is used.
"""

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Collection, Iterator, Sequence

import attrs

from samebits_chat_templates import ChatError, ImagePart
from samebits_engine import Engine, Image, RequestError, VisionInfo

from .._errors import ApiError
from .._http.workers import borrowing, check_client, expect_slow_work, reserve, retain, wait_for
from .._limits import BATCH_IMAGES, IMAGE_PIXELS, IMAGES, REQUEST_PIXELS, check_limit
from .cache import Decoded, DecodedCache, Key
from .decoding import WORK_BYTES_PER_PIXEL, UnreadableError, scaled_pixels, stored_size, upright_rgb
from .sources import inline_file, is_remote


@attrs.frozen
class ImageOptions:
    allowed_media_domains: Sequence[str] = ()
    max_images: int = IMAGES


@attrs.frozen(eq=False)
class ImageFile:
    """An image that has been measured. Parts with the same bytes share one."""

    part: ImagePart
    key: Key
    tokens: int
    content: bytes | Decoded = attrs.field(repr=False)
    """The cache's entry is taken at once. A session with more images than fit would otherwise evict each before use."""
    stored_pixels: int = 0


class ImageReader:
    """Thread-safe."""

    def __init__(self, engine: Engine, options: ImageOptions, cache_bytes: int) -> None:
        self.cache = DecodedCache(cache_bytes)
        self._engine, self._max_images = engine, options.max_images
        self._in_use = weakref.WeakValueDictionary[int, Decoded]()
        """By the `id` of the engine's image."""
        self._fetcher = None
        if options.allowed_media_domains:
            from .fetching import Fetcher  # Only it needs httpx, which is slow to import.

            self._fetcher = Fetcher(options.allowed_media_domains)

    @property
    def why_text_only(self) -> str:
        if self._engine.options.language_model_only:
            return "the server runs with --language-model-only"
        return "it has no vision tower (that of a GGUF file is in its --mmproj)"

    def can_get(self, data: str) -> bool:
        """Whether an image is in the request, or on a host that is allowed."""
        part = ImagePart(data)
        return not is_remote(part) or (self._fetcher is not None and self._fetcher.allows(part))

    def vision_for(self, part: ImagePart) -> VisionInfo:
        if (vision := self._engine.vision) is None:
            raise ChatError(f"this model reads only text, since {self.why_text_only}", part.source)
        return vision

    def measure(self, prompts: Sequence[Sequence[ImagePart]], salt: str) -> dict[str, ImageFile]:
        """The file of each part of each prompt, by its `data`."""
        if not (parts := [part for own in prompts for part in own]):
            return {}
        vision = self.vision_for(parts[0])
        if len(most := max(prompts, key=len)) > self._max_images:
            count = f"the number of images is {len(most)}, but the limit is {self._max_images}"
            raise ApiError(f"{count}; --limit-mm-per-prompt raises it", param=most[self._max_images].source)
        different = len({part.data for part in parts})
        check_limit("the number of different images in all prompts", different, max(BATCH_IMAGES, self._max_images))
        fetched = self._fetch([part for part in parts if is_remote(part)])
        files: dict[str, ImageFile] = {}
        by_key: dict[Key, ImageFile] = {}
        for part in parts:
            check_client()
            if part.data not in files:
                file = fetched[part.data] if part.data in fetched else inline_file(part)
                if (key := (salt, hashlib.sha256(file).digest())) not in by_key:
                    by_key[key] = self._measured(part, key, file, vision)
                files[part.data] = by_key[key]
        pixels = sum(file.stored_pixels for file in by_key.values())
        check_limit("the number of pixels in the new images of the request", pixels, REQUEST_PIXELS)
        return files

    def decode(self, files: Collection[ImageFile]) -> dict[ImageFile, Decoded]:
        known = {file: file.content for file in files if isinstance(file.content, Decoded)}
        new = {file: file.content for file in files if isinstance(file.content, bytes)}
        retain(sum(decoded.size for decoded in known.values()))
        if not new:
            return known
        expect_slow_work()
        vision = self.vision_for(next(iter(new)).part)
        reserve(sum(3 * vision.token_pixels**2 * file.tokens + len(content) for file, content in new.items()))
        return known | {file: self._decoded(file, content, vision) for file, content in new.items()}

    def file_of(self, image: Image) -> bytes | None:
        """What an image was decoded from, for as long as its `Decoded` is kept."""
        decoded = self._in_use.get(id(image))
        return None if decoded is None else decoded.file

    def _fetch(self, parts: Sequence[ImagePart]) -> dict[str, bytes]:
        if not parts:
            return {}
        if self._fetcher is None:
            advice = "send it in base64, or name its host in --allowed-media-domains"
            raise ChatError(f"the image was not fetched: this server fetches no URL; {advice}", parts[0].source)
        return wait_for(functools.partial(self._fetcher.fetch, parts))

    def _measured(self, part: ImagePart, key: Key, file: bytes, vision: VisionInfo) -> ImageFile:
        if (decoded := self.cache.get(key)) is not None:
            return ImageFile(part, key, vision.tokens(decoded.image), decoded)
        with _naming(part):
            width, height = stored_size(file)
            if width * height > IMAGE_PIXELS:
                raise UnreadableError(f"the image is {width} x {height}, but the limit is {IMAGE_PIXELS} pixels")
            columns, rows = (side // vision.token_pixels for side in vision.size_for(width, height))
        return ImageFile(part, key, columns * rows, file, width * height)  # A rotation only swaps columns and rows.

    def _decoded(self, file: ImageFile, content: bytes, vision: VisionInfo) -> Decoded:
        check_client()
        if (decoded := self.cache.get(file.key)) is not None:  # Another request has decoded it meanwhile.
            return decoded
        most_pixels = max(file.stored_pixels, file.tokens * vision.token_pixels**2)
        with borrowing(most_pixels * WORK_BYTES_PER_PIXEL), _naming(file.part):
            decoded = Decoded(Image(*self._scaled(content, vision)), content)
        kept = Decoded(decoded.image.without_pixels(lambda: self._scaled(content, vision)[0]), content)
        self._in_use.update({id(each.image): each for each in (decoded, kept)})
        self.cache.put(file.key, kept)
        return decoded

    def _scaled(self, content: bytes, vision: VisionInfo) -> tuple[bytes, int, int]:
        """The pixels, the width and the height."""
        upright = upright_rgb(content)
        size = vision.size_for(*upright.size)
        self.cache.count_miss()
        return scaled_pixels(upright, size), *size


@contextlib.contextmanager
def _naming(part: ImagePart) -> Iterator[None]:
    try:
        yield
    except (UnreadableError, RequestError) as error:
        raise ChatError(str(error), part.source) from None
