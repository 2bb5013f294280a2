"""What constraints need to know about a tokenizer's vocabulary. It depends on no model, and is built once."""

from collections.abc import Mapping, Sequence

import llguidance

from samebits_chat_templates import ChatTemplate, Tokenizer

from ..._heap import release_freed_memory
from .arguments import FUNCTION_OPEN

# An optimisation: where a grammar allows all of a slice, llguidance allows its tokens without testing each.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,30}', r'[^"\\\x00-\x1F\x7F]+']
ADDED_MARK = b"\xff"


class TokenIndex:
    def __init__(self, template: ChatTemplate) -> None:
        self.tokenizer = tokenizer = template.tokenizer
        self._added = frozenset(tokenizer.added_tokens.values())
        spellings = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.end = len(spellings)
        """The token that ends a grammar. It stands for all of the model's end tokens."""
        adapter = _TokenizerAdapter(tokenizer, spellings)
        self.byte_tokens: Mapping[int, int] = adapter.byte_tokens
        self.llguidance = llguidance.LLTokenizer(llguidance.TokenizerWrapper(adapter), slices=_SLICES)
        self.continuations = {token: text for token, text in enumerate(spellings) if b"\x80" <= text < b"\xc0"}
        """The tokens that start inside a UTF-8 character."""
        tags = [tag.encode() for tag in (template.syntax.call_open, FUNCTION_OPEN) if tag not in tokenizer.added_tokens]
        self.overshooting = {tag: self._overshooting(tag, spellings) for tag in tags}
        """For each tag that opens a call and has no token, and each start of it: the tokens that run past its end."""
        del spellings, adapter.tokens[:]
        release_freed_memory()

    def spelling(self, token: int) -> bytes:
        """The token's bytes. Those of an added token are marked, so that no ordinary tokens spell the same."""
        text = self.tokenizer.token_bytes(token)
        return ADDED_MARK + text if token in self._added else text.replace(ADDED_MARK, b"\xfe")

    def tag(self, text: str) -> bytes:
        """The spelling of a tag such as `</think>`."""
        return (ADDED_MARK if text in self.tokenizer.added_tokens else b"") + text.encode()

    def _overshooting(self, tag: bytes, spellings: Sequence[bytes]) -> dict[bytes, list[int]]:
        last = tag[-1]
        candidates = [token for token, text in enumerate(spellings) if last in text and token not in self._added]
        found = {
            tag[:cut]: [t for t in candidates if spellings[t].startswith(tag[cut:]) and spellings[t] != tag[cut:]]
            for cut in range(1, len(tag))
        }
        return {start: tokens for start, tokens in found.items() if tokens}


class _TokenizerAdapter:
    """A vocabulary as llguidance reads it. Given `tokenizer.json` instead, it would build a second tokenizer."""

    def __init__(self, tokenizer: Tokenizer, spellings: Sequence[bytes]) -> None:
        self.tokens = [*spellings, b"<end of the grammar>"]
        self.bos_token_id = None
        self.eos_token_id = len(spellings)
        self.special_token_ids = [*tokenizer.added_tokens.values(), self.eos_token_id]
        self._tokenizer = tokenizer
        self._added = frozenset(tokenizer.added_tokens.values())
        self.byte_tokens = {
            text[0]: token for token, text in enumerate(spellings) if len(text) == 1 and token not in self._added
        }

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that a grammar forces. Text that does not round-trip is encoded byte by byte."""
        tokens = self._tokenizer.encode(text.decode(), add_special_tokens=False)
        is_plain = self._added.isdisjoint(tokens) and b"".join(map(self._tokenizer.token_bytes, tokens)) == text
        return tokens if is_plain else [self.byte_tokens[byte] for byte in text]
