"""Thinking budgets, with no model: a writer that goes on with its text wherever the mask lets it."""

import pytest

from constrained import NO_REASONING, Dialect, assert_rolls_back, tool
from scripted import CHAT_TOOLS, SCHEMAS, call

CLOSING = "\n</think>\n\n"
THOUGHT = "I need data. So, it is warm.\n\nZürich 雨 😀  is warm, it is.\nSo I need data"


@pytest.fixture(scope="module", params=["tags are tokens", "tags are text"])
def dialect(request, tmp_path_factory):
    return Dialect(tmp_path_factory.mktemp("model"), tags_are_tokens=request.param == "tags are tokens")


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """Its prompt leaves it to the model to open the reasoning."""
    return Dialect(tmp_path_factory.mktemp("model"), "qwen3")


def write(request, text):
    """The tokens of the text until one is forbidden or the text ends, and then those that are forced."""
    constraint, tokens = request.start(), []
    for token in request.dialect.tokenizer.encode(text):
        if token not in request.allowed(constraint):
            break
        tokens.append(token)
        constraint.accept(token)
    while len(forced := request.allowed(constraint)) == 1 and forced != [request.dialect.end]:
        tokens += forced
        constraint.accept(*forced)
    return tokens


def written(request, text):
    return request.dialect.tokenizer.decode(write(request, text))


@pytest.mark.parametrize("fields", [{}, {"guided_regex": "[ab]"}], ids=["free", "under a format"])
def test_reasoning_is_closed_as_the_next_turn_renders_it(dialect, fields):
    exact = 0
    for budget in range(1, len(dialect.tokenizer.encode(THOUGHT))):
        request = dialect.request(thinking_token_budget=budget, **fields)
        tokens = write(request, THOUGHT)
        reasoning, closing, rest = dialect.tokenizer.decode(tokens).partition(CLOSING)
        assert (THOUGHT.startswith(reasoning), closing, rest) == (True, CLOSING, "")
        used = len(dialect.tokenizer.encode(reasoning))
        assert budget - 1 <= used <= budget + 5
        exact += used == budget
        reply = {"role": "assistant", "reasoning_content": reasoning, "content": "a"}
        next_turn = dialect.request(messages=[*request.body["messages"], reply, {"role": "tool", "content": "b"}])
        repeated = request.prompt.token_ids + tokens
        assert next_turn.prompt.token_ids[: len(repeated)] == repeated
    assert exact >= 10


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 2},
        {"reasoning_budget_tokens": 2},
        {"thinking_budget_tokens": 2, "thinking_token_budget": -1},
        {"thinking_budget": 2},
        {"thinking": {"type": "enabled", "budget_tokens": 2}},
        {"reasoning": {"max_tokens": 2}},
        {"custom_params": {"thinking_budget": 2}},
    ],
    ids=str,
)
def test_each_spelling_of_the_budget_is_honoured(dialect, fields):
    assert written(dialect.request(**fields), THOUGHT) == "I need" + CLOSING


def test_a_budget_that_is_not_reached_masks_nothing(dialect):
    reasoning = dialect.tokenizer.encode(THOUGHT + CLOSING)
    constraint = dialect.request(thinking_token_budget=len(reasoning)).start()
    for token in reasoning + dialect.tokenizer.encode(f"An answer with <think>{THOUGHT * 2}"):
        assert constraint.allowed() is None
        constraint.accept(token)


def test_an_answer_follows_the_forced_close(dialect):
    request = dialect.request(thinking_token_budget=2)
    assert [request.can_write("I need" + CLOSING + answer) for answer in ("", "Yes" + THOUGHT)] == [False, True]


def test_whitespace_cannot_put_off_the_close_for_ever(dialect):
    assert written(dialect.request(thinking_token_budget=2), "\t" * 50) == "\t" * 6 + CLOSING


def test_reasoning_that_the_model_opens_is_closed(qwen3):
    assert written(qwen3.request(thinking_token_budget=3), f"<think>\n{THOUGHT}") == "<think>\nI need" + CLOSING
    assert written(qwen3.request(thinking_token_budget=0), f"<think>\n{THOUGHT}") == "<think>\n" + CLOSING
    assert written(qwen3.request(thinking_token_budget=3), THOUGHT) == THOUGHT


def test_a_prefill_that_ends_in_reasoning_counts(dialect):
    def continued(budget, **reply):
        messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", **reply}]
        return dialect.request(messages=messages, continue_final_message=True, thinking_token_budget=budget)

    assert written(continued(4, reasoning_content="I need"), " it is warm") == " it is" + CLOSING
    assert written(continued(1, reasoning_content="I need"), " it is warm") == CLOSING
    assert continued(1, reasoning_content="I need", content="So").start is None


def test_without_reasoning_a_budget_does_nothing(dialect, tmp_path):
    assert dialect.request(thinking_token_budget=0, **NO_REASONING).start is None
    assert Dialect(tmp_path, "qwen2_5", tags_are_tokens=False).request(thinking_token_budget=0).start is None


@pytest.mark.parametrize("tools", [CHAT_TOOLS, [tool("weather", SCHEMAS["weather"], strict=True)]], ids=["", "strict"])
def test_a_call_in_reasoning_is_never_cut(dialect, tools):
    calls = call("weather", city="Zürich\n\nis warm") + "\n" + call("weather", city="Bern")
    opening = len(dialect.tokenizer.encode("I need\n<tool_call>"))
    for budget in range(opening, opening + 50, 3):
        request = dialect.request(tools=tools, thinking_token_budget=budget)
        assert request.can_write(f"I need\n{calls}")
        assert written(request, f"I need\n{calls}\n{THOUGHT * 2}").endswith(CLOSING)
    assert_rolls_back(request.start(), write(request, f"I need\n{calls}\n{THOUGHT}"))


@pytest.mark.parametrize(
    "mention", ["<tool_call>", "\n<function=name>", "<tool_call><function=...>", "<tool_call>{...}"]
)
def test_a_mention_of_the_tag_is_no_call(dialect, mention):
    request = dialect.request(tools=CHAT_TOOLS, thinking_token_budget=12)
    assert written(request, f"I need {mention} tags. {THOUGHT}").endswith(CLOSING)


def test_a_forced_call_follows_the_budget(dialect):
    request = dialect.request(tools=CHAT_TOOLS, tool_choice="required", thinking_token_budget=2)
    assert written(request, THOUGHT).startswith(f"I need{CLOSING}<tool_call>")
    assert request.can_write("I need" + CLOSING + call("clock", zone="CET"))
