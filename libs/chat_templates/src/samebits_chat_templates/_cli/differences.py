"""Shows a token sequence around the position where it diverges from another."""

from collections.abc import Sequence

from .._tokenizer.tokenizer import Tokenizer

_BEFORE, _AFTER = 12, 16


def around(token_ids: Sequence[int], position: int, tokenizer: Tokenizer | None) -> str:
    """The tokens on both sides of the position, decoded where there is a tokenizer."""
    sides = token_ids[max(0, position - _BEFORE) : position], token_ids[position : position + _AFTER]
    return " | ".join(repr(tokenizer.decode(side) if tokenizer else side) for side in sides)
