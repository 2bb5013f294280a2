"""The promise, on real kernels and tiny checkpoints with random weights.

The reference has no cache and one thread, and serves one request at a time. Answers are compared with `==`.
"""

import contextlib
import itertools

import pytest

from checkpoints import FAMILIES, tiny_model, write_checkpoint
from samebits_engine import Engine, EngineOptions
from samebits_engine._models.transformer import Transformer
from samebits_engine._runner.cpu.runner import CpuRunner
from stepping import Stepper, bits, request, text

YARN = {"rope_type": "yarn", "factor": 512.0, "original_max_position_embeddings": 64}
SYSTEM = text(1, 70)
POOLS = {"kv_tokens": 8192, "snapshots": 128, "max_running": 8}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "min_p": 0.01, "seed": 7, "top_logprobs": 3}
PENALISED = SAMPLED | {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.3}


@pytest.fixture(scope="module", params=[*FAMILIES, "yarn"])
def folder(request, tmp_path_factory):
    model = tiny_model("qwen3", rope_parameters=YARN) if request.param == "yarn" else tiny_model(request.param)
    return write_checkpoint(tmp_path_factory.mktemp("model"), model)


@pytest.fixture(scope="module")
def cold(folder):
    """The cases of a test ask the same, so each answer is computed once."""
    known = {}

    def answers(*requests):
        if (key := repr(requests)) not in known:
            known[key] = bits(engine.generate(requests))
        return known[key]

    with Engine(folder, EngineOptions(prefix_cache=False, threads=1, max_running=1, kv_tokens=1024)) as engine:
        yield answers


@pytest.fixture
def start(folder):
    with contextlib.ExitStack() as stack:
        yield lambda threads=2, **options: Stepper(
            stack.enter_context(contextlib.closing(CpuRunner(folder, threads))), **POOLS | options
        )


def cached(completions):
    return [each.cache_report.cached_tokens for each in completions]


