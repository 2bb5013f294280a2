"""Olmo's Python-style tool calls: parsed, constrained, and served by an Olmo Hybrid with its kind of template."""

import json

import jsonschema
import pytest
import transformers

from chat_models import template_file
from checkpoints import tiny_model, write_checkpoint
from constrained import Dialect, tool
from dictation import dictating
from samebits_chat_templates import CallArguments, CallStart, OutputParser, Tool
from servers import serve

OPEN, CLOSE = "<function_calls>", "</function_calls>"
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 9}, "days": {"enum": [1, 2]}, "day": {"type": "boolean"}},
    "required": ["city"],
}
LONG = "x" * 300


@pytest.fixture(scope="module")
def dialect(tmp_path_factory):
    return Dialect(tmp_path_factory.mktemp("olmo"), "olmo3_instruct")


def parsed(syntax, pieces, cut_short):
    """The text, and each call's name with its arguments as JSON."""
    parser, text, calls = OutputParser(syntax, [Tool("f", "", {})]), "", []
    for delta in [*(delta for piece in pieces for delta in parser.push(piece)), *parser.finish(cut_short=cut_short)]:
        if isinstance(delta, CallStart):
            calls.append(delta.name)
        elif isinstance(delta, CallArguments):
            calls[-1] += "" if delta.cut_short else delta.text
        else:
            text += delta.text
    return text, calls


@pytest.mark.parametrize(
    ("reply", "cut_short", "text", "calls"),
    [
        (f'So.{OPEN}f(a=1, b="é")\nmcp.g-2(){CLOSE}', False, "So.", ['f{"a": 1, "b": "é"}', "mcp.g-2{}"]),
        (f"{OPEN}\nf(a = [None, {{'k': True}}],),\ng()\n{CLOSE}", False, "", ['f{"a": [null, {"k": true}]}', "g{}"]),
        (f'{OPEN}f(a=")\\ng(){CLOSE}"){CLOSE}Done.', False, "Done.", [f'f{{"a": ")\\ng(){CLOSE}"}}']),
        (f'{OPEN}f()\nf(a="{LONG}"){CLOSE}', False, "", ["f{}", f'f{{"a": "{LONG}"}}']),
        (f"{OPEN}f(a=1)", False, "", ['f{"a": 1}']),
        (f"{OPEN}f(a=1)</funct", True, "", ['f{"a": 1}']),
        (f"{OPEN}f(a=1)\nrea", True, "", ['f{"a": 1}']),
        (f'{OPEN}f(a=1, b="rm -r', True, "", ['f{"a": 1, "b": "rm -r']),
        (f"{OPEN}f()\ng(1){CLOSE}", False, f"g(1){CLOSE}", ["f{}"]),
        *(
            (text, False, text, [])
            for text in [
                f'{OPEN}f("a"){CLOSE}',
                f"{OPEN}f(a=1 + 1){CLOSE}",
                f"{OPEN}f(a=open('x')){CLOSE}",
                f"{OPEN}f(a=1, a=2){CLOSE}",
                f"{OPEN}f(a=1) is how{CLOSE}",
                f"{OPEN}f(a=1",
                f"Write `{OPEN}f(){CLOSE}` or f(a=1).",
            ]
        ),
    ],
)
def test_a_reply_is_parsed_alike_whole_and_letter_by_letter(dialect, reply, cut_short, text, calls):
    for pieces in ([reply], reply):
        assert parsed(dialect.template.syntax, pieces, cut_short) == (text, calls)


@pytest.mark.parametrize(
    ("calls", "allowed"),
    [
        ('f0(city="Bern")', True),
        ('f0(day=true, city="Bern", days=2)', True),
        ("f1()", True),
        ("f2()", True),
        ("f2(k3=1, k59=2)", True),
        ("f3(k0=1, k5=1)", True),
        ("f3(k0=1)", False),
        ("f2(, k3=1)", False),
        ("f0()", False),
        ('f0(city="Bern", days=3)', False),
        ('f0(city="Bern", city="Bern")', False),
        ("f1()\nf1()", False),
    ],
)
def test_a_forced_call_follows_its_schema(dialect, calls, allowed):
    many = {"type": "object", "properties": {f"k{number}": {"type": "integer"} for number in range(60)}}
    request = dialect.forced(WEATHER, None, many, many | {"required": ["k5"]})
    assert request.can_write(OPEN + calls + CLOSE) == allowed


