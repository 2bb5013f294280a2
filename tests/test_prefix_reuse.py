"""Nothing is computed twice: a later request recomputes less than one grid step of what it shares."""

import pytest

from agent_loop import claude_code_loop
from checkpoints import IM_START, published_template
from servers import serve

GRID = 16
CHAT = [
    {"role": "system", "content": "You answer questions about rivers. " * 8},
    {"role": "user", "content": "Which is the longest, and how do we know? " * 3},
]
FIELDS = {"model": "any", "temperature": 0, "logprobs": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def cold(hybrid):
    with serve(hybrid, "--no-prefix-cache", "--threads", 1) as server:
        yield server


@pytest.fixture
def server(hybrid):
    with serve(hybrid) as running:
        yield running


def chat(server, messages):
    return server.openai.chat.completions.create(messages=messages, max_tokens=20, **FIELDS)


def assert_reuses_up_to_the_fork(server, cold, messages):
    fork = server.post("/tokenize", messages=CHAT)["fork"]
    assert fork > 400
    reply = chat(server, messages)
    assert reply.usage.prompt_tokens_details.cached_tokens > fork - GRID
    report = reply.cache_report
    assert sum(report["reused"].values()) + sum(report["recomputed"].values()) == reply.usage.prompt_tokens
    assert reply.choices == chat(cold, messages).choices


def test_a_repeated_prompt(server, cold):
    assert chat(server, CHAT).usage.prompt_tokens_details.cached_tokens == 0
    assert_reuses_up_to_the_fork(server, cold, CHAT)


def test_a_next_turn_whose_template_rewrites_the_reply(server, cold):
    chat(server, CHAT)
    turn = [
        {"role": "assistant", "reasoning_content": "Hm.", "content": "The Nile."},
        {"role": "user", "content": "Why?"},
    ]
    assert_reuses_up_to_the_fork(server, cold, CHAT + turn)


def test_a_sibling_that_arrives_while_the_first_request_decodes(server, cold):
    with server.openai.chat.completions.create(messages=CHAT, stream=True, **FIELDS) as first:
        next(first)
        assert_reuses_up_to_the_fork(server, cold, [*CHAT, {"role": "user", "content": "Give this chat a title."}])
        assert (server.metric("running"), server.metric("finished_choices_total")) == (1, 1)


@pytest.mark.parametrize(("flags", "reused"), [([], 0), (["--fork-token", IM_START], 96)])
def test_a_fork_token_anchors_prompts_of_token_ids(hybrid, flags, reused):
    prefix = [*range(110), IM_START]
    with serve(hybrid, *flags) as server:
        server.post("/v1/completions", prompt=prefix + [1] * 12, max_tokens=1)
        report = server.post("/v1/completions", prompt=prefix + [2] * 12, max_tokens=1)["cache_report"]
    assert (report["reused"]["device"], report["recomputed"]["no_snapshot"]) == (reused, 96 - reused)


def answer(server, request):
    """The reply, and its bits."""
    reply = server.post("/v1/messages", **request | {"stream": False, "max_tokens": 4, "seed": 1, "top_logprobs": 5})
    return reply, reply["logprobs"]


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6", "qwen3_8"])
def test_an_agents_tool_loop(hybrid, tmp_path, name):
    template = tmp_path / "template.jinja"
    template.write_text(published_template(name), encoding="utf-8")
    requests, new_chat = claude_code_loop(20), claude_code_loop(1, conversation=1)[0]
    with (
        serve(hybrid, "--template", template) as warm,
        serve(hybrid, "--template", template, "--no-prefix-cache") as cold,
    ):
        fork = 0
        for request in requests:
            reply, bits = answer(warm, request)
            assert reply["usage"]["cache_read_input_tokens"] > fork - GRID
            assert bits == answer(cold, request)[1]
            previous, fork = fork, warm.post("/tokenize", **request)["fork"]
            assert fork > previous + GRID

        first, second = (warm.post("/tokenize", **request)["tokens"] for request in (requests[0], new_chat))
        prefix = first.index(IM_START, 1)
        assert first[:prefix] == second[:prefix]
        assert first[: prefix + GRID] != second[: prefix + GRID]
        reply, bits = answer(warm, new_chat)
        assert reply["usage"]["cache_read_input_tokens"] > prefix - GRID
        assert bits == answer(cold, new_chat)[1]


def test_hoisting_system_messages_loses_the_prefix_and_the_report_says_so(hybrid):
    later = [*CHAT, {"role": "assistant", "content": "The Nile."}, {"role": "system", "content": "Be brief."}, CHAT[1]]
    with serve(hybrid, "--inline-system", "hoist") as server:
        fork = server.post("/tokenize", messages=CHAT)["fork"]
        chat(server, CHAT)
        assert chat(server, later).usage.prompt_tokens_details.cached_tokens < fork - len(CHAT[1]["content"])
