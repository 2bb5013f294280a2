"""The incremental detokenizer, with stop strings.

Returned text is final. An incomplete UTF-8 character, and text that may be the start of a stop string, are held back.
The first stop string to be completed ends the text, wherever the token boundaries fall.
"""

import codecs
from collections.abc import Sequence

from .._errors import ChatError
from .._prefixes import partial_marker_start
from .._syntax import CALL_CLOSE, CALL_OPEN, REASONING_CLOSE, REASONING_OPEN
from .tokenizer import Tokenizer

_PARSED_MARKERS = (REASONING_OPEN, REASONING_CLOSE, CALL_OPEN, CALL_CLOSE)


class Detokenizer:
    """Detokenizes one reply. `skip_special` drops special tokens, except the tags that `OutputParser` reads."""

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), *, skip_special: bool = True, include_stop: bool = False
    ) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if "" in self._stops:
            raise ChatError("a stop string must not be empty", "stop")
        parsed = {tokenizer.added_tokens.get(marker) for marker in _PARSED_MARKERS}
        self._skipped = tokenizer.special_ids - parsed if skip_special else frozenset()
        self._tokenizer = tokenizer
        self._include_stop = include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped: str | None = None
        """The stop string that ended the text."""

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        return self._release(self._decoder.decode(self._tokenizer.token_bytes(token_id)), final=False)

    def finish(self) -> str:
        return self._release(self._decoder.decode(b"", final=True), final=True)

    def _release(self, new: str, *, final: bool) -> str:
        if self.stopped is not None:
            return ""
        text = self._held + new
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start, self.stopped = min(matches)
            return text[: end if self._include_stop else start]
        safe = len(text) if final else partial_marker_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]