def test_whatever_is_written_under_the_grammar_is_a_valid_call(dialect):
    request = dialect.request(tools=[tool("f", WEATHER)], tool_choice="required")
    found = [request.calls(tokens) for seed in range(10) if (tokens := request.sample(seed))]
    assert len(found) > 5
    assert all(found)
    for _, arguments in sum(found, []):  # noqa: RUF017
        jsonschema.validate(arguments, WEATHER)


@pytest.mark.parametrize("name", ["read file", "g(x)", "l'heure"])
def test_a_forced_call_of_a_tool_whose_name_is_no_word_is_parsed(dialect, name):
    request = dialect.request(tools=[tool("f", WEATHER), tool(name, WEATHER)], tool_choice="required")
    reply = f'{OPEN}{name}(city="Bern")\nf(city="Oslo")\n{name}(city="Rome"){CLOSE}'
    assert request.can_write(reply)
    assert [called for called, _ in request.calls(dialect.spelled(reply))] == [name, "f", name]


def test_a_thinking_budget_cuts_a_mention_of_the_tag_but_no_call(tmp_path):
    turn = "add_generation_prompt -%}{{- '<|im_start|>assistant\n"
    thinking = template_file("olmo3_instruct").read_text().replace(turn, f"{turn}<think>")
    olmo = Dialect(tmp_path, None, chat_template=thinking)
    budget = len(olmo.tokenizer.encode(f"So {OPEN}")) + 1
    request = olmo.request(tools=[tool("weather", WEATHER)], thinking_token_budget=budget)
    assert request.can_write(f'So {OPEN}weather(city="Bern")\nweather(city="Oslo"){CLOSE}')
    assert not request.can_write(f"So {OPEN} is the tag that I need for it")


def test_a_strict_tool_is_enforced_on_every_line_and_another_is_free(dialect):
    request = dialect.request(tools=[tool("f", WEATHER, strict=True), tool("g", WEATHER)])
    assert request.can_write(f'f() {OPEN}g(other=[1], more=2)\ng()\nf(city="Bern"){CLOSE} Done.')
    assert not request.can_write(f"{OPEN}g()\nf(){CLOSE}")


def test_a_tool_loop_is_served_and_reuses_its_calls(tmp_path):
    folder = write_checkpoint(tmp_path, tiny_model("olmo_hybrid"), "olmo3_instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([OPEN, CLOSE])
    tokenizer.save_pretrained(folder)
    body = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [tool("f", WEATHER)], "max_tokens": 80}
    with serve(folder, "--kv-tokens", 4096, "--snapshots", 16, "--threads", 1) as server:
        with dictating(server, f'{OPEN}f(days=2, city="Bern")\nf(city="Oslo"){CLOSE}'):
            first = server.post("/v1/chat/completions", **body)
        (choice,) = first["choices"]
        calls = choice["message"]["tool_calls"]
        arguments = [json.loads(call["function"]["arguments"]) for call in calls]
        assert (choice["finish_reason"], arguments) == ("tool_calls", [{"days": 2, "city": "Bern"}, {"city": "Oslo"}])
        calls[0]["function"]["arguments"] = json.dumps(arguments[0], sort_keys=True)
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "No."} for call in calls]
        body["messages"] += [choice["message"], *results]
        second = server.post("/v1/chat/completions", **body | {"max_tokens": 1})
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > first["usage"]["total_tokens"] - 18


def test_a_reply_cannot_hold_the_token_that_ends_only_the_last_turn(tmp_path):
    olmo = Dialect(tmp_path, "olmo3_instruct", eos_token="<|endoftext|>")
    turns = [("user", "Go."), ("assistant", "a<|endoftext|>b"), ("user", "Again.")]
    prompt = olmo.request(messages=[{"role": role, "content": text} for role, text in turns]).prompt
    assert "a<|endoftext|>b" in prompt.text
    assert olmo.end not in prompt.token_ids
