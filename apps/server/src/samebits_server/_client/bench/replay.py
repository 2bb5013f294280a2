"""Four scripted coding-agent conversations of ten turns, side by side.

They share a system prompt and tools. Each has two tool loops, and two turns at which a sibling request (the same
history with another last message) runs beside the main one. The replies in the history are scripted, so every server
gets the same requests, whatever its model says. A restart comes after the sixth turn; its own time is not counted.
"""

import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..api_client import ApiClient, RefusedError
from .workloads import Figures

Message = dict[str, Any]

_CONVERSATIONS, _TURNS = 4, 10
_NEW_TASKS, _SIBLINGS, _RESTART = (0, 5), (3, 8), 6
_SYSTEM_WORDS, _TOOL_WORDS, _TASK_WORDS, _RESULT_WORDS, _REPLY_TOKENS = 1500, 120, 40, 160, 32
_TOOLS = ("read", "write", "edit", "search", "list", "run")
_WORDS = "the a file test value line error function returns should call name when and of in is to with each new list"


def _prose(words: random.Random, count: int) -> str:
    return " ".join(words.choices(_WORDS.split(), k=count))


def _tool(words: random.Random, name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    function = {"name": name, "description": _prose(words, _TOOL_WORDS), "parameters": parameters}
    return {"type": "function", "function": function}


def _additions(words: random.Random, turn: int) -> list[Message]:
    """The messages that are appended to a conversation before this turn's request."""
    if turn in _NEW_TASKS:
        answer = [{"role": "assistant", "content": _prose(words, _REPLY_TOKENS)}] if turn else []
        return [*answer, {"role": "user", "content": _prose(words, _TASK_WORDS)}]
    function = {"name": words.choice(_TOOLS), "arguments": json.dumps({"path": f"src/module_{turn}.py"})}
    call = {"id": f"call_{turn}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": _prose(words, 10), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": _prose(words, _RESULT_WORDS)},
    ]


def replay(server: ApiClient, restart: Callable[[], None] | None) -> Figures:
    words = random.Random()
    system = {"role": "system", "content": _prose(words, _SYSTEM_WORDS)}
    tools = [_tool(words, name) for name in _TOOLS]
    histories: list[list[Message]] = [[system] for _ in range(_CONVERSATIONS)]
    prompt_tokens: list[int] = []

    def ask(messages: list[Message]) -> None:
        settings = {"max_tokens": _REPLY_TOKENS, "temperature": 0}  # llama.cpp refuses ignore_eos with tools.
        match server.post("/v1/chat/completions", messages=messages, tools=tools, **settings):
            case {"usage": {"prompt_tokens": int(count)}}:
                prompt_tokens.append(count)
            case _:
                raise RefusedError("the server reports no usage")

    def converse(history: list[Message], turns: range) -> None:
        with ThreadPoolExecutor(2) as pair:
            for turn in turns:
                history += _additions(words, turn)
                sibling = [*history, {"role": "user", "content": "Summarise the work so far in one line."}]
                list(pair.map(ask, [history, sibling] if turn in _SIBLINGS else [history]))

    def timed(turns: range) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(_CONVERSATIONS) as pool:
            list(pool.map(converse, histories, [turns] * _CONVERSATIONS))
        return time.perf_counter() - start

    seconds = timed(range(_RESTART))
    if restart:
        restart()
    seconds += timed(range(_RESTART, _TURNS))
    label = "Agent replay with a restart (s)" if restart else "Agent replay (s)"
    return {label: seconds, "Its prompts, in all (tokens)": sum(prompt_tokens)}
