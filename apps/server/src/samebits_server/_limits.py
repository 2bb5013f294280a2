"""The limits on requests. Each is well above what agents send; docs/api.md lists them."""

from ._errors import ApiError

BODY_BYTES = 32 * 2**20
BODY_CLASSES = (2**13, 2**16, 2**19, 2**22, BODY_BYTES)
"""The largest body of each class. A class has its own workers, and its own limit on bodies in flight."""
BODY_SHARES = (1, 1, 1 / 16, 1 / 32, 1 / 64)
"""That limit, as a share of `REQUEST_MEMORY`."""
SLOWEST_BODY_RATE = 2**14
REQUEST_MEMORY = 4 * 2**30
JSON_DEPTH = 100
JSON_BRACKETS = 1_000_000
JSON_COMMAS = 2_500_000
JSON_STRINGS = 500_000
JSON_FRACTIONS = 200_000
TEXT_CHARACTERS = 4_000_000
PROMPT_TOKENS = 2**22
REPLY_TOKENS = 2**22
REPEATED_TOKENS = 2**25
ECHOED_BYTES = 8 * 2**20
SALT_CHARACTERS = 4_096
HANDOFF_ITEMS = 1_024
HANDOFF_BODY_BYTES = 160 * 2**20
"""It holds the token ids of any request, and in base64 the files of its body and `FETCHED_BYTES` more."""
MESSAGES = 20_000
TOOLS = 2_000
CHOICES = 1_024
STOP_STRINGS = 64
STOP_CHARACTERS = 1_024
TOP_LOGPROBS = 100
DETOKENIZED_TOKENS = 2**20
DETOKENIZED_BYTES = 16 * 2**20
BIASES = 100_000
SCHEMA_BYTES = 2**20
GRAMMAR_CHARACTERS = 2**16
REGEX_CHARACTERS = 2**13
BAD_WORDS = 1_024
BAD_WORD_CHARACTERS = 128
IMAGES = 999
BATCH_IMAGES = 4_096
IMAGE_BYTES = 20 * 2**20
IMAGE_PIXELS = 2**26
REQUEST_PIXELS = 2**32
DECODED_SHARE = 1 / 16
"""The size of the cache of decoded images, as a share of `REQUEST_MEMORY`."""
SEGMENTS_SHARE = 1 / 32
"""The same for the tokens of recent chats' messages."""
FETCHED_BYTES = 64 * 2**20
FETCH_SECONDS = 30
FETCH_REDIRECTS = 5
QUEUE = 4_096
NAME_CHARACTERS = 1_024
"""Of an adapter, a version of the weights, or a request's id that its reply repeats."""
CONTROL_BODY_BYTES = 2**16
CONTROL_QUEUE = 256
WAITING_PAUSES = 16
STALL_SECONDS = 60


def check_limit(what: str, count: int, limit: int, *, param: str | None = None) -> None:
    if count > limit:
        raise ApiError(f"{what} is {count}, but the limit is {limit}", param=param)
