"""No field, item, part or tool type that the installed SDKs define is dropped in silence.

Each is added to a small request. That must change what the server would do, or be refused, or be logged.
Nothing is generated: the requests are only parsed.
"""

import collections.abc
import re
import types
import typing

import attrs
import pytest
import typing_extensions
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from samebits_chat_templates import ChatError, Field
from samebits_engine import RequestError
from samebits_server._apis.app import _HANDLERS
from samebits_server._apis.ignored_fields import IgnoredFieldLog
from samebits_server._errors import ApiError

USER = {"role": "user", "content": "Hello"}
COMMON = {"seed": 0, "max_tokens": 9}
CHAT_TOOLS = [{"type": "function", "function": {"name": name}} for name in ("a", "b")]
MESSAGES = COMMON | {"messages": [USER, USER], "tools": [{"name": "a"}, {"name": "b"}]}
RESPONSES_TOOLS = [{"type": "function", "name": name} for name in ("a", "c")]
RESPONSES_TOOLS += [{"type": "function", "name": "b", "defer_loading": True}]
RESPONSES_TOOLS += [{"type": "namespace", "name": "b", "tools": [RESPONSES_TOOLS[0], RESPONSES_TOOLS[2]]}]
APIS = {
    "completions": (
        "/v1/completions",
        completion_create_params.CompletionCreateParamsStreaming,
        COMMON | {"prompt": "a"},
    ),
    "chat": (
        "/v1/chat/completions",
        chat_create_params.CompletionCreateParamsStreaming,
        COMMON | {"messages": [USER, USER], "tools": CHAT_TOOLS},
    ),
    "responses": (
        "/v1/responses",
        response_create_params.ResponseCreateParamsStreaming,
        {"seed": 0, "input": [USER, USER], "tools": RESPONSES_TOOLS},
    ),
    "messages": ("/v1/messages", message_create_params.MessageCreateParamsStreaming, MESSAGES),
    "beta messages": ("/v1/messages", beta_message_create_params.MessageCreateParamsStreaming, MESSAGES),
}
# What cannot bear on an answer, as patterns of paths.
NO_BEARING = [
    # Accounts, speed and storage.
    r"(model|user|metadata|safety_identifier|user_profile_id|workspace_id|billing_policy|betas)\b.*",
    r"(service_tier|speed|inference_geo|prediction|store|storage_routing)\b.*",
    r"stream_options(\.include_obfuscation)?|.*\.eager_input_streaming",
    # Hints for a cache.
    r"prompt_cache_(key|retention|options|options\.mode|options\.ttl)|.*(cache_control|prompt_cache_breakpoint)\b.*",
    # Labels on what the server once returned. Thinking with text needs no signature.
    r"input\[]\.(id|name|namespace|phase|status)|.*\.(annotations|logprobs)\[].*|messages\[]\.content\[]\.signature",
    # Ways to ask for the default.
    r".*format \(text\)|tool_choice \(auto\)|thread \(create\)|function_call|modalities\[]",
    # A schema is always enforced, no hosted tool is ever called, and a tool that is announced is no longer deferred.
    r"(response_format\.json_schema|.*text\.format)\.(name|strict)|max_tool_calls|input\[]\.tools.*\.defer_loading",
]
DELIBERATE = re.compile("not supported|stored|must be one of|may only|cannot|not on offer|no such tool|not defined")
SAMPLES = {str: ["a", "b"], int: [2, 3], float: [0.5, 0.25], bool: [True, False]}
SAMPLES_BY_KEY = {
    "arguments": ['{"a": 1}', '{"b": 2}'],
    "logit_bias": [{"1": 2}],
    "budget_tokens": [2, 3],
    "schema": [{"type": "string"}, {"type": "integer"}],
    "tools": [{"type": "function", "name": "a", "function": {"name": "a"}}],
    "definition": ['start: "a"', 'start: "b"'],
}


