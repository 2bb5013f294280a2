"""Tokenizes a long text in overlapping windows, since `tokenizers` takes up to 300 bytes of memory for each byte.

Two windows are joined at a seam: a stretch of their overlap in which both have the same tokens and the same borders of
words. The result is that of the whole text, because a sequence is the BPE encoding of a word exactly if each pair of
neighbours in it is the encoding of their text. Where no seam is found, the window grows. Other models than BPE have
no such rule, so their texts are tokenized whole.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tokenizers

Progress = Callable[[int, float], None]
"""Called between the steps of a long job, with the number of tokens so far and the share of the text that they are."""

WINDOW = 2**16
_OVERLAP = 2**11
_SHIFTS = 256  # In a run of one character, a window must start where a token does, and no token is longer than this.
_FEWEST_TOKENS = 8
_LATER_LINE_END = re.compile(r"[^\S\r\n]*+[\r\n]")


class _Window(NamedTuple):
    start: int
    end: int
    ids: list[int]
    starts_word: list[bool]

    def tokens(self, part: slice) -> tuple[list[int], list[bool]]:
        return self.ids[part], self.starts_word[part]


def encode_in_windows(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[tuple[list[int], int]]:
    """Consecutive runs of the text's tokens, each with about how many characters have been read by its end."""
    if not isinstance(tokenizer.model, tokenizers.models.BPE):
        yield tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids, len(text)
        return
    window, done = _encode(tokenizer, text, 0, WINDOW), 0
    while window.end < len(text):
        if seam := _seam(tokenizer, text, window):
            following, leave_at, enter_at = seam
            yield window.ids[done:leave_at], window.end - _OVERLAP // 2
            window, done = following, enter_at
        else:
            window = _encode(tokenizer, text, window.start, 2 * window.end - window.start)
    yield window.ids[done:], len(text)


def _seam(tokenizer: tokenizers.Tokenizer, text: str, window: _Window) -> tuple[_Window, int, int] | None:
    """The next window, and the index that one token has in this window and in that.

    The overlap is also tokenized alone. This window must end with its last three quarters, and the next must start
    with its first three. Its middle half is then in both, at the same place in the text.
    """
    for shift in range(_SHIFTS):
        overlap = _encode(tokenizer, text, window.end - _OVERLAP - shift, window.end)
        count, offset = len(overlap.ids), len(window.ids) - len(overlap.ids)
        tail, head = slice(count // 4 - count, None), slice(count - count // 4)
        if count >= _FEWEST_TOKENS and overlap.tokens(tail) == window.tokens(tail):
            following = _encode(tokenizer, text, overlap.start, overlap.start + WINDOW)
            agree = overlap.tokens(head) == following.tokens(head)
            return (following, offset + count // 2, count // 2) if agree else None
    return None


def _encode(tokenizer: tokenizers.Tokenizer, text: str, start: int, end: int) -> _Window:
    # Pre-tokenizers split a run of white space at its last line end, however far ahead that is.
    ahead = "\n" if _LATER_LINE_END.match(text, end) else ""
    [encoding] = tokenizer.encode_batch([text[start:end] + ahead], add_special_tokens=False)
    starts_word = [word != before for before, word in itertools.pairwise([None, *encoding.word_ids])]
    return _Window(start, end, encoding.ids, starts_word)
