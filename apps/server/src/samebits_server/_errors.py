"""Failures that a user can mend. Each message names its cause, and none is shown with a traceback."""

TOO_LONG = "context_length_exceeded"
DEAD_END = "the schema could not be followed:"


class CommandError(Exception):
    """A command cannot go on."""


class ApiError(Exception):
    """A request is refused, or has failed. Each API words it in its own shape."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
