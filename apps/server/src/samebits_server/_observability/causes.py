"""Says why a request was refused or has failed, with no text that its client chose.

An error's message may quote a value, a key or a path from the request, so none is passed on whole. A message begins
with the server's own words, and only an opening that is listed here is kept. A message that is not listed, or has been
reworded, therefore loses its detail, and never shows too much.
"""

import enum
import re

import attrs

from samebits_engine import ErrorKind, Finished, Request, Sampling

from .._errors import NO_ADAPTER, TOO_LONG, UPDATES_DISABLED, ApiError


class Kind(enum.StrEnum):
    """The dashboard has words and advice for each."""

    BAD_REQUEST = "bad_request"
    TOO_LONG = "too_long"
    NO_KEY = "no_key"
    FOREIGN_ORIGIN = "foreign_origin"
    UPDATES_DISABLED = "updates_disabled"
    NO_ADAPTER = "no_adapter"
    NO_ROUTE = "no_route"
    WRONG_METHOD = "wrong_method"
    STALLED = "stalled"
    MISMATCH = "mismatch"
    TOO_LARGE = "too_large"
    BUSY = "busy"
    CLIENT_LEFT = "client_left"
    SERVER_ERROR = "server_error"
    UNAVAILABLE = "unavailable"
    NOT_STORED = "not_stored"


@attrs.frozen
class Cause:
    kind: Kind
    status: int | None = None
    field: str | None = None
    """The part of the request that is at fault, as far as the API names it."""
    detail: str | None = None
    """The opening of the message."""


_KINDS = {
    401: Kind.NO_KEY,
    403: Kind.FOREIGN_ORIGIN,
    404: Kind.NO_ROUTE,
    405: Kind.WRONG_METHOD,
    408: Kind.STALLED,
    409: Kind.MISMATCH,
    413: Kind.TOO_LARGE,
    429: Kind.BUSY,
    499: Kind.CLIENT_LEFT,
    503: Kind.UNAVAILABLE,
}
_KINDS_BY_CODE: dict[str | None, Kind] = {
    TOO_LONG: Kind.TOO_LONG,
    NO_ADAPTER: Kind.NO_ADAPTER,
    UPDATES_DISABLED: Kind.UPDATES_DISABLED,
}
_ROUTES = frozenset(
    {
        *("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/messages/count_tokens"),
        *("/v1/models", "/tokenize", "/detokenize", "/tokenizer_info", "/flush_cache", "/handoff"),
        *("/", "/activity", "/health", "/metrics"),
        *("/inference/v1/generate", "/generate", "/reset_prefix_cache", "/abort_request", "/abort_requests"),
        *("/pause", "/resume", "/pause_generation", "/continue_generation"),
        *("/update_weights", "/update_weights_from_disk", "/update_weight_version"),
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/load_lora_adapter", "/unload_lora_adapter"),
        *("/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update", "/init_broadcaster"),
        *("/init_weights_update_group", "/update_weights_from_distributed", "/update_weights_from_tensor"),
        *("/version", "/is_paused", "/get_world_size", "/server_info", "/get_server_info", "/v1/loads"),
        *("/get_weight_version", "/weight_info", "/model_info", "/get_model_info", "/health_generate", "/liveness"),
        *("/v1/completions/render", "/v1/chat/completions/render", "/v1/messages/render", "/v1/responses/render"),
        *("/inference/v1/render_fingerprint", "/load", "/get_load"),
    }
)

# A path starts with a name that the server asked for. Deeper keys may be the client's own, as in `logit_bias.KEY`.
_INNER_KEYS = "arguments|content|effort|format|function|id|input_schema|json_schema|name|parameters|role|schema|text"
_INNER_KEYS += "|tool_calls|type|budget_tokens|include_usage|image_url|output|source|url"
_PATH = re.compile(rf"\w+(?:\[\d{{1,6}}]|\.(?:{_INNER_KEYS})(?![^.\[]))*")
# The engine's errors have no `param`, and start with the name of the field.
_ENGINE_FIELD = re.compile(rf"({'|'.join([*attrs.fields_dict(Sampling), *attrs.fields_dict(Request)])})(?:\[\d+])? ")

