"""Errors that are shown to the user. Each message names its cause, and none comes with a traceback."""

TOO_LONG = "context_length_exceeded"


class CommandError(Exception):
    """Ends a command with a one-line message and exit status 1."""


class ApiError(Exception):
    """A request was refused or has failed. Each API renders it in its own error format."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
