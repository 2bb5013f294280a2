"""Why a request is refused."""

import reprlib


class RequestError(ValueError):
    """A request cannot be served; the message names the cause. Other requests are unaffected."""


class PromptTooLongError(RequestError):
    """The prompt leaves no room in the context."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"the prompt has {tokens} tokens, but the context holds {limit}, the output included")
        self.tokens = tokens
        self.limit = limit


class UnknownAdapterError(RequestError):
    """No adapter of this name is loaded."""

    def __init__(self, name: str) -> None:
        super().__init__(f"no adapter named {reprlib.repr(name)} is loaded")
        self.name = name
