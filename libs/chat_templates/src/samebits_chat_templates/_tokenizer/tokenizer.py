"""The tokenizer for raw text, in which added tokens are recognised.

Encoding releases the GIL. Unused ids and those beyond the vocabulary, which a padded embedding can produce, decode to
nothing.
"""

import re
from collections.abc import Iterable, Mapping

import tokenizers

from .._surrogates import replace_surrogates
from .windows import WINDOW, Progress, encode_in_windows

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(
        self, tokenizer: tokenizers.Tokenizer, eos_token: str | None = None, unused_ids: Iterable[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._added_bytes: dict[int, bytes] = {token_id: token.content.encode() for token_id, token in added.items()}
        self._added_bytes |= dict.fromkeys(unused_ids, b"")
        self._is_byte_level = tokenizer.decoder is not None and tokenizer.decoder.decode(["aĠb"]) == "a b"
        self._alphabet = _ByteLevelAlphabet()
        self.added_tokens: Mapping[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.eos_id: int | None = tokenizer.token_to_id(eos_token) if eos_token else None
        self.size: int = max(tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)

    @property
    def json(self) -> str:
        """The tokenizer in the format of `tokenizer.json`."""
        return str(self._tokenizer.to_str())

    def encode(self, text: str, *, add_special_tokens: bool = True, progress: Progress | None = None) -> list[int]:
        """`progress` is as in `ChatTemplate.render`."""
        text = replace_surrogates(text)
        if len(text) <= WINDOW:
            # Only the batch methods of `tokenizers` release the GIL.
            [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return list(encoding.ids)
        token_ids, closing = self._tokens_around_text() if add_special_tokens else ([], [])
        for run, read in encode_in_windows(self._tokenizer, text):
            token_ids += run
            if progress and read < len(text):
                progress(len(token_ids), read / len(text))
        token_ids += closing
        return token_ids

    def _tokens_around_text(self) -> tuple[list[int], list[int]]:
        """What `add_special_tokens` puts before and after a text, such as the BOS."""
        sample = self._tokenizer.encode("a")
        own = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
        return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])

    def decode(self, token_ids: Iterable[int], *, skip_special: bool = False) -> str:
        skipped = self.special_ids if skip_special else frozenset()
        pieces = (self.token_bytes(token_id) for token_id in token_ids if token_id not in skipped)
        return b"".join(pieces).decode(errors="replace")

    def piece(self, token_id: int) -> str:
        """The token as the vocabulary spells it, such as `Ġworld`."""
        return (self._tokenizer.id_to_token(token_id) or "") if 0 <= token_id < self.size else ""

    def token_bytes(self, token_id: int) -> bytes:
        """The token's bytes, which may be only part of a UTF-8 character."""
        if token_id in self._added_bytes:
            return self._added_bytes[token_id]
        piece = self.piece(token_id)
        if self._is_byte_level:
            return piece.translate(self._alphabet).encode("latin-1")
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()


class _ByteLevelAlphabet(dict[int, str]):
    """GPT-2's byte alphabet: a printable byte stands for itself, and the others map to U+0100 onwards.

    It is a table for `str.translate`, with bytes as Latin-1 letters. Any other character stands for its UTF-8.
    """

    def __init__(self) -> None:
        visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
        others = [byte for byte in range(256) if byte not in visible]
        super().__init__(
            {code: chr(byte) for code, byte in [*zip(visible, visible, strict=True), *enumerate(others, 256)]}
        )

    def __missing__(self, code: int) -> str:
        return chr(code).encode().decode("latin-1")
