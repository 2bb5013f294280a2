"""Stops tokenizing a prompt as soon as it is known to be too long, or its client has left."""

import attrs

from .._errors import TOO_LONG, ApiError, prompt_too_long
from .._http.workers import check_client
from .._limits import PROMPT_TOKENS


@attrs.define
class PromptLimit:
    """The limits on the prompts of one request, which are tokenized one after another."""

    context: int | None
    """None if a prompt need not fit: it is only counted, or will be truncated."""
    _earlier_tokens: int = 0

    def progress(self, tokens: int, share: float) -> None:
        """`tokens` have been found in this share of a prompt's text."""
        check_client()
        whole = round(tokens / share) if share else tokens
        if self.context is not None and tokens > self.context:
            raise prompt_too_long(whole, self.context, estimated=share < 1)
        if self._earlier_tokens + tokens > PROMPT_TOKENS:
            message = f"prompt is too long: {self._earlier_tokens + whole} tokens > {PROMPT_TOKENS} maximum"
            raise ApiError(f"{message}, for all prompts of a request before truncation", code=TOO_LONG)

    def add(self, tokens: int) -> None:
        """Count a whole prompt."""
        self.progress(tokens, 1)
        self._earlier_tokens += tokens