def alternatives(hint):
    """The members of a union, without None and the classes of replies, which mirror those of requests."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return [member for argument in typing.get_args(hint) for member in alternatives(argument)]
    is_reply = hasattr(hint, "model_fields")
    return [] if hint is type(None) or is_reply else [hint]


def item_type(hint):
    origin = typing.get_origin(hint)
    is_list = origin is not None and origin is not typing.Literal and not issubclass(origin, collections.abc.Mapping)
    return typing.get_args(hint)[0] if is_list else None


def required_keys(hint):
    hints = typing_extensions.get_type_hints(hint, include_extras=True)
    return [key for key, inner in hints.items() if key in ("type", "schema") or "Required[" in str(inner)[:30]]


def samples(hint, key):
    """Values of a type that is no union. An object has only its required keys."""
    if typing_extensions.is_typeddict(hint):
        hints = typing_extensions.get_type_hints(hint)
        return [{name: samples(alternatives(hints[name])[0], name)[0] for name in required_keys(hint)}]
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    if (item := item_type(hint)) is not None:
        return [[sample] for sample in samples(alternatives(item)[0], key)]
    return SAMPLES_BY_KEY.get(key) or SAMPLES.get(hint) or [{"title": "a"}, {"title": "b"}]


@attrs.define
class Walk:
    route: str
    service: object
    caplog: object
    silent: set = attrs.field(factory=set)
    visited: set = attrs.field(factory=set)

    def outcome(self, body):
        """All that the handler has made of the request, and the names that were logged; or the refusal."""
        fields = Field(body)
        try:
            handler = _HANDLERS[self.route](self.service, fields)
        except (ApiError, ChatError, RequestError) as error:
            return str(error), []
        self.caplog.clear()
        IgnoredFieldLog().report(self.route, fields)
        request = handler.request
        engine_requests = [attrs.evolve(each, constraint=None) for each in request.engine_requests]
        options = {name: value for name, value in vars(handler).items() if isinstance(value, bool | tuple | list)}
        chat = request.conversation and request.conversation[0]
        constraint = request.engine_requests[0].constraint
        budget = [argument for argument in getattr(constraint, "args", ()) if isinstance(argument, int)]
        state = (engine_requests, request.stop, chat, options, handler.logprobs, constraint is None, budget)
        return state, re.findall(r"'(.*?)(?: of type [^']*)?'", self.caplog.text)

    def visit_object(self, hint, value, path, build):
        """Whether any key has an effect. `build` makes a request that has the given value at `path`."""
        effects = [
            self.visit(
                inner, f"{path}.{key}".lstrip("."), lambda new, key=key: build(value | {key: new}), value.get(key)
            )
            for key, inner in typing_extensions.get_type_hints(hint).items()
            if key != "type"
        ]
        return any(effects)

    def visit(self, hint, path, build, present):
        """Try each member of a union in place of `present`."""
        before = self.outcome(build(present))[0]
        return any([self.visit_member(member, path, build, present, before) for member in alternatives(hint)])  # noqa: C419

    def visit_member(self, hint, path, build, present, before):
        if (item := item_type(hint)) is not None:
            # It goes before the last item of the request's own lists, since media are refused in the last message.
            others = present if path in ("messages", "input", "tools") else []
            return self.visit(item, f"{path}[]", lambda new: build([*others[:-1], *listed(new), *others[-1:]]), None)
        values = samples(hint, path.rpartition(".")[2].removesuffix("[]"))
        is_object = typing_extensions.is_typeddict(hint)
        label = f"{path} ({values[0]['type']})" if is_object and "type" in values[0] else path
        self.visited.add(label)
        outcomes = [self.outcome(build(value)) for value in values]
        if any(re.match(rf"{re.escape(name)}($|[.\[])", path) for _, logged in outcomes for name in logged):
            return True
        refusals = [state for state, _ in outcomes if isinstance(state, str) and DELIBERATE.search(state)]
        if len(refusals) == len(values) or (refusals and not is_object):
            return True
        effect = any(state != before and not isinstance(state, str) for state, _ in outcomes)
        if is_object and path.count(".") < 5:
            effect |= self.visit_object(hint, values[0], path, build)
        if not effect and values != [present]:
            self.silent.add(label)
        return effect


def listed(value):
    return [] if value is None else [value]


def silent_fields(api, server, caplog):
    route, parameters, body = APIS[api]
    walk = Walk(route, server.service, caplog)
    walk.visit_object(parameters, body, "", lambda request: request)
    assert len(walk.visited) > 20
    return [label for label in sorted(walk.silent) if not re.fullmatch("|".join(NO_BEARING), label)]


@pytest.mark.parametrize("api", APIS)
def test_everything_that_an_sdk_can_send_is_honoured_refused_or_logged(api, server, caplog):
    assert silent_fields(api, server, caplog) == []


def test_a_field_that_is_read_and_then_dropped_is_found(server, caplog, monkeypatch):
    monkeypatch.setattr("samebits_server._generation.service.read_stop_strings", lambda field: ())
    assert silent_fields("completions", server, caplog) == ["stop", "stop[]"]
