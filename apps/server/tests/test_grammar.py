"""The token masks of grammars, with no model: which replies they allow, and which they forbid."""

import json

import pytest

from checkpoints import IM_END, MARKUP_TOKENS, VOCABULARY, write_tokenizer
from samebits_chat_templates import ChatTemplate, from_openai_chat
from samebits_server._generation.grammar import reply_grammar
from samebits_server._generation.structured_output import GrammarCompiler
from scripted import CHAT_TOOLS, call

THOUGHT = "Is a < b?\n</think>\n\n"


@pytest.fixture(scope="module", params=["markers are tokens", "markers are text"])
def template(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    if request.param == "markers are text":
        for file in folder.glob("tokenizer*.json"):
            settings = json.loads(file.read_text())
            settings["added_tokens"] = [
                t for t in settings.get("added_tokens", []) if t["content"] not in MARKUP_TOKENS
            ]
            file.write_text(json.dumps(settings))
    loaded = ChatTemplate.load(folder)
    assert ("</think>" in loaded.tokenizer.added_tokens) == (request.param == "markers are tokens")
    return loaded


def forced_call(template, **fields):
    body = {"messages": [{"role": "user", "content": "Go."}], "tools": CHAT_TOOLS, "tool_choice": "required"}
    chat = from_openai_chat(body | fields)
    grammar = reply_grammar(chat, template.render(chat), template)
    return GrammarCompiler(template.tokenizer, VOCABULARY, {IM_END}).compile(grammar)()


def can_write(constraint, tokens):
    for token in tokens:
        if not constraint.allowed()[token // 32] >> (token % 32) & 1:
            return False
        constraint.accept(token)
    return True


@pytest.mark.parametrize(
    ("reply", "allowed"),
    [
        (THOUGHT + call("weather", city="  <b>two\nlines</b>\n", days=-3), True),
        (THOUGHT + call("weather", city="") + "\n" + call("clock", zone="CET"), True),
        ("</think>\n\n" + call("clock", zone="CET"), True),
        ("I give up.", False),
        (THOUGHT, False),
        (THOUGHT + "No.", False),
        (THOUGHT + call("calendar"), False),
        (THOUGHT + call("weather", days=1), False),
        (THOUGHT + call("weather", city="Bern", days="two"), False),
        (THOUGHT + call("clock", zone="CET") + " Done.", False),
    ],
)
def test_the_grammar_of_a_forced_call_allows_only_valid_calls(template, reply, allowed):
    assert can_write(forced_call(template), [*template.tokenizer.encode(reply), IM_END]) == allowed


def test_a_think_marker_in_ordinary_tokens_cannot_escape_the_grammar(template):
    spelled = [token for letter in "Hm</think>Free" for token in template.tokenizer.encode(letter)]
    assert not can_write(forced_call(template), spelled)


def test_only_one_call_is_allowed_when_parallel_calls_are_off(template):
    constraint = forced_call(template, parallel_tool_calls=False)
    assert can_write(constraint, template.tokenizer.encode(THOUGHT + call("clock", zone="CET")))
    assert not can_write(constraint, template.tokenizer.encode("\n"))


def test_rolling_back_restores_every_mask(template):
    constraint, masks = forced_call(template), []
    for token in [*template.tokenizer.encode(THOUGHT + call("weather", city="Bern", days=2)), IM_END]:
        masks.append(constraint.allowed().tolist())
        constraint.accept(token)
    for mask in reversed(masks):
        constraint.rollback(1)
        assert constraint.allowed().tolist() == mask
