"""The limits on a request. Each is well above what agents send; docs/api.md lists them."""

from ._errors import ApiError

BODY_BYTES = 32 * 2**20
JSON_DEPTH = 100
JSON_BRACKETS = 1_000_000
TEXT_CHARACTERS = 4_000_000
MESSAGES = 20_000
TOOLS = 2_000
CHOICES = 1_024
STOP_STRINGS = 64
STOP_CHARACTERS = 1_024
TOP_LOGPROBS = 20
DETOKENIZED_TOKENS = 2**20
BIASES = 100_000
SCHEMA_BYTES = 2**20
GRAMMAR_CHARACTERS = 2**16
REGEX_CHARACTERS = 2**13
BAD_WORDS = 1_024
BAD_WORD_CHARACTERS = 128
QUEUE = 4_096
STALL_SECONDS = 60


def check_limit(what: str, count: int, limit: int, *, param: str | None = None) -> None:
    if count > limit:
        raise ApiError(f"{what} is {count}, but the limit is {limit}", param=param)
