"""A reply that is parsed, handled as clients handle it, and sent back gives the tokens that the model wrote."""

import json

import hypothesis.strategies as st
import pytest
from hypothesis import given

from chat_models import function, said, tool_step
from replies import as_json, xml
from samebits_chat_templates import CallArguments, CallStart, ChatError, from_openai_chat

STRING = {"type": "string"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": dict.fromkeys("azm", STRING)}}}]
QUERY = said("user", "Go.")
CLIENTS = {
    "echoes": lambda text: text,
    "sorts keys": lambda text: json.dumps(json.loads(text), sort_keys=True),
    "reverses keys": lambda text: json.dumps(dict(reversed(json.loads(text).items()))),
    "is JavaScript": lambda text: json.dumps(json.loads(text, parse_float=lambda n: json.loads(n.removesuffix(".0")))),
}
clients = pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)


def lost_tokens(template, written, client, **ending):
    """`written` is the tokens of one call. Returns those that the next prompt does not repeat."""
    request = {"messages": [QUERY], "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    chat = from_openai_chat(request)
    prompt = template.render(chat)
    parser = template.token_parser(chat, prompt)
    start, *pieces = [delta for token in written for delta in parser.push(token)] + parser.finish(**ending)
    assert (type(start), set(map(type, pieces))) == (CallStart, {CallArguments})
    call_id = f"call_0123456789ab{start.id_suffix}"
    assert len(call_id) < 40
    arguments = client("".join(piece.text for piece in pieces if not piece.cut_short))
    reply = said("assistant", "", tool_calls=[{"id": call_id, "function": {"name": "f", "arguments": arguments}}])
    following = from_openai_chat(request | {"messages": [QUERY, reply, said("tool", "", tool_call_id=call_id)]})
    repeated = template.render(following).token_ids[len(prompt.token_ids) :]
    return written[next((at for at, token in enumerate(written) if token != repeated[at]), len(written)) :]


@clients
@pytest.mark.parametrize(("name", "call"), [("qwen3_5_think", xml), ("qwen2_5", as_json), ("smollm2", as_json)])
@pytest.mark.parametrize(
    "values", [{"z": "1", "a": "2", "m": "3"}, {"z": "A line.\n" * 50, "a": "2"}, {"m": "1", "z": "x" * 300, "a": "3"}]
)
def test_the_order_of_keys_is_restored(published, name, call, values, client):
    assert lost_tokens(published(name), published(name).tokenizer.encode(call("f", **values)), client) == []


@clients
@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_8"])
@pytest.mark.parametrize(
    "value",
    [
        "true",
        "True",
        "null",
        "None",
        "2.0",
        "[1,2]",
        '{"z": 1, "a": [{"y": 2, "b": 3}]}',
        '[\n  "é"\n]',
        '["\\u00e9"]',
        "['a']",
    ],
)
def test_the_spelling_of_a_value_is_restored(published, name, value, client):
    template = published(name)
    assert lost_tokens(template, template.tokenizer.encode(xml("f", other=value, a="x")), client) == []


OBJECTS = st.recursive(
    st.integers(0, 9), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("bcd", max_size=2), inner)
)


@given(st.dictionaries(st.text("bcdefgh", min_size=1, max_size=3), OBJECTS, max_size=14))
def test_a_client_that_keeps_the_order_never_loses_it(published, values):
    template = published("qwen2_5")
    assert lost_tokens(template, template.tokenizer.encode(as_json("f", **values)), CLIENTS["echoes"]) == []


@pytest.mark.parametrize("value", ["</think>", "<tool_call> and </tool_call>"])
def test_tags_in_a_value_come_back_as_the_model_wrote_them(qwen, value):
    encode = qwen.tokenizer.encode
    as_tokens = encode(xml("f", a=value))
    before, after = xml("f", a="VALUE").split("VALUE")
    plain = qwen.render(from_openai_chat({"messages": [said("user", f"x\n{value}\nx")]})).token_ids
    spelled = plain[plain.index(*encode("<")) : len(plain) - plain[::-1].index(*encode("x")) - 1]
    assert qwen.tokenizer.decode(spelled) == f"{value}\n"
    for written in (as_tokens, encode(before) + spelled + encode(after.removeprefix("\n"))):
        assert lost_tokens(qwen, written, CLIENTS["sorts keys"]) == []


@pytest.mark.parametrize(("name", "call"), [("qwen3_5_think", xml), ("qwen2_5", as_json)])
def test_a_call_cut_at_any_token_is_accepted_back_and_loses_only_its_last_tokens(published, name, call):
    template, items = published(name), [1, {"k": 'é "q"'}, 2.5]
    written = template.tokenizer.encode(
        call("f", z='a "b"\\ é', other=json.dumps(items, ensure_ascii=False) if call is xml else items)
    )
    named = next(
        cut for cut in range(len(written)) if template.tokenizer.decode(written[:cut]).endswith(("f>\n", '"f",'))
    )
    for cut in range(named, len(written)):
        lost = template.tokenizer.decode(lost_tokens(template, written[:cut], CLIENTS["echoes"], cut_short=True))
        assert len(lost) <= len("<parameter=other>"), template.tokenizer.decode(written[:cut])


def test_every_start_of_an_object_is_accepted_and_nothing_else():
    def sent_back(arguments):
        reply = said("assistant", "", tool_calls=[{"id": "a", "function": {"name": "f", "arguments": arguments}}])
        return from_openai_chat({"messages": [QUERY, reply]}).messages[1].calls[0].arguments

    whole = json.dumps({"a": 'x"\\é{[', "b": [-1.5e-7, True, None, {"c": []}], "d": False}, indent=1)
    for cut in range(len(whole)):
        assert list(sent_back(whole[:cut])) in ([], [""], ["a"], ["a", ""], ["a", "b"], ["a", "b", ""], ["a", "b", "d"])
    assert sent_back('{"a": "x\\u00') == {"a": "x"}
    for broken in ('{"a" 1', '{"a": x', '{"a": 1}}', '{"a": "\\uZZ', "[1", "ls -l"):
        with pytest.raises(ChatError, match="not valid JSON"):
            sent_back(broken)


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_8", "gemma3"])
def test_a_chat_needs_no_user_turn(render, name):
    loop = [said("system", "Do the job."), *tool_step(1), *tool_step(2)]
    first, second = (render(messages, name, tools=[function()]) for messages in (loop[:3], loop))
    assert second.token_ids[: first.fork] == first.token_ids[: first.fork]
    assert all(word in second.text for word in ("Do the job.", "1.txt", "Result 2."))
    assert "Alone." in render([said("system", "Alone.")], name).text


def test_tools_are_described_where_the_template_prints_none(render):
    messages = [said("system", "Be brief."), QUERY, *tool_step(1), said("tool", "More.", tool_call_id="other")]
    head, _, body = render(messages, "smollm2", tools=[function()]).text.partition("<|im_end|>\n")
    assert head.startswith("<|im_start|>system\nBe brief.\n\n")
    assert json.dumps(function()) in head
    assert body == (
        f"<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n{as_json('read', path='1.txt')}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nResult 1.\n</tool_response>\n<tool_response>\nMore.\n</tool_response>"
        "<|im_end|>\n<|im_start|>assistant\n"
    )
    assert "1.txt" in render(messages, "smollm2").text
    unused = render([QUERY], "smollm2", tools=[function()], tool_choice="none")
    assert unused.token_ids == render([QUERY], "smollm2").token_ids
