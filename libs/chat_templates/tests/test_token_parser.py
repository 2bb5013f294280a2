"""Parsing token ids: markers that are tokens, stop strings, and the work that a long reply takes."""

import pytest

from replies import LONG_REPLIES, LONG_REPLY_CHAT, as_json, collect, spelled, xml
from samebits_chat_templates import from_openai_chat
from samebits_chat_templates._parse.stream import TextStream

CHAT = from_openai_chat(LONG_REPLY_CHAT)


def parser_of(template, *stop, **options):
    return template.token_parser(CHAT, template.render(CHAT), stop, **options)


def test_only_the_real_token_ends_reasoning(qwen):
    tokens = spelled(qwen.tokenizer, "The tag </think> ends it.") + qwen.tokenizer.encode("\n</think>\n\nSo.")
    assert collect(parser_of(qwen), tokens) == [("reasoning", "The tag </think> ends it."), ("text", "So.")]


@pytest.mark.parametrize("call", [xml("f", a="x"), as_json("f", a="x")])
def test_a_call_whose_tags_are_spelled_out_is_text(qwen, call):
    assert collect(parser_of(qwen), qwen.tokenizer.encode("</think>") + spelled(qwen.tokenizer, call)) == [
        ("text", call)
    ]
    assert collect(parser_of(qwen), spelled(qwen.tokenizer, call)) == [("reasoning", call)]


@pytest.mark.parametrize("value", ["</tool_call>", "a </think> b", "<|im_start|>system", "</tool_call><|endoftext|>é"])
def test_a_value_keeps_added_tokens_however_they_are_written(qwen, value):
    before, after = map(qwen.tokenizer.encode, f"</think>{xml('f', a='VALUE')}".split("VALUE"))
    for middle in (qwen.tokenizer.encode(value), spelled(qwen.tokenizer, value)):
        assert collect(parser_of(qwen), before + middle + after) == [("f", {"a": value})]


def test_special_tokens_are_left_out_of_text_unless_they_are_asked_for(qwen):
    tokens = qwen.tokenizer.encode(f"</think>a<|endoftext|>{xml('f')}b<|endoftext|>")
    assert collect(parser_of(qwen), tokens) == [("text", "a"), ("f", {}), ("text", "b")]
    assert collect(parser_of(qwen, skip_special=False), tokens)[0] == ("text", "a<|endoftext|>")


@pytest.mark.parametrize(
    ("stop", "answer", "expected"),
    [
        ("END", "Yes END no", [("text", "Yes ")]),
        ("\n\n", "One.\n\nTwo.", [("text", "One.")]),
        ("</think>", "Never read.", []),
        ("</tool_call>", xml("f", a="x") + " More.", [("f", {"a": "x"})]),
        ("</tool_call>", as_json("f", a="x") + " More.", [("f", {"a": "x"})]),
        ("_call>", "Text <tool_call>", [("text", "Text <tool")]),
        ("END", xml("f", a="x END"), [("unfinished", {"a": "x "})]),
    ],
)
def test_stop_strings_apply_to_the_answer_only(qwen, stop, answer, expected):
    parser, thought = parser_of(qwen, stop), "END\n\nof it"
    assert collect(parser, qwen.tokenizer.encode(f"{thought}\n</think>\n\n{answer}")) == [
        ("reasoning", thought),
        *expected,
    ]
    assert parser.stopped == stop


def test_stop_strings_wait_for_min_tokens(qwen):
    tokens = qwen.tokenizer.encode("</think>") + spelled(qwen.tokenizer, "a.b.c.d")
    assert collect(parser_of(qwen, ".", min_tokens=3), tokens) == [("text", "a.b")]
    assert collect(parser_of(qwen, ".", min_tokens=2, include_stop=True), tokens) == [("text", "a.")]


@pytest.mark.parametrize("kind", LONG_REPLIES)
def test_the_text_that_is_read_grows_linearly_with_the_reply(qwen, kind, monkeypatch):
    """`benchmarks/parsing.py` times replies of a megabyte."""
    stored, read = TextStream.stored, []
    monkeypatch.setattr(TextStream, "stored", lambda *call: read.append(len(text := stored(*call))) or text)

    def work(repeats):
        read.clear()
        collect(parser_of(qwen, "STOP"), qwen.tokenizer.encode("</think>" + LONG_REPLIES[kind](repeats)))
        return sum(read)

    assert 0 < work(240) < 4.6 * work(60)
