"""Carries images through rendering, and gives each its run of placeholder tokens.

While a chat is laid out, an image is a mark in its message's text, so it moves with that text wherever that goes. A
mark starts with random digits, which no input can contain. The template gets no mark, but a part of type `image`, for
which it prints one placeholder. Users' text is escaped, so the prompt's placeholders are its images, in order.
"""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate

import attrs

from .._chat import Chat, ImagePart, Message
from .._tokenizer.prompt_encoder import random_digits

_NUMBER_DIGITS = 9


class ImageMarks:
    """The marks of one chat."""

    def __init__(self) -> None:
        self._start = random_digits()
        self._images: list[ImagePart] = []

    def marked(self, chat: Chat) -> Chat:
        return attrs.evolve(chat, messages=tuple(self.mark(each) if each.images else each for each in chat.messages))

    def mark(self, message: Message) -> Message:
        texts, done = [], 0
        for image in message.images:
            texts += [message.content[done : image.offset], f"{self._start}{len(self._images):0{_NUMBER_DIGITS}}"]
            done = max(done, image.offset)
            self._images.append(image)
        return attrs.evolve(message, content="".join([*texts, message.content[done:]]), images=())

    def images_in(self, text: str) -> list[ImagePart]:
        return [self._images[int(rest[:_NUMBER_DIGITS])] for rest in text.split(self._start)[1:]]

    def texts_in(self, text: str) -> list[str]:
        """What stands before, between and after the images."""
        first, *others = text.split(self._start)
        return [first, *(rest[_NUMBER_DIGITS:] for rest in others)]

    def parts(self, text: str) -> list[dict[str, str]] | None:
        """A message's content as the template gets it. None if it has no image."""
        if self._start not in text:
            return None
        parts = [part for each in self.texts_in(text) for part in ({"type": "image"}, {"type": "text", "text": each})]
        return [part for part in parts[1:] if part.get("text") != ""]


class Expansion:
    """Repeats each image's placeholder, and moves positions accordingly."""

    def __init__(self, lengths: Mapping[int, int]) -> None:
        """`lengths` has the number of tokens of each image, by the position of its one placeholder, in order."""
        self._lengths = lengths
        self._positions = list(lengths)
        self._added = [0, *accumulate(length - 1 for length in lengths.values())]

    def moved(self, position: int) -> int:
        return position + self._added[bisect_left(self._positions, position)]

    def expanded(self, token_ids: list[int]) -> list[int]:
        if not self._lengths:
            return token_ids
        expanded, done = [], 0
        for position, length in self._lengths.items():
            expanded += token_ids[done:position]
            expanded += [token_ids[position]] * length
            done = position + 1
        return expanded + token_ids[done:]
