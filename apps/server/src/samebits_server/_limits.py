"""The stated limits of a request. Each is well above what agents send; docs/api.md lists them."""

from ._errors import ApiError

BODY_BYTES = 32 * 2**20
JSON_DEPTH = 100
TEXT_CHARACTERS = 4_000_000
MESSAGES = 20_000
TOOLS = 2_000
CHOICES = 1_024
STOP_STRINGS = 64
STOP_CHARACTERS = 1_024
TOP_LOGPROBS = 20
SCHEMA_BYTES = 2**20


def check_limit(what: str, count: int, limit: int, *, param: str | None = None) -> None:
    if count > limit:
        raise ApiError(f"{what} is {count}, but the limit is {limit}", param=param)
