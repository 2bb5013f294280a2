"""Loading, options, reasoning switches, prefill, the sandbox and the fingerprint."""

import datetime
import json
import sys
import threading
import time

import pytest
import transformers

from chat_models import said, template_file, tool_step, write_chat_model
from samebits_chat_templates import ChatError, ChatTemplate, LoadError, from_anthropic, from_openai_chat

QUERY = said("user", "Query.")
CHAT = from_openai_chat({"messages": [QUERY]})


@pytest.mark.parametrize(
    ("name", "fields", "ending", "is_open"),
    [
        ("qwen3_5_think", {}, "assistant\n<think>\n", True),
        ("qwen3_5_think", {"thinking": {"type": "disabled"}}, "</think>\n\n", False),
        ("qwen3_5_think", {"reasoning_effort": "none"}, "</think>\n\n", False),
        ("qwen3_5_nothink", {}, "</think>\n\n", False),
        ("qwen3_5_nothink", {"thinking": {"type": "adaptive"}}, "<think>\n", True),
        ("qwen3_5_nothink", {"reasoning_effort": "low"}, "<think>\n", True),
        ("qwen3_8", {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "\n\n", False),
        ("qwen3", {}, "assistant\n", False),
        ("deepseekv3_v5", {"reasoning_effort": "high"}, "<think>", True),
    ],
)
def test_thinking_is_switched_in_the_templates_own_way(name, fields, ending, is_open, render):
    prompt = render([said("user", "Unclosed <think>")], name, **fields)
    assert prompt.text.endswith(ending)
    assert prompt.reasoning_open is is_open


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("qwen3_8", "minimal", "set to low."),
        ("qwen3_8", "low", "set to low."),
        ("qwen3_8", "high", "set to xhigh."),
        ("qwen3_8", "max", "set to xhigh."),
        ("gptoss", "high", "Reasoning: high"),
        ("gptoss", "none", "Reasoning: minimal"),
        ("mistral_medium_3_5", "low", '"high"'),
        ("mistral_medium_3_5", "none", '"none"'),
    ],
)
def test_effort_becomes_the_nearest_that_the_template_takes(name, effort, shown, render):
    assert shown in render([QUERY], name, reasoning_effort=effort).text


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3", "smollm2", "llama3_1"])
@pytest.mark.parametrize("start", ["The answer is", "The answer is "])
def test_a_prefill_is_continued_as_transformers_does(name, start, render, model_folder):
    messages = [QUERY, said("assistant", start)]
    expected = transformers.AutoTokenizer.from_pretrained(model_folder).apply_chat_template(
        messages, chat_template=template_file(name).read_text(), continue_final_message=True, tokenize=False
    )
    prompt = render(messages, name, continue_final_message=True)
    assert (prompt.text, prompt.reasoning_open) == (expected, False)
    assert prompt.fork == render([QUERY], name).fork


def test_reasoning_can_be_continued(qwen):
    thought = said("assistant", [{"type": "thinking", "thinking": "First,"}])
    prompt = qwen.render(from_anthropic({"messages": [QUERY, thought]}))
    assert prompt.text.endswith("assistant\n<think>\nFirst,")
    assert prompt.reasoning_open


def test_an_empty_prefill_asks_for_a_whole_reply(qwen):
    assert qwen.render(from_anthropic({"messages": [QUERY, said("assistant", "")]})) == qwen.render(CHAT)


def test_the_generation_prompt_can_be_left_out(render):
    assert render([QUERY], add_generation_prompt=False).text == "<|im_start|>user\nQuery.<|im_end|>\n"


def test_a_templates_refusal_is_a_bad_request(from_source):
    template = from_source("{{ raise_exception('It has ' ~ messages | length ~ ' of them.') }}")
    with pytest.raises(ChatError, match=r"^messages: .*It has 1 of them") as refusal:
        template.render(from_openai_chat({"messages": [said("system", "Alone.")]}))
    assert refusal.value.field == "messages"


