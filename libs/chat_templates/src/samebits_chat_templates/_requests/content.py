"""Reads the content of a message: its text, and its images if the caller takes them.

Media that is not read is an error in the newest user message, since the user can still remove it. Anywhere else, tool
results included, it becomes a note: clients resend history unchanged, so an error there would end the conversation.

An image is only located here. Nothing is decoded or fetched.
"""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from .._chat import ImagePart, Message, Role
from .._errors import ImageError
from .fields import Field

Piece = str | ImagePart
TakesImages = bool | Callable[[str], bool]
"""A function says for each URL or base64 whether the caller can get at that image."""

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "document": "document",
    "file": "document",
    "input_file": "document",
    "audio_url": "audio",
    "input_audio": "audio",
    "video": "video",
    "video_url": "video",
}
_NO_FILES = "refers to an uploaded file, but nothing is stored here: send the image itself, in base64"


@attrs.frozen
class ContentReader:
    images: TakesImages = False
    newest: bool = False
    """The content is that of the newest user message."""
    system: bool = False

    def of(self, role: Role) -> "ContentReader":
        return attrs.evolve(self, system=role == "system")

    def read(self, content: Field) -> list[Piece]:
        """A string, or a list of parts."""
        return [piece for part in parts(content) for piece in self.read_part(part)]

    def read_part(self, part: Field) -> list[Piece]:
        if isinstance(part.value, str):
            return [part.value]
        # Clients with one structure for all parts send an empty text with an image, too.
        if part["text"].given and (part["text"].value != "" or not (self.images and _is_image(part))):
            return [part["text"].text()]
        kind = "image_url" if not part["type"].given and part["image_url"].given else part["type"].text()
        if kind in _TEXT_KEYS:
            return [part[_TEXT_KEYS[kind]].text()]
        if kind == "search_result":
            body = [passage["text"].text() for passage in part["content"].items()]
            return join([part["title"].text(), part["source"].text(), *body], "\n")
        if kind == "document" and (source := part["source"])["type"].value in ("text", "content"):
            pieces = [source["data"].text()] if source["type"].value == "text" else self.read(source["content"])
            return join([part["title"].optional_text() or "", part["context"].optional_text() or "", *pieces], "\n")
        medium = _MEDIA.get(kind, kind)
        if medium == "image" and self.images:
            return [self._image(part)]
        return [self._omitted(part, medium, "this model reads only text" + (" and images" if self.images else ""))]

    def _image(self, part: Field) -> Piece:
        """In the newest user message, one that is out of the caller's reach is left for the caller to refuse."""
        if self.system:
            return self._omitted(part, "image", "a system message cannot hold one")
        if (upload := _upload(part)) is not None:
            if self.newest:
                raise upload.error(_NO_FILES)
            return self._omitted(part, "image", "this server keeps no uploaded files")
        data = _image_data(part).name()
        if callable(self.images) and not self.newest and not self.images(data):
            return self._omitted(part, "image", "this server does not fetch its URL")
        return ImagePart(data, source=part.path)

    def _omitted(self, part: Field, medium: str, cause: str) -> str:
        if self.newest:
            problem = f"{medium!a} content is not supported: {cause}"
            raise ImageError(problem, part.path) if medium == "image" else part.error(problem)
        part.skip()
        return f"[{medium} omitted: {cause}]"


def parts(content: Field) -> list[Field]:
    """A string is one part."""
    if isinstance(content.value, str):
        return [content]
    if content.given and not isinstance(content.value, list):
        raise content.mismatch("a string or a list")
    return content.items()


def text_of(content: Field) -> str:
    """For content that can hold no image."""
    return "".join(piece for piece in ContentReader().read(content) if isinstance(piece, str))


def join(pieces: Iterable[Piece], separator: str = "\n\n") -> list[Piece]:
    """Each run of texts becomes one. Nothing is put between a text and an image, as in `transformers`."""
    runs: list[list[str] | ImagePart] = []
    for piece in filter(None, pieces):
        if not isinstance(piece, str):
            runs.append(piece)
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [separator.join(run) if isinstance(run, list) else run for run in runs]


def message_of(role: Role, pieces: Iterable[Piece], separator: str = "\n\n", **fields: Any) -> Message:
    texts: list[str] = []
    images, length = [], 0
    for piece in join(pieces, separator):
        if isinstance(piece, str):
            texts.append(piece)
            length += len(piece)
        else:
            images.append(attrs.evolve(piece, offset=length))
    return Message(role, "".join(texts), images=tuple(images), **fields)


def _is_image(part: Field) -> bool:
    return _MEDIA.get(str(part["type"].value)) == "image"


def _upload(part: Field) -> Field | None:
    """The field that refers to a file of a provider's, if the part has one in place of an image."""
    if part["source"].given:
        return part["source"] if part["source"]["type"].value == "file" else None
    return part["file_id"] if part["file_id"].given and not part["image_url"].given else None


def _image_data(part: Field) -> Field:
    """Clients mix up the APIs' shapes, so each is taken in all. The media type is not trusted, and so not kept."""
    source, url = part["source"], part["image_url"]
    if source.given:
        source["media_type"].optional_text()
        return source["data" if source["type"].choice(("base64", "url")) == "base64" else "url"]
    holder = url if isinstance(url.value, dict) else part
    if holder["detail"].value == "low":
        holder["detail"].skip()
    if holder is url:
        return url["url"]
    return next((field for field in (url, part["url"], part["image"]) if field.given), url)  # As in `transformers`.