_EXCEPTION = r"[A-Z]\w*(?=: )"
_OPENINGS = (
    # A field's value.
    r"must be .*?(?=, not )",
    r"must be [\w ,]+(?:, but is missing)?$",
    r"must (?:not be empty|not hold an empty string|have at least one token)",
    r"is not supported; .*",
    r"is not (?:valid JSON|a token id|known)",
    r"is \d+, but the (?:limit is \d+(?:; --[a-z-]+ raises it)?|vocabulary has \d+ tokens)",
    r"is neither Lark with a rule `start` nor GBNF",
    r"cannot be (?:enforced|streamed|combined with [\w .]+)",
    r"refers to stored state, but nothing is stored here",
    r"holds no message|may only be text|must be 1, since a reply of this API has one choice",
    r"differs from the server's template|are not printed by this model's chat template",
    r"allows only tools that are not on offer",
    r"the model's chat template did not render this chat|this model has no chat template",
    # Images.
    r"'image' content is not supported: .*|this model reads only text, since .*",
    r"the image is (?:not a PNG.*|not valid base64|a damaged \w+ file)",
    r"the image is (?:larger than the limit of \d+ bytes|\d+ x \d+, .*)",
    r"the image was not fetched: (?:--allowed-media-domains does not name the host|the connection failed)",
    r"the image was not fetched: (?:this server|its URL|its host|it was|the request's) .*",
    r"takes no images, since it also changes the vision tower",
    r"a system prompt cannot hold an image|refers to an uploaded file|must have a placeholder for each image",
    # Limits.
    r"prompt is too long: \d+ (?:tokens|characters) > \d+ maximum",
    r"the (?:number|length|size) of [\w .,()\[\]]+ is \d+, but the limit is \d+(?:; --[a-z-]+ raises it)?",
    r"the reply (?:would have \d+|has grown to too many) tokens, counting .* --max-reply-tokens",
    r"this request and its reply need more than [\d.,]+ MiB of memory, [\w ]+; --request-memory raises it",
    r"the text of the tokens is longer than the limit of \d+ bytes",
    # The body.
    r"the request body (?:is not valid JSON|must be a JSON object)",
    r"the request body (?:is larger|nests deeper) than the limit of \d+ (?:bytes|levels)",
    r"the request body comes at less than \d+ bytes a second",
    r"the request body has more fractions and digits of huge integers than \d+",
    r"no more of the request body has come for [\d.]+ s",
    r"the client left before it had sent its whole request",
    # Weights and adapters.
    r"nothing was changed(?=: )|there is no folder or file on the server|weights cannot be sent over NCCL",
    r"the server is paused|a browser must call this route with POST",
    # Failures.
    rf"the (?:step failed|constraint failed|engine stopped): {_EXCEPTION}",
    r"the engine (?:stopped|is closed)|the model's logits are not finite|no token is allowed here",
    r"the prefix was not stored, for the reason \w+",
    r"internal error \(\w+\)",
)
_OPENING = re.compile("|".join(_OPENINGS))
# These messages quote the request before they give their cause, or have figures that would keep equal refusals apart.
_PARAPHRASES = {
    "content is not supported: this model reads only text": "holds content other than text",
    "but token ids are from": "holds a token id that is not in the vocabulary",
    "but no such tool is on offer": "asks for a tool that is not on offer",
    "the schema could not be followed": "the output's schema could not be followed",
    "is loaded already": "an adapter of that name is loaded already",
    "the queue is full": "the queue is full; --max-queued enlarges it",
    "other requests hold": "other requests hold the memory for prompts and replies; --request-memory enlarges it",
    "request bodies of this size are being read": "too many large request bodies are being read at once",
}
_SEARCHED_CHARACTERS = 1_000


def known_route(path: str) -> str | None:
    """None for any other path, which is the client's text."""
    return path if path in _ROUTES else None


def cause_of(error: ApiError) -> Cause:
    other = Kind.SERVER_ERROR if error.status >= 500 else Kind.BAD_REQUEST
    kind = _KINDS_BY_CODE.get(error.code) or _KINDS.get(error.status, other)
    message, field = str(error).removeprefix("generation failed: "), None
    if error.param and (path := _PATH.match(error.param)):
        field = path[0]
        if message.startswith(error.param):
            message = message.removeprefix(error.param).removeprefix(":").lstrip()
    elif kind is Kind.BAD_REQUEST and (named := _ENGINE_FIELD.match(message)):
        field, message = named[1], message[named.end() :]
    return Cause(kind, error.status, field, _detail(message))


def cause_of_prefill(finished: Finished) -> Cause:
    if finished.error_kind is None:  # A pause has ended it.
        return Cause(Kind.UNAVAILABLE)
    kind = Kind.NOT_STORED if finished.error_kind is ErrorKind.NOT_STORED else Kind.SERVER_ERROR
    return Cause(kind, detail=_detail(finished.error or ""))


def _detail(message: str) -> str | None:
    message = message[:_SEARCHED_CHARACTERS]
    if opening := _OPENING.match(message):
        return opening[0]
    return next((words for phrase, words in _PARAPHRASES.items() if phrase in message), None)
