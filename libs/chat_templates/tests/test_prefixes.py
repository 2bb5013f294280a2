"""Inline system messages, tools announced midway, and anchors."""

from itertools import pairwise

import pytest

from agent_loop import TOOL_ADDED_AT, TOOL_FOUND_AT, TOOL_REMOVED_AT, claude_code_loop
from chat_models import function, said, tool_step
from samebits_chat_templates import from_anthropic, from_openai_chat

QWENS = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"]
START = [said("system", "Be brief."), said("user", "Query.")]


def shared(first, second):
    pairs = zip(first.token_ids, second.token_ids, strict=False)
    return next(
        (index for index, (a, b) in enumerate(pairs) if a != b), min(len(first.token_ids), len(second.token_ids))
    )


def loop_prompts(template, **options):
    return [template.render(from_anthropic(request)) for request in claude_code_loop(**options)]


@pytest.mark.parametrize("name", QWENS)
def test_no_step_of_an_agent_loop_loses_a_token_before_its_fork(name, published):
    template = published(name)
    prompts = loop_prompts(template)
    assert len(prompts) == 20
    for earlier, later in pairwise(prompts):
        assert template.tokenizer.decode(earlier.token_ids[earlier.fork :]).startswith("<|im_start|>assistant\n")
        assert shared(earlier, later) >= earlier.fork
    last = prompts[-1].text
    assert all(f"Step {step}: look" in last for step in range(19)), "the loop's reasoning is all there"
    assert (last.count("has changed on disk"), last.count("The task list")) == (4, 6)
    assert "billing" not in last


@pytest.mark.parametrize("name", QWENS)
def test_a_new_conversation_shares_the_system_prompt_and_tools(name, published):
    template = published(name)
    old, new = loop_prompts(template)[-1], loop_prompts(template, steps=1, conversation=1)[0]
    assert old.head_end == new.head_end <= shared(old, new)
    assert template.tokenizer.decode(new.token_ids[: new.head_end]).count("run the tests.") == 1
    assert template.tokenizer.decode(new.token_ids[new.head_end :]).startswith("<|im_start|>user\n1: find out")


def test_deferred_tools_are_rendered_where_they_are_announced(qwen):
    requests = claude_code_loop()
    text = qwen.render(from_anthropic(requests[-1])).text
    places = [f"Step {TOOL_ADDED_AT}:", "Fetch a page.", f"Step {TOOL_ADDED_AT + 1}:"]
    places += [f"Step {TOOL_FOUND_AT}:", "Edit a cell.", f"Step {TOOL_FOUND_AT + 1}:"]
    places += [f"Step {TOOL_REMOVED_AT}:", "no longer available: WebFetch", f"Step {TOOL_REMOVED_AT + 1}:"]
    assert sorted(places, key=text.index) == places
    offered = [[tool.name for tool in from_anthropic(requests[step]).callable_tools][3:] for step in (7, 8, 12, 17)]
    assert offered == [[], ["WebFetch"], ["WebFetch", "NotebookEdit"], ["NotebookEdit"]]


def test_hoisting_breaks_the_prefix_at_the_end_of_the_system_prompt(published):
    template = published("qwen3_5_think", inline_system="hoist")
    chat = [*START, said("assistant", "Answer."), said("user", "More.")]
    before, after = (
        template.render(from_openai_chat({"messages": m})) for m in (chat, [*chat, said("system", "Note.")])
    )
    assert after.text.startswith("<|im_start|>system\nBe brief.\n\nNote.<|im_end|>\n<|im_start|>user\nQuery.")
    assert template.tokenizer.decode(before.token_ids[: shared(before, after)]) == "<|im_start|>system\nBe brief."
    broken = [step for step, (a, b) in enumerate(pairwise(loop_prompts(template))) if shared(a, b) < a.head_end]
    assert broken == [3, 7, 8, 13, 16, 18]


def test_leading_system_and_developer_messages_are_merged(render):
    prompt = render([said("developer", "One."), said("system", "Two."), said("user", "Query.")])
    assert prompt.text.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n<|im_start|>user\nQuery.")


