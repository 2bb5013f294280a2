"""Errors that are shown to the user. Each message names its cause, and none comes with a traceback."""

import sys

TOO_LONG = "context_length_exceeded"
NO_ADAPTER = "model_not_found"
UPDATES_DISABLED = "weight_updates_disabled"


class CommandError(Exception):
    """Ends a command with a one-line message and exit status 1."""

    def show(self) -> None:
        print(f"samebits: error: {self}", file=sys.stderr, flush=True)


class ApiError(Exception):
    """A request was refused or has failed. Each API renders it in its own error format."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def busy(cause: str) -> ApiError:
    """The same request may succeed later."""
    return ApiError(cause, status=429, code="rate_limit_exceeded")


def prompt_too_long(tokens: int, context: int, *, estimated: bool = False) -> ApiError:
    """Agents compact their history when they see this code or these two phrases, so keep the wording."""
    return ApiError(
        f"prompt is too long: {tokens} tokens > {context - 1} maximum. "
        f"This model's maximum context length is {context} tokens, the output included."
        + (" The prompt's length is estimated from its beginning." if estimated else ""),
        code=TOO_LONG,
    )
