"""Makes text encodable as UTF-8. JSON can spell a lone surrogate, and clients produce them by truncating strings."""


def replace_surrogates(text: str) -> str:
    """The text with each lone surrogate replaced by U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text