def test_a_schema_nested_beyond_pythons_limit_is_a_bad_request(render):
    schema = {}
    for _ in range(5000):
        schema = {"items": schema}
    with pytest.raises(ChatError, match="nested too deeply"):
        render([QUERY], tools=[{"function": {"name": "f", "parameters": schema}}])


def test_the_date_is_an_option(published):
    assert "Today Date: 01 Jan 2026" in published("llama3_2").render(CHAT).text
    assert "Today Date: 09 Apr 2031" in published("llama3_2", date=datetime.date(2031, 4, 9)).render(CHAT).text


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% for a in range(99999) %}{% for b in range(99999) | select %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('a') }}", "longer than"),
        ("{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}", "longer than"),
        ("{% set s = 'a' * 1000000 %}{% for _ in range(9999) %}{{ s }}{% endfor %}", "longer than"),
        ("{{ 'a' * 10 ** 12 }}", "longer than"),
        ("{{ 'a'.ljust(10 ** 9) | length }}", "longer than"),
        ("{{ 'a' | center(1000000000) | length }}", "longer than"),
        ("{{ ('a' * 99999) | replace('a', 'b' * 99999) | length }}", "longer than"),
        ("{{ ('a' * 99999).replace('a', 'b' * 99999) | length }}", "longer than"),
        ("{{ range(99999) | join('b' * 99999) | length }}", "longer than"),
        ("{{ ('%99999999s' % 'a') | length }}", "longer than"),
        ("{{ '%(a)99999999s' | format(a=1) | length }}", "longer than"),
        ("{{ '{:>99999999}'.format('a') | length }}", "longer than"),
        ("{{ '{:{}}'.format('a', 99999999) | length }}", "width"),
        ("{{ ('%*s' % (99999999, 'a')) | length }}", "width"),
        ("{{ '\t'.expandtabs(tabsize=99999999) | length }}", "longer than"),
        ("{{ 'a' | indent(99999999) | length }}", "longer than"),
        ("{{ [1] | tojson(indent=99999999) | length }}", "longer than"),
        ("{{ [1] | batch(99999999, 0) | list | length }}", "longer than"),
        ("{{ [1] | slice(9999999) | list | length }}", "longer than"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].__class__.__mro__ }}", "unsafe"),
        ("{{ namespace().__class__.__mro__ }}", "unsafe"),
        ("{% for m in messages %}{{ loop.__class__.__mro__ }}{% endfor %}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].pop('role') }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ messages | random }}", "No filter named 'random'"),
    ],
)
def test_the_sandbox_stops_a_runaway_or_unsafe_template(body, reason, from_source):
    template = from_source("{% if go %}" + body + "{% endif %}")
    with pytest.raises(ChatError, match=reason):
        template.render(from_openai_chat({"messages": [QUERY], "chat_template_kwargs": {"go": True}}))


def test_ordinary_formatting_is_left_alone(from_source):
    source = (
        "{{ '%3d' % (7 % 4) }}{{ '%s: %s' | format(1, 2) }}{{ '{}: {:>2}'.format(3, 4) }}{{ 'a' | indent(1, true) }}"
    )
    source += "{{ [1, 2, 3] | batch(2) | list }}{{ [1, 2] | slice(2) | list }}{{ '{{\"a\": {}}}'.format(5) }}"
    assert from_source(source).render(CHAT).text == '  31: 23:  4 a[[1, 2], [3]][[1], [2]]{"a": 5}'


def test_generation_tags_change_nothing(from_source):
    assert from_source("a{% generation %}b{% endgeneration %}c").render(CHAT).text == "abc"


def turns_during(job):
    """How often this thread gets to run while another does the job."""
    interval, turns, finished = sys.getswitchinterval(), 0, []
    worker = threading.Thread(target=lambda: finished.append(job()))
    sys.setswitchinterval(1000)  # Now a thread keeps the GIL until it lets go.
    try:
        worker.start()
        while not finished and worker.is_alive():
            turns += 1
            time.sleep(1e-5)
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    return turns


