"""The library's errors: a request that cannot be served, and a model that cannot be loaded."""


class ChatError(ValueError):
    """A bad request. `field` is the path of the offending value, if there is one, and starts the message."""

    def __init__(self, problem: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field


class ImageError(ChatError):
    """A request has an image, but the converter was not told to take images, or the template prints none."""


class LoadError(Exception):
    """A model's tokenizer or template is missing or unreadable."""
