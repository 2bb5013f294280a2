"""Logs the parts of a request that have no effect, once for each route.

No list says which fields are known: a field is ignored if nothing has read it. Only those that cannot bear on an
answer are listed here, and they are not logged.
"""

import logging
import threading

from samebits_chat_templates import Field

_log = logging.getLogger("samebits.ignored")

_REMEMBERED = 4_096
_NAMES_IN_A_LINE = 32
_NAME_CHARACTERS = 100

_HARMLESS_PATHS = frozenset(
    {
        # Names, accounts and tracing.
        *("model", "user", "metadata", "client_metadata", "safety_identifier", "request_id", "session_id", "rid"),
        *("user_profile_id", "workspace_id", "billing_policy", "anthropic_version", "anthropic_beta", "betas"),
        # Where and how fast a reply is computed, and whether it is kept.
        *("service_tier", "speed", "inference_geo", "prediction", "store", "storage_routing"),
        *("stream_options.include_obfuscation", "tools[].eager_input_streaming"),
        # Trainers send these to routes that always behave so.
        *("sampling_params.output_kind", "sampling_params.detokenize", "sampling_params.spaces_between_special_tokens"),
        # Every prompt is cached.
        *("cache_control", "prompt_cache_key", "prompt_cache_retention"),
        *("prompt_cache_options.mode", "prompt_cache_options.ttl"),
        # An output schema is always enforced.
        *("response_format.json_schema.name", "response_format.json_schema.strict"),
        *("text.format.name", "text.format.strict"),
        # It limits the calls of hosted tools, and there are none.
        "max_tool_calls",
        # Labels of items. A result is matched to its call by id, not by name.
        *("input[].name", "input[].namespace", "input[].status", "input[].phase"),
    }
)
_ALWAYS_TRUE = ("separate_reasoning", "stream_reasoning")
"""SGLang's switches, which routers add to every chat. They are logged only if they are switched off."""
# Labels and notes on messages, items and parts, at any depth.
_HARMLESS_KEYS = frozenset(
    {
        *("type", "id", "index", "role", "annotations", "logprobs", "parsed", "parsed_arguments"),
        *("cache_control", "prompt_cache_breakpoint", "internal_chat_message_metadata_passthrough"),
    }
)


class IgnoredFieldLog:
    """Thread-safe. When its memory is full it forgets the oldest name, so that no client can silence it."""

    def __init__(self) -> None:
        self._logged: dict[tuple[str, str], None] = {}
        self._lock = threading.Lock()

    def report(self, route: str, body: Field) -> None:
        """Call this once all of the request has been read."""
        names = dict.fromkeys(path[:_NAME_CHARACTERS] for path in body.unread() if not _harmless(path))
        for switch in _ALWAYS_TRUE:
            if switch in names and body[switch].value is True:
                del names[switch]
        with self._lock:
            new = [name for name in names if (route, name) not in self._logged]
            for name in new[:_NAMES_IN_A_LINE]:
                self._logged[route, name] = None
            while len(self._logged) > _REMEMBERED:
                del self._logged[next(iter(self._logged))]
        if new:
            listed = ", ".join(map(ascii, new[:_NAMES_IN_A_LINE]))
            rest = f" and {len(new) - _NAMES_IN_A_LINE} more" if len(new) > _NAMES_IN_A_LINE else ""
            _log.warning("%s ignores %s%s (each is logged once)", route, listed, rest)


def _harmless(path: str) -> bool:
    parent, _, key = path.rpartition(".")
    return path in _HARMLESS_PATHS or (bool(parent) and key in _HARMLESS_KEYS)