def test_32_prompts_at_concurrency_1_8_1_8(start, cold):
    requests = [request(SYSTEM + text(n, 3 + 5 * n), 8, sampling={"top_logprobs": 2}) for n in range(32)]
    expected, engine = cold(*requests), start()
    for round_number, concurrency in enumerate([1, 8, 1, 8]):
        groups = [requests[first : first + concurrency] for first in range(0, 32, concurrency)]
        completions = [completion for group in groups for completion in engine.run(*group)]
        if round_number:
            assert cached(completions) == [(len(each.prompt) - 1) // 16 * 16 for each in requests]
        else:
            assert min(cached(completions)[2:]) == 64
        assert bits(completions) == expected


@pytest.mark.parametrize("chunk_tokens", [16, 17, 33, 48, 100, 257])
def test_any_chunk_size(start, cold, chunk_tokens):
    requests = [request(text(n, length), 6, score_prompt=True) for n, length in enumerate([300, 5, 48, 129])]
    engine = start(chunk_tokens=chunk_tokens)
    completions = engine.run(*requests)
    assert engine.stats.prefill_cuts > 0
    assert bits(completions) == cold(*requests)


@pytest.mark.parametrize(
    ("options", "cuts"),
    [({"threads": 1}, 5), ({"threads": 2}, 2), ({"paced_tokens": 40}, 11), ({"paced_tokens": 512}, 0)],
)
def test_any_pace_of_a_prefill_beside_a_stream(start, cold, options, cuts):
    stream, long = request(text(1, 10), 20), request(text(2, 384), 1)
    engine = start(chunk_tokens=512, **options)
    first = engine.submit(stream)
    engine.step()
    second = engine.submit(long)
    engine.drain()
    assert engine.stats.prefill_cuts == cuts
    assert bits([*first.completions, *second.completions]) == cold(stream, long)


@pytest.mark.parametrize("score_prompt", [False, True])
def test_chunks_whose_outputs_are_unread_skip_work_and_change_no_bit(start, cold, monkeypatch, score_prompt):
    long, fill_cache, skipping = request(text(1, 150), 4, score_prompt=score_prompt), Transformer.fill_cache, []
    monkeypatch.setattr(Transformer, "fill_cache", lambda self, batch: skipping.append(1) or fill_cache(self, batch))
    assert bits(start(chunk_tokens=64).run(long)) == cold(long)
    assert bool(skipping) != score_prompt


@pytest.mark.parametrize("gap", [0, 1, 5])
def test_every_arrival_order(start, cold, gap):
    requests = [request(SYSTEM + text(n, 20 + 30 * n), 20, sampling=SAMPLED, anchors=[70]) for n in range(3)]
    expected, engine = cold(*requests), start(chunk_tokens=48)
    for order in itertools.permutations(range(3)):
        engine.scheduler.flush()
        tickets = {}
        for index in order:
            tickets[index] = engine.submit(requests[index])
            engine.step(gap)
        assert engine.stats.running + engine.stats.waiting > 1
        engine.drain()
        assert [cached(tickets[index].completions) for index in order] == [[0], [64], [64]]
        assert [bits(tickets[index].completions)[0] for index in range(3)] == expected


@pytest.mark.parametrize("options", [{}, {"prefix_cache": False}, {"snapshots": 1, "chunk_tokens": 16}])
@pytest.mark.parametrize("sampling", [{}, PENALISED], ids=["greedy", "penalised"])
def test_preemption(start, cold, sampling, options):
    requests = [request(text(n, 30 + n), 70, sampling=sampling) for n in range(4)]
    engine = start(kv_tokens=256, **options)
    completions = engine.run(*requests)
    assert engine.stats.preemptions >= 2
    assert engine.stats.preempted_tokens > 0
    assert bits(completions) == cold(*requests)


def test_the_choices_of_a_seeded_request(start, cold):
    asked = request(SYSTEM, 12, sampling=PENALISED | {"n": 4, "logit_bias": {20: 2.5}})
    completions = start().run(asked)
    assert cached(completions) == [0, 64, 64, 64]
    assert len({each.tokens for each in completions}) == 4
    assert bits(completions) == cold(asked)


def test_generated_tokens_score_the_same_as_a_prompt(start):
    engine = start(chunk_tokens=32)
    reply = engine.one(request(SYSTEM, 40, sampling=PENALISED))
    scored = engine.one(request(SYSTEM + reply.token_ids, 0, sampling={"top_logprobs": 3}, score_prompt=True))
    assert scored.cache_report.recomputed["scoring"] == 110
    assert scored.prompt_scores[-40:] == reply.tokens


@pytest.mark.parametrize("length", [96, 97, 111])
def test_a_repeat_a_sibling_and_next_turns_each_lose_at_most_a_grid_step(start, cold, length):
    engine, chat = start(), text(2, length)
    first = request(chat + text(3, 20), 40, fork=length)
    ticket = engine.submit(first)
    engine.step(2)
    sibling = request(chat + text(4, 30), 2)
    sibling_ticket = engine.submit(sibling)
    engine.step(2)
    assert (len(ticket.completions), len(sibling_ticket.completions)) == (0, 1)
    engine.drain()

    with_reply = [*first.prompt, *ticket.completions[0].token_ids]
    later = [first, request(chat + text(5, 60)), request(with_reply + text(6, 25))]
    completions = [*sibling_ticket.completions, *map(engine.one, later)]
    reusable = [length, len(first.prompt), length, len(with_reply)]
    assert all(0 <= could - did <= 16 for could, did in zip(reusable, cached(completions), strict=True))
    assert bits(completions) == cold(sibling, *later)


def test_a_wrong_snapshot_would_change_the_answer(start, cold):
    """Without this, the tests above could pass on a model that has forgotten its state."""
    engine, asked = start(), request(SYSTEM)
    engine.run(asked)
    begin = engine.backend.begin
    engine.backend.begin = lambda slot, snapshot: begin(slot, None)
    completion = engine.one(asked)
    assert cached([completion]) == [64]
    assert (bits([completion]) != cold(asked)) == (engine.backend.info.snapshot_bytes > 0)
