"""Tools for a template that prints none. They are described in the system prompt, in the Hermes format.

Calls become part of the assistant's text, and results become user turns, which every template can print.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._chat import Message
from .._syntax import CALL_CLOSE, CALL_OPEN, RESULT_CLOSE, RESULT_OPEN


def describe_tools(definitions: Iterable[Mapping[str, Any]]) -> str:
    listed = "".join(f"{_to_json(definition)}\n" for definition in definitions)
    return (
        f"You can call these functions:\n<tools>\n{listed}</tools>\n\n"
        "To call one, write its name and arguments as JSON in this form, and then wait for the result:\n"
        f'{CALL_OPEN}\n{{"name": <name of the function>, "arguments": <object of its arguments>}}\n{CALL_CLOSE}'
    )


def calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Results, and user messages directly after them, share one turn, since some templates need roles to alternate."""
    turns: list[tuple[Message, list[str]]] = []
    for message in messages:
        if message.role == "tool":
            texts = [f"{RESULT_OPEN}\n{message.content}\n{RESULT_CLOSE}"]
        else:
            calls = (_to_json({"name": call.name, "arguments": call.arguments}) for call in message.calls)
            texts = [*filter(None, [message.content]), *(f"{CALL_OPEN}\n{call}\n{CALL_CLOSE}" for call in calls)]
        if turns and turns[-1][0].role == "tool" and message.role in ("tool", "user"):
            turns[-1][1].extend(texts)
        else:
            turns.append((message, texts))
    return [
        Message("user" if first.role == "tool" else first.role, "\n".join(texts), first.reasoning, name=first.name)
        for first, texts in turns
    ]


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
