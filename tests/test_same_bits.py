"""The promise, over HTTP: every reply equals that of a server with no cache, one thread and one request at a time.

Replies are compared by each token's id, its log-probability and the five likeliest alternatives. With
CONTEXT_PARALLEL=1, each test also runs on two and on three context-parallel ranks.
"""

import contextlib
import functools
import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import serve
from thread_ranks import thread_ranks

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 11}
PENALISED = SAMPLED | {"presence_penalty": 0.7, "frequency_penalty": 0.5}
EXTRAS = {"ignore_eos": True, "return_token_ids": True}


def make_prompts():
    """32 prompts of uneven lengths, on four prefixes."""
    draw = random.Random(0)
    prefixes = [draw.choices(range(256), k=length) for length in (3, 47, 64, 210)]
    return [prefix + draw.choices(range(256), k=draw.randint(14, 90)) for _ in range(8) for prefix in prefixes]


PROMPTS = make_prompts()


def complete(server, prompt, extras=None, **fields):
    fields = {"max_tokens": 24, "logprobs": 5} | fields
    return server.complete(prompt=prompt, extra_body=EXTRAS | (extras or {}), **fields)


def bits(*replies):
    choices = [choice for reply in replies for choice in reply.choices]
    return [(choice.token_ids, choice.logprobs.token_logprobs, choice.logprobs.top_logprobs) for choice in choices]


def run(server, prompts, concurrency, **fields):
    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(lambda prompt: complete(server, prompt, **fields), prompts))


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def reference(hybrid):
    with serve(hybrid, "--no-prefix-cache", "--threads", 1, "--max-running", 1) as server:
        yield server
        assert server.metric("reused_tokens_total") == server.metric("prefill_cuts_total") == 0


@pytest.fixture(scope="module")
def expected(reference):
    return bits(*run(reference, PROMPTS, 1, **GREEDY))


@pytest.fixture(params=[1, 2, 3] if os.environ.get("CONTEXT_PARALLEL") else [1], ids="{} ranks".format)
def start(request, hybrid, tmp_path, monkeypatch):
    with thread_ranks(tmp_path, monkeypatch, {}):
        yield functools.partial(serve, hybrid, "--decode-context-parallel", request.param)


@pytest.fixture
def server(start):
    with start("--threads", 2) as running:
        yield running


def test_the_comparison_would_notice_a_state_that_is_wrong_in_its_first_token(reference, expected):
    assert len(PROMPTS[3]) > 200
    changed = [PROMPTS[3][0] ^ 1, *PROMPTS[3][1:]]
    assert bits(complete(reference, changed, **GREEDY)) != [expected[3]]


def test_concurrency_and_the_cache_change_nothing(server, expected):
    for turn, concurrency in enumerate((1, 8, 1, 8)):
        steps = server.metric("steps_total")
        replies = run(server, PROMPTS, concurrency, **GREEDY)
        assert (server.metric("steps_total") - steps < 32 * 24) == (concurrency > 1)
        assert (all if turn else any)(map(cached, replies))
        assert bits(*replies) == expected


@pytest.mark.parametrize("chunk_tokens", [16, 37, 100])
def test_the_size_of_a_step_changes_nothing(start, expected, chunk_tokens):
    with start("--chunk-tokens", chunk_tokens) as server:
        replies = run(server, PROMPTS, 8, **GREEDY)
        assert server.metric("prefill_cuts_total") > 0
    assert bits(*replies) == expected


@pytest.mark.parametrize("order", list(itertools.permutations([3, 7, 11])), ids=str)
def test_the_order_of_arrival_changes_nothing(server, expected, order):
    """Each request arrives once the one before it decodes, and none ends until all have been compared."""
    with contextlib.ExitStack() as stack:
        for index in order:
            stream = stack.enter_context(complete(server, PROMPTS[index], stream=True, max_tokens=20_000, **GREEDY))
            chunks = bits(*itertools.islice(stream, 24))
            assert tuple([item for chunk in chunks for item in chunk[part]] for part in range(3)) == expected[index]
        assert server.metric("running") == 3
        assert server.metric("reused_tokens_total") > 0


def test_prompts_that_arrive_together_share_their_head_and_change_nothing(server, expected):
    reply = complete(server, PROMPTS[3::4], **GREEDY)
    assert cached(reply) >= 7 * 208
    assert bits(reply) == expected[3::4]


@pytest.mark.parametrize("flags", [[], ["--no-prefix-cache"]], ids=["cache", "no cache"])
@pytest.mark.parametrize(
    "fields", [GREEDY, PENALISED | {"extras": {"repetition_penalty": 1.3}}], ids=["greedy", "penalties"]
)
def test_preemption_changes_nothing(start, reference, flags, fields):
    prompts = PROMPTS[0:24:4]
    with start("--kv-tokens", 512, *flags) as server:
        reply = complete(server, prompts, max_tokens=120, **fields)
        assert server.metric("preemptions_total") > 0
    assert bits(reply) == bits(*run(reference, prompts, 1, max_tokens=120, **fields))


def test_seeded_sampling_is_as_repeatable_as_greedy(server, reference, expected):
    fields = SAMPLED | {"n": 2, "extras": {"top_k": 40, "min_p": 0.01}}
    sampled = bits(*run(reference, PROMPTS[:8], 1, **fields))
    assert sampled[0] != sampled[1] != expected[0]
    assert bits(*run(server, PROMPTS[:8], 8, **fields)) == sampled
    replies = run(server, PROMPTS[:8], 8, **fields)
    assert all(map(cached, replies))
    assert bits(*replies) == sampled


def test_generated_tokens_score_the_same_as_a_prompt(server, expected):
    for prompt, (tokens, logprobs, alternatives) in zip(PROMPTS[:8], expected, strict=False):
        [scored] = complete(server, prompt + tokens, echo=True, max_tokens=0).choices
        assert scored.logprobs.token_logprobs[len(prompt) :] == logprobs
        assert scored.logprobs.top_logprobs[len(prompt) :] == alternatives


def test_a_hit_on_generated_tokens_changes_nothing(server, reference):
    longer = PROMPTS[1] + complete(server, PROMPTS[1], max_tokens=70, **SAMPLED).choices[0].token_ids + [1, 2, 3]
    reply = complete(server, longer, **GREEDY)
    assert cached(reply) > len(PROMPTS[1]) + 48
    assert bits(reply) == bits(complete(reference, longer, **GREEDY))
