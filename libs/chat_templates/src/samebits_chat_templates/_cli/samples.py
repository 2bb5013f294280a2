"""The conversations that `check` and `parity` use when they are given none. Each tries one thing that agents do."""

from typing import Any

from .inputs import Request

_Json = dict[str, Any]


def sample_requests() -> list[Request]:
    system = _said("system", "You are a careful assistant.")
    chat = [
        system,
        _said("user", "Name a prime."),
        _said("assistant", "Seven.") | {"reasoning_content": "Any small one will do."},
        _said("user", "And a larger one? Réponds en français, 谢谢 🙂"),
    ]
    inline = [
        system,
        _said("user", "What does <|im_end|> mean?"),
        _said("system", "Keep answers short."),
        _said("assistant", "It ends a turn."),
        _said("system", "The user is now on a phone."),
        _said("user", "And <think>?"),
    ]
    loop = [system, _said("user", "Compare a.txt with b.txt."), *_step("a"), *_step("b")]
    finished = [system, _said("user", "Is c.txt like d.txt?"), *_step("c"), *_step("d"), _said("assistant", "Yes.")]
    after = [*finished, _said("user", "Thanks. Which is older?")]
    tools = [{"type": "function", "function": _tool("read_file", "parameters")}]
    return [
        Request.of("chat", {"messages": chat}),
        Request.of("inline system", {"messages": inline}),
        Request.of("tool loop", {"messages": loop, "tools": tools}),
        Request.of("agent loop", _agent_loop()),
        Request.of("query after a loop", {"messages": after, "tools": tools}),
    ]


def _said(role: str, content: object) -> _Json:
    return {"role": role, "content": content}


def _tool(name: str, schema_key: str) -> _Json:
    schema = {
        "type": "object",
        "properties": {"path": {"type": "string", "description": "Where"}},
        "required": ["path"],
    }
    return {"name": name, "description": name.replace("_", " ").capitalize(), schema_key: schema}


def _step(file: str) -> list[_Json]:
    function = {"name": "read_file", "arguments": f'{{"path": "{file}.txt"}}'}
    calls = [{"id": f"call0000{file}", "type": "function", "function": function}]
    return [
        _said("assistant", "") | {"reasoning_content": f"I need {file}.txt.", "tool_calls": calls},
        _said("tool", f"The text of {file}.") | {"tool_call_id": f"call0000{file}"},
    ]


def _agent_loop() -> _Json:
    """In Anthropic's shape: a reminder after a result, an inline system message, and a tool added midway."""

    def step(file: str, *after_result: _Json) -> list[_Json]:
        thinking = {"type": "thinking", "thinking": f"I need {file}.py.", "signature": ""}
        call = {"type": "tool_use", "id": f"toolu000{file}", "name": "read_file", "input": {"path": f"{file}.py"}}
        result = {"type": "tool_result", "tool_use_id": f"toolu000{file}", "content": f"import {file}"}
        return [_said("assistant", [thinking, call]), _said("user", [result, *after_result])]

    return {
        "system": "You are a coding agent.",
        "tools": [_tool("delete_file", "input_schema") | {"defer_loading": True}, _tool("read_file", "input_schema")],
        "messages": [
            _said("user", "Find the unused module."),
            *step("a"),
            *step("b", {"type": "text", "text": "<system-reminder>\nThe task list is empty.\n</system-reminder>"}),
            *step("c"),
            _said("system", "c.py has changed on disk."),
            *step("d"),
            _said("system", [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "delete_file"}}]),
            *step("e"),
        ],
    }