@pytest.mark.parametrize(
    ("name", "earlier", "turn"),
    [
        ("qwen3", [], "system\nNote."),
        ("qwen3", tool_step(1), "system\nNote."),
        ("qwen3_5_think", [], "user\n<system-reminder>\nNote.\n</system-reminder>"),
        ("qwen3_8", tool_step(1), "user\n<system-reminder>\nNote.\n</system-reminder>"),
        (
            "qwen3_5_think",
            tool_step(1),
            "user\n<tool_response>\n<system-reminder>\nNote.\n</system-reminder>\n</tool_response>",
        ),
    ],
)
def test_the_form_of_an_inline_system_message(name, earlier, turn, render):
    assert (
        f"<|im_end|>\n<|im_start|>{turn}<|im_end|>\n" in render([*START, *earlier, said("system", "Note.")], name).text
    )


def test_the_form_of_an_inline_system_message_follows_the_requests_template_arguments(render):
    messages = [*START, *tool_step(1), said("system", "Note.")]
    assert "Plan 1." in render(messages, "qwen3_8", chat_template_kwargs={"preserve_thinking": False}).text


def test_a_system_message_after_the_last_answer_of_a_loop_keeps_its_reasoning(render):
    assert "Plan 1." in render([*START, *tool_step(1), said("assistant", "Done."), said("system", "Go on.")]).text


@pytest.mark.parametrize(
    "text", ["Stop.", "<system-reminder>a</system-reminder> Stop. <system-reminder>b</system-reminder>"]
)
def test_the_users_own_words_after_a_result_are_a_new_query(text, render):
    prompt = render([*START, *tool_step(1), said("user", text)])
    assert f"<|im_start|>user\n{text}<|im_end|>" in prompt.text
    assert prompt.loop_start is None


def test_results_are_sorted_by_call_and_system_messages_follow_them(render):
    (first_call, first), (second_call, second) = tool_step(1), tool_step(2)
    reply = first_call | {"tool_calls": first_call["tool_calls"] + second_call["tool_calls"]}
    note = said("system", "Note.")
    ordered = render([*START, reply, first, second, note])
    assert ordered.text.index("Result 1.") < ordered.text.index("Result 2.") < ordered.text.index("Note.")
    assert render([*START, reply, second, note, first]) == ordered


def test_the_loop_starts_at_the_fork_of_its_first_request_and_survives_the_next_query(render):
    earlier = [*START, *tool_step(1), said("assistant", "Done."), said("user", "Second query.")]
    loop = [*earlier, *tool_step(2), *tool_step(3)]
    first, inside = render(earlier, tools=[function()]), render(loop, tools=[function()])
    following = render([*loop, said("assistant", "Done."), said("user", "Third query.")], tools=[function()])
    assert inside.loop_start == first.fork <= shared(inside, following) < inside.fork
    assert inside.anchors == (inside.head_end, inside.loop_start)
    assert first.anchors == (first.head_end,)


def test_a_chat_with_no_system_prompt_has_no_anchor_at_zero(render):
    assert render([said("user", "Hello.")]).anchors == ()


def test_anchors_leave_out_a_token_that_straddles_them(from_source):
    source = (
        "{% for m in messages %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}{{ '\\nA:' }}{% endif %}"
    )
    template = from_source(source)
    system = "The system prompt is long enough to be worth saving"
    prompt = template.render(from_openai_chat({"messages": [said("system", system), said("user", "the file")]}))
    pieces = [template.tokenizer.decode([token_id]) for token_id in prompt.token_ids]
    assert pieces[prompt.fork :] == ["\n\n", "A", ":"]
    assert "".join(pieces[: prompt.head_end]) == system


def test_the_end_of_the_system_prompt_is_found_when_it_shares_a_turn_with_the_query(published, render):
    system = said("system", "The system prompt is long enough to be worth saving")
    for name in ("gemma", "gemma3"):
        one, other = (render([system, said("user", query)], name) for query in ("First.", "Second."))
        assert one.head_end == other.head_end <= shared(one, other)
        assert published(name).tokenizer.decode(one.token_ids[: one.head_end]).endswith("worth saving")
