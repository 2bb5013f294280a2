"""Writes tool calls as models do, and gathers what a parser makes of a reply."""

import json

from samebits_chat_templates import CallArguments, CallStart, TextDelta


def xml(name="edit", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def as_json(name="edit", **values):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': values}, ensure_ascii=False)}\n</tool_call>"


def spelled(tokenizer, text):
    """In ordinary tokens, one for each letter."""
    return [token for letter in text for token in tokenizer.encode(letter)]


def collect(parser, pieces, **ending):
    """The reply's parts in order: ("reasoning", text), ("text", text) or (name, arguments).

    A call that must not be run is ("unfinished", arguments), or ("malformed", the model's text).
    """
    parts, calls = [], 0
    for delta in [*(delta for piece in pieces for delta in parser.push(piece)), *parser.finish(**ending)]:
        if isinstance(delta, CallStart):
            assert delta.index == calls
            parts.append([CallArguments, delta.name, []])
            calls += 1
            continue
        assert delta.text
        if isinstance(delta, CallArguments):
            assert (delta.index, parts[-1][0]) == (calls - 1, CallArguments)
        elif not parts or parts[-1][0] is not type(delta):
            parts.append([type(delta), "text" if isinstance(delta, TextDelta) else "reasoning", []])
        parts[-1][2].append(delta.text)
        if isinstance(delta, CallArguments) and delta.cut_short:
            assert isinstance(json.loads("".join(parts[-1][2]), strict=False), dict)
            parts[-1][:] = (
                (None, "malformed", [delta.malformed])
                if delta.malformed
                else (CallArguments, "unfinished", parts[-1][2])
            )
    texts = [(kind, label, "".join(pieces)) for kind, label, pieces in parts]
    return [(label, json.loads(text, strict=False) if kind is CallArguments else text) for kind, label, text in texts]


_SCHEMA = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}, "list": {"type": "array"}}}
LONG_REPLY_CHAT = {
    "messages": [{"role": "user", "content": "Go."}],
    "tools": [{"function": {"name": "f", "parameters": _SCHEMA}}],
}
# Replies of about n parts, in the shapes that could make a parser look back or ahead again and again.
LONG_REPLIES = {
    "prose": lambda n: xml("f", a="A line of the file.\n" * n),
    "one line": lambda n: xml("f", a="no line end at all, " * n),
    "white space": lambda n: " \n" * 10 * n + xml("f", a=" \n" * 10 * n),
    "array": lambda n: xml("f", list=list(range(1000, 1000 + 3 * n))),
    "closing tags": lambda n: xml("f", a="x\n</parameter>\n</function>\n" * n),
    "opening tags": lambda n: xml("f", a="x <parameter=b>\n" * n),
    "examples": lambda n: xml("f", a=xml("f", b="y") * n),
    "unclosed examples": lambda n: xml("f", a="<function=g>\n<parameter=b>\n") * n,
    "missing closing tags": lambda n: xml("f", a="x\n<parameter=b>\ny\n</parameter>\n<parameter=a>\n" * n),
    "many parameters": lambda n: xml("f", **{f"k{index}": "<parameter=b>" for index in range(n)}),
    "damaged calls": lambda n: "<tool_call>\n<function=f>\n<parameter=a>\nx\n</tool_call>\nok\n" * n,
    "many calls": lambda n: xml("f", a="x") * n,
    "json": lambda n: as_json("f", a='A "line".\n' * n, list=[[index] for index in range(n)]),
    "broken json": lambda n: '<tool_call>{"name": "f", "arguments": {"a": [\n' * n,
    "bare starts": lambda n: "<function=f>\n<parameter=a>\n" * n,
    "fences": lambda n: f"```\n{xml('f')}\n" * n,
    "one open fence": lambda n: "```\n" + f"{xml('f')}\n" * n,
}
