"""The incremental detokenizer, with stop strings.

Returned text is final. An incomplete UTF-8 character, and text that may be the start of a stop string, are held back.
"""

import codecs
from collections.abc import Sequence

from .._stop_strings import StopStrings
from .._syntax import MARKERS, PYTHON_CALLS_CLOSE, PYTHON_CALLS_OPEN
from .tokenizer import Tokenizer


class Detokenizer:
    """Detokenizes one reply. `skip_special` drops special tokens, except the tags that `OutputParser` reads.

    Stop strings are looked for only after the first `min_tokens` tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        skip_special: bool = True,
        include_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        self._stops = StopStrings(stop, include=include_stop)
        parsed = {tokenizer.added_tokens.get(marker) for marker in (*MARKERS, PYTHON_CALLS_OPEN, PYTHON_CALLS_CLOSE)}
        self._skipped = tokenizer.special_ids - parsed if skip_special else frozenset()
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._tokens_until_stops = min_tokens
        self.stopped: str | None = None
        """The stop string that ended the text."""

    def push(self, token_id: int) -> str:
        self._tokens_until_stops -= 1
        self._stops.enabled = self._tokens_until_stops < 0
        if token_id in self._skipped:
            return ""
        return self._release(self._decoder.decode(self._tokenizer.token_bytes(token_id)), final=False)

    def finish(self) -> str:
        return self._release(self._decoder.decode(b"", final=True), final=True)

    def _release(self, new: str, *, final: bool) -> str:
        if self.stopped is not None:
            return ""
        text = self._held + new
        safe = self._stops.safe_length(text, final=final)
        self._held, self.stopped = text[safe:], self._stops.found
        return text[:safe]
