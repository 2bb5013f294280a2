"""Every original template in `trl`, against `transformers`."""

import datetime
import json
from types import SimpleNamespace

import jinja2
import pytest
import transformers

from chat_models import ORIGINAL_TEMPLATES, function, said, template_file, tool_step
from samebits_chat_templates import from_openai_chat

pytestmark = pytest.mark.slow

QUESTION = said("user", "Qu'est-ce que c'est ? 你好 e\u0301 🙂\n")
ORDINARY = {
    "one question": {"messages": [QUESTION]},
    "system prompt": {"messages": [said("system", "Be brief."), QUESTION]},
    "second turn": {"messages": [QUESTION, said("assistant", " A word. "), said("user", "\n\nWhy?")]},
    "reasoning": {"messages": [QUESTION, said("assistant", "So.", reasoning_content="Hm."), said("user", "Why?")]},
    "tools": {"messages": [said("system", "Be brief."), QUESTION], "tools": [function(), function("write")]},
    "tool loop": {"messages": [QUESTION, *tool_step(1), *tool_step(2)], "tools": [function()]},
    "after a loop": {
        "messages": [QUESTION, *tool_step(1), said("assistant", "Done."), QUESTION],
        "tools": [function()],
    },
}
# These drop a plain string, or a call beside an empty one. We give them the format they expect, and so does the oracle.
READS_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
READS_NULL_BESIDE_CALLS = {"deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3"}
BREAKS_ITS_OWN_LOOPS = {"lfm2_2_5_v4", "lfm2_2_5_vl_v2"}


@pytest.fixture(scope="module")
def oracle(model_folder):
    return transformers.AutoTokenizer.from_pretrained(model_folder)


def in_its_format(message, name):
    if name in READS_PARTS:
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    if name in READS_NULL_BESIDE_CALLS and "tool_calls" in message:
        [call] = message["tool_calls"]
        as_text = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        return message | {"content": None, "tool_calls": [call | {"function": as_text}]}
    return message


def test_the_templates_are_there():
    assert len(ORIGINAL_TEMPLATES) > 50
    assert {"qwen3", "qwen3_5_think", "qwen3_6", "qwen3_8", "gptoss", "gemma3"} <= set(ORIGINAL_TEMPLATES)


@pytest.mark.parametrize("name", ORIGINAL_TEMPLATES)
def test_ordinary_chats_give_the_text_and_ids_of_transformers(name, published, oracle, monkeypatch):
    now = datetime.datetime(2026, 1, 1)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: now))
    template, compared = published(name), []
    for label, request in ORDINARY.items():
        messages = [in_its_format(message, name) for message in request["messages"]]
        options = {"tools": request.get("tools"), "chat_template": template_file(name).read_text(encoding="utf-8")}
        try:
            text = oracle.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError):
            continue
        prompt = template.render(from_openai_chat(request))
        if "tools" in request and "Read a file." not in text:
            assert "Read a file." in prompt.text, label
            continue
        assert prompt.text == text, label
        assert prompt.token_ids == oracle.encode(text, add_special_tokens=False), label
        compared.append(label)
    assert {"one question", "second turn"} <= set(compared)


def continues(earlier, later):
    return later.token_ids[: earlier.fork] == earlier.token_ids[: earlier.fork]


def assert_in_order(text, words):
    assert [text.count(word) for word in words] == [1] * len(words)
    assert sorted(words, key=text.index) == words


@pytest.mark.parametrize("name", ORIGINAL_TEMPLATES)
def test_inline_system_messages_stay_in_place(name, render):
    roles = ["user", "system", "assistant", "system", "developer", "user", "assistant", "user", "system"]
    words = [f"Word{index}." for index in range(len(roles))]
    messages = [said("system", "Head."), *map(said, roles, words)]
    first, whole = render(messages[:3], name), render(messages, name)
    assert_in_order(whole.text, words)
    assert "Head." in whole.text
    assert continues(first, whole)
    plain = render([said("user", "Hello.")], name)
    assert whole.token_ids[whole.fork :] == plain.token_ids[plain.fork :], "a reply is still asked for"


@pytest.mark.parametrize("name", ORIGINAL_TEMPLATES)
@pytest.mark.parametrize("note", [said("system", "Note."), said("user", "<system-reminder>Note.</system-reminder>")])
def test_a_system_message_inside_a_tool_loop_preserves_the_prefix(name, note, render):
    loop = [said("system", "Head."), said("user", "Query."), *tool_step(1)]
    chats = [loop, [*loop, *tool_step(2)], [*loop, *tool_step(2), note], [*loop, *tool_step(2), note, *tool_step(3)]]
    before, plain, noted, after = (render(messages, name, tools=[function()]) for messages in chats)
    if name in BREAKS_ITS_OWN_LOOPS:
        assert not continues(before, plain)
    else:
        assert continues(before, noted)
        assert continues(noted, after)
    shown = [word for word in ("Query.", "Result 2.", "Result 3.") if word in after.text]
    assert_in_order(after.text, [*shown[:2], "Note.", *shown[2:]])


@pytest.mark.parametrize(
    ("name", "reasons", "calls"),
    [
        ("qwen3_5_think", True, "xml"),
        ("qwen3_5_nothink", True, "xml"),
        ("qwen3_8", True, "xml"),
        ("qwen3_coder", False, "xml"),
        ("qwen3", True, "json"),
        ("qwen2_5", False, "json"),
        ("deepseek_r1_distill_v2", True, "json"),
        ("glm4moe", True, None),
        ("smollm2", False, "json"),
    ],
)
def test_the_syntax_is_found_by_probing(name, reasons, calls, published):
    syntax = published(name).syntax
    assert (syntax.reasoning_close, syntax.calls) == ("</think>" if reasons else None, calls)
