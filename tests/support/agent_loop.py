"""A tool loop in the shape that Claude Code sends, as Anthropic request bodies."""

import copy

TOOL_ADDED_AT, TOOL_FOUND_AT, TOOL_REMOVED_AT = 7, 11, 16


def _tool(name, description, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"name": name, "description": description, "input_schema": schema}


def _text(text):
    return {"type": "text", "text": text}


READ = _tool("Read", "Read a file.", file_path={"type": "string"}, limit={"type": "integer"})
BASH = _tool("Bash", "Run a command.", command={"type": "string"}, background={"type": "boolean"})
SEARCH = _tool("ToolSearch", "Load a deferred tool.", query={"type": "string"})
FETCH = _tool("WebFetch", "Fetch a page.", url={"type": "string"}) | {"defer_loading": True}
NOTEBOOK = _tool("NotebookEdit", "Edit a cell.", cell={"type": "integer"}) | {"defer_loading": True}
ENVIRONMENT = "The working directory is a git repository."


def claude_code_loop(steps=20, conversation=0):
    """One request for each step. Conversations share their system prompt and tools, and nothing after them.

    The loop has an attribution line that changes, a system message that is a list at first and then a string,
    reminders after results, inline system messages, parallel results out of order, a cache mark that moves,
    two tools that arrive in the middle of the list, and one that is withdrawn.
    """
    tools = [READ, BASH, SEARCH]
    messages = [
        {"role": "user", "content": [_text(f"{conversation}: find out why the build fails, and mend it.")]},
        {"role": "system", "content": [_text(ENVIRONMENT)]},
    ]
    requests = []
    for step in range(steps):
        requests.append(_request(messages, tools, attribution=f"cc_version=2.1.{conversation}; cch={step:05x};"))
        messages[1] = {"role": "system", "content": ENVIRONMENT}
        messages += _exchange(step)
        if step in (TOOL_ADDED_AT, TOOL_FOUND_AT):
            tools.insert(1, FETCH if step == TOOL_ADDED_AT else NOTEBOOK)
    return requests


def _request(messages, tools, attribution):
    messages = copy.deepcopy(messages)
    if isinstance(messages[-1]["content"], list):
        messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    return {
        "model": "claude",
        "max_tokens": 32000,
        "system": [
            _text(f"x-anthropic-billing-header: {attribution}"),
            _text("You are a coding agent."),
            _text("Read before you write, and run the tests.") | {"cache_control": {"type": "ephemeral"}},
        ],
        "tools": copy.deepcopy(tools),
        "messages": messages,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
    }


def _exchange(step):
    """The reply at this step, its results, and whatever the client adds to them."""
    calls = [("Read", {"file_path": f"src/part_{step}.py", "limit": 40}, f"1\tdef part_{step}():\n2\t    pass\n")]
    if step % 4 == 1:
        calls.append(("Bash", {"command": f"make test_{step}", "background": False}, [_text("1 failed")]))
    if step == TOOL_FOUND_AT:
        calls = [("ToolSearch", {"query": "notebook"}, [{"type": "tool_reference", "tool_name": NOTEBOOK["name"]}])]
    reply = [{"type": "thinking", "thinking": f"Step {step}: look at the next part.", "signature": "opaque"}]
    if step % 3 == 0:
        reply.append(_text("Looking further."))
    results = []
    for index, (name, arguments, result) in enumerate(calls):
        call_id = f"toolu_{step}_{index}"
        reply.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
        results.insert(0, {"type": "tool_result", "tool_use_id": call_id, "content": result})
    if step == TOOL_FOUND_AT:
        results.append(_text("Tool loaded."))
    if step % 3 == 2:
        results.append(_text(f"<system-reminder>\nThe task list was last updated at step {step}.\n</system-reminder>"))
    return [{"role": "assistant", "content": reply}, {"role": "user", "content": results}, *_system_messages(step)]


def _system_messages(step):
    if step % 5 == 3:
        yield {"role": "system", "content": f"The file src/part_{step}.py has changed on disk."}
    if step in (TOOL_ADDED_AT, TOOL_REMOVED_AT):
        change = "tool_addition" if step == TOOL_ADDED_AT else "tool_removal"
        yield {
            "role": "system",
            "content": [{"type": change, "tool": {"type": "tool_reference", "name": FETCH["name"]}}],
        }