def test_tokenising_lets_other_threads_run(qwen):
    """If the GIL were held, this thread would run only a few times, during imports and system calls."""
    text = "the file is read " * 50_000
    assert turns_during(lambda: sum(range(3_000_000))) == 0
    assert turns_during(lambda: qwen.tokenizer.encode(text)) > 30
    assert turns_during(lambda: qwen.render(from_openai_chat({"messages": [said("user", text)]}))) > 30


def test_the_fingerprint_names_the_part_that_differs(published, qwen, tmp_path):
    def differing(template):
        return [
            part for part, value in template.fingerprint.as_json().items() if qwen.fingerprint.as_json()[part] != value
        ]

    assert differing(published("qwen3_8")) == ["digest", "template"]
    assert differing(published("qwen3_5_think", inline_system="hoist")) == ["digest", "options"]
    assert differing(published("qwen3_5_think", date=datetime.date(2031, 4, 9))) == ["digest", "options"]
    assert differing(ChatTemplate.load(write_chat_model(tmp_path, eos_token="<|endoftext|>"))) == [
        "digest",
        "tokenizer",
    ]


def test_files_saved_another_way_load_the_same(qwen, model_folder, tmp_path):
    for path in model_folder.iterdir():
        text = path.read_text(encoding="utf-8")
        text = json.dumps(json.loads(text), indent=1) if path.suffix == ".json" else text.removesuffix("\n") + "\n"
        (tmp_path / path.name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    copy, chat = ChatTemplate.load(tmp_path), from_openai_chat({"messages": [QUERY, *tool_step(1)]})
    assert (copy.fingerprint, copy.render(chat)) == (qwen.fingerprint, qwen.render(chat))


@pytest.mark.parametrize("stored", ["{{ eos_token }}", [{"name": "default", "template": "{{ eos_token }}"}]])
def test_older_layouts_keep_the_template_and_tokens_in_the_config(stored, qwen, tmp_path):
    size = qwen.tokenizer.size
    added = {str(size): {"content": "<late>", "special": True}}
    folder = write_chat_model(
        tmp_path, None, chat_template=stored, eos_token={"content": "<late>"}, added_tokens_decoder=added
    )
    assert ChatTemplate.load(folder).render(CHAT).token_ids == [size]


def test_the_token_that_ends_a_turn_stops_a_reply(tmp_path):
    template = ChatTemplate.load(write_chat_model(tmp_path, eos_token="<|endoftext|>"))
    assert sorted(template.tokenizer.decode([stop]) for stop in template.stop_ids) == ["<|endoftext|>", "<|im_end|>"]


def test_a_model_with_no_template_still_tokenises(tmp_path):
    template = ChatTemplate.load(write_chat_model(tmp_path, None))
    assert template.tokenizer.decode(template.tokenizer.encode("the file")) == "the file"
    with pytest.raises(ChatError, match="no chat template"):
        template.render(CHAT)


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("tokenizer.json", None, r"cannot read .*tokenizer\.json"),
        ("tokenizer.json", b"{}", r"tokenizer\.json is not a tokenizer"),
        ("tokenizer_config.json", b"{", r"tokenizer_config\.json is not valid JSON"),
        ("chat_template.jinja", b"a\n{% if %}", "error on line 2"),
        ("chat_template.jinja", b"\xff", r"chat_template\.jinja is not UTF-8"),
    ],
)
def test_a_broken_file_is_named(file, content, reason, tmp_path):
    path = write_chat_model(tmp_path) / file
    path.unlink()
    if content:
        path.write_bytes(content)
    with pytest.raises(LoadError, match=reason):
        ChatTemplate.load(tmp_path)


def test_a_missing_folder_is_named(tmp_path):
    for name in (tmp_path / "absent", "~no-such-user/absent", "x" * 300 + "absent"):
        with pytest.raises(LoadError, match="absent is not a folder"):
            ChatTemplate.load(name)
