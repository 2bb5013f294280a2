"""Tokenizes a rendered prompt so that untrusted text cannot inject added tokens, such as `<|im_end|>`.

Before rendering, `escape` inserts a run of digits into every added token in untrusted text, so neither the template
nor the tokenizer sees that token. `encode` splits the rendered text at the added tokens that remain, removes the
digits, and encodes the text in between with a tokenizer that has no added tokens.

The digits are random so that no input can contain them, and they never appear in a result. Digits survive whatever
templates do to strings: trimming, changing case, JSON and `repr`.
"""

import copy
import itertools
import re
import secrets
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import tokenizers

from .._errors import ChatError
from .._prefixes import common_prefix_length
from .segment_cache import ScopedCache, SegmentCache
from .windows import WINDOW, Progress, encode_in_windows

_MAX_ESCAPES = 2**17
"""In one chat. Each makes the text 30 characters longer while it is rendered."""


@attrs.frozen
class Encoded:
    """A tokenized prompt. It consists of segments, each of which starts with an added token, except the first."""

    text: str
    token_ids: list[int]
    text_starts: Sequence[int]
    token_starts: Sequence[int]

    def segment_at(self, offset: int) -> tuple[int, int]:
        """Where the segment that holds this offset starts, in the text and in the tokens."""
        index = bisect_right(self.text_starts, offset) - 1
        return self.text_starts[index], self.token_starts[index]


class PromptEncoder:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self._ids = {token.content: token_id for token_id, token in added.items()}
        self._strips_before = {token.content for token in added.values() if token.lstrip}
        self._strips_after = {token.content for token in added.values() if token.rstrip}
        self._escape = random_digits()
        # Some vocabularies add runs of white space as tokens. Those are ordinary text, and stay tokens.
        self._to_escape = any_of(token for token in self._ids if not token.isspace())
        self._unescaped = re.compile(f"{_trie(self._ids)}(?!{self._escape})")
        self._plain = tokenizers.Tokenizer(tokenizer.model)
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer
        # Text after an added token is tokenised differently from text at the very start, so each segment
        # is encoded after this placeholder token.
        self._placeholder = f"<{self._escape}>"
        self._plain.add_tokens([tokenizers.AddedToken(self._placeholder, normalized=False)])
        self._progress: Progress | None = None
        self._escapes: Iterator[int] = itertools.repeat(0)
        self._cache: ScopedCache | None = None

    def with_cache(self, cache: SegmentCache, salt: str) -> "PromptEncoder":
        """A copy that tokenizes only new segments. Its random digits keep it apart from other encoders there."""
        encoder = copy.copy(self)
        encoder._cache = ScopedCache(cache, self._escape + salt)
        return encoder

    def for_one_chat(self, progress: Progress | None) -> "PromptEncoder":
        """A copy that limits its escapes, and calls `progress` while it encodes."""
        encoder = copy.copy(self)
        encoder._progress, encoder._escapes = progress, itertools.count(1)
        return encoder

    def escape(self, text: str, tokens: re.Pattern[str] | None = None) -> str:
        """`tokens` matches those to escape; by default, all added tokens."""
        pieces, done = [], 0
        while match := (tokens or self._to_escape).search(text, done):
            if next(self._escapes) > _MAX_ESCAPES:
                raise ChatError(f"their text spells more than {_MAX_ESCAPES} of the model's added tokens", "messages")
            pieces.append(text[done : match.start() + 1])
            done = match.start() + 1
        return self._escape.join([*pieces, text[done:]]) if pieces else text

    def escape_json(self, value: Any, tokens: re.Pattern[str] | None = None) -> Any:
        """A copy of a JSON value with every string escaped, keys included."""
        if isinstance(value, str):
            return self.escape(value, tokens)
        if isinstance(value, Mapping):
            return {self.escape_json(key, tokens): self.escape_json(item, tokens) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_json(item, tokens) for item in value]
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self._escape, "")

    def encode(self, text: str) -> Encoded:
        matches = list(self._unescaped.finditer(text))
        openers = ["", *(match[0] for match in matches)]
        starts = [0, *(match.start() for match in matches)]
        bodies = [
            self._plain_text(opener, text[start + len(opener) : end], closer)
            for opener, closer, start, end in zip(
                openers, [*openers[1:], ""], starts, [*starts[1:], len(text)], strict=True
            )
        ]
        encodings = self._encode_each(bodies)
        token_ids: list[int] = []
        token_starts = []
        for opener, body in zip(openers, bodies, strict=True):
            token_starts.append(len(token_ids))
            token_ids += encodings[body]
            if opener:
                token_ids[token_starts[-1]] = self._ids[opener]
        return Encoded(text, token_ids, starts, token_starts)

    def tokens_before(self, encoded: Encoded, offset: int) -> int:
        """How many leading tokens are shared with the encoding of the text up to `offset`."""
        text_start, token_start = encoded.segment_at(offset)
        if offset == len(encoded.text):
            return len(encoded.token_ids)
        if offset == text_start:
            return token_start
        partial = self.encode(encoded.text[text_start:offset]).token_ids
        return token_start + common_prefix_length(partial, encoded.token_ids[token_start : token_start + len(partial)])

    def _encode_each(self, bodies: Sequence[str]) -> dict[str, list[int]]:
        """Role names and line ends come up again in every turn, and are tokenised once."""
        repeats = Counter(bodies)
        known = self._cache.known(repeats) if self._cache else {}
        encodings: dict[str, list[int]] = {body: [] for body in repeats if body not in known}
        tokens = sum(repeats[body] * len(run) for body, run in known.items())
        read, total = sum(repeats[body] * len(body) for body in known), sum(map(len, bodies))
        for step in self._steps(encodings) if encodings else ():
            for body, run, characters in step:
                encodings[body] += run
                tokens, read = tokens + repeats[body] * len(run), read + repeats[body] * characters
            if self._progress and read < total:
                self._progress(tokens, read / total)
        if self._cache:
            self._cache.keep(encodings)
        return known | encodings

    def _steps(self, bodies: Iterable[str]) -> Iterator[list[tuple[str, list[int], int]]]:
        """A step reads several short bodies or a window of a long one. Each gives (body, tokens, characters read)."""
        for batch in _batches(bodies):
            if len(batch[0]) <= WINDOW:
                encodings = self._plain.encode_batch_fast(batch, add_special_tokens=False)
                yield [(body, encoding.ids, len(body)) for body, encoding in zip(batch, encodings, strict=True)]
                continue
            before = 0
            for run, read in encode_in_windows(self._plain, batch[0]):
                yield [(batch[0], run, read - before)]
                before = read

    def _plain_text(self, opener: str, body: str, closer: str) -> str:
        if opener in self._strips_after:
            body = body.lstrip()
        if closer in self._strips_before:
            body = body.rstrip()
        return self._placeholder + self.unescape(body) if opener else self.unescape(body)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Groups of at most a window's characters. A longer text is alone in its group."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > WINDOW:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    yield batch


def random_digits() -> str:
    return f"{secrets.randbelow(10**30):030}"


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile(_trie(words))


def _trie(words: Iterable[str]) -> str:
    """A regex that matches the longest of the words, built as a trie since some vocabularies add thousands."""
    ordered = sorted(words)
    if not ordered:
        return "(?!)"
    if len(ordered) == 1:
        return re.escape(ordered[0])
    branches = [
        re.escape(letter) + _trie(word[1:] for word in group) if letter else ""
        for letter, group in itertools.groupby(ordered, key=lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"
