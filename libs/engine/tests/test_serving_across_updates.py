"""Traffic across updates of a tiny hybrid's weights and adapters, on real kernels and pools that are too small.

Every answer is compared with that of an engine without a cache that was started on the weights that it names.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from adapters import write_adapter
from checkpoints import hybrid_model
from samebits_engine import CheckpointError, Finished, FinishReason, TierOptions
from samebits_engine._api.completion import gather
from stepping import account, bits, request, text
from updating import save, small_engine
from waiting import wait_until

pytestmark = pytest.mark.slow

SAMPLED = {"temperature": 1, "top_logprobs": 2}
PLAIN = request(text(1, 70), 8, sampling=SAMPLED)
ADAPTED = attrs.evolve(PLAIN, adapter="x")
JOB = [
    attrs.evolve(PLAIN, sampling=attrs.evolve(PLAIN.sampling, max_tokens=50, n=2)),
    request(text(1, 70), 50, sampling=SAMPLED, adapter="x"),
    request(text(2, 40), 8, score_prompt=True, adapter="y"),
]
EAGER = {"prefetch_threshold": 0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    weights = {name: save(folder / name, hybrid_model(seed)) for seed, name in enumerate(["old", "new"])}
    return weights | {name: write_adapter(folder / name, hybrid_model(), seed) for seed, name in enumerate("xy")}


def start(files, weights="old", **options):
    engine = small_engine(files[weights], **options)
    for name in "xy":
        engine.load_adapter(name, files[name])
    return engine


def answers(completions):
    return bits(completions), [each.fingerprint for each in completions]


@pytest.fixture(scope="module")
def cold(files):
    """For each of the weights, the answers to `JOB`, `PLAIN` and `ADAPTED`."""
    expected = {}
    for weights in ("old", "new"):
        with start(files, weights, prefix_cache=False, max_running=1) as engine:
            expected[weights] = [answers(engine.generate(asked)) for asked in (JOB, [PLAIN], [ADAPTED])]
    assert len({tokens for each in expected.values() for ([(tokens, _, _)], _) in each[1:]}) == 4
    return expected


def pause_at(engine, pool, happened):
    """Submit `JOB`, and pause after the first step that makes `happened` true of its events."""
    events, pausing = [], []

    def listen(arrived):
        events.extend(arrived)
        if not pausing and happened(events):
            pausing.append(pool.submit(engine.pause))
            wait_until(lambda: engine._core._commands)

    job = engine.submit(JOB, listen)
    wait_until(lambda: pausing)
    pausing[0].result()
    return job, events


def finished(events):
    wait_until(lambda: sum(isinstance(event, Finished) for event in events) == 4)
    return gather(events)


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_a_job_goes_on_through_updates_that_change_nothing_and_ends_at_one_that_does(files, cold, speculate):
    options = {"max_loras": 1, "max_running": 4, "kv_tokens": 192, "chunk_tokens": 32, "speculate": speculate}
    with start(files, **options) as engine, ThreadPoolExecutor() as pool:
        _, events = pause_at(engine, pool, lambda events: len(events) > 10)
        engine.update_weights(files["old"])
        with pytest.raises(CheckpointError):
            engine.update_weights({})
        engine.resume()
        assert answers(finished(events)) == cold["old"][0]
        assert min(engine.stats().preemptions, engine.stats().adapter_swaps - 2) > 0

        job, events = pause_at(engine, pool, lambda events: len(events) > 10)
        engine.update_weights(files["new"])
        ended = finished(events)
        assert ended[0].finish_reason is FinishReason.WEIGHTS_UPDATED
        for got, (tokens, _, _) in zip(ended, cold["old"][0][0], strict=True):
            assert got.tokens == tokens[: len(got.tokens)]
        job.resubmit((again := []).extend)
        engine.resume()
        assert answers(finished(again)) == cold["new"][0]


def test_generate_gives_the_answers_of_the_last_weights_alone(files, cold):
    with start(files, max_loras=1, chunk_tokens=16) as engine, ThreadPoolExecutor() as pool:
        forward, steps = engine._backend.forward, itertools.count()

        def update_behind_some_steps(chunks):
            if weights := {1: "new", 30: "old", 60: "new"}.get(next(steps)):
                pool.submit(engine.update_weights, files[weights])
                wait_until(lambda: engine._core._commands)
            return forward(chunks)

        engine._backend.forward = update_behind_some_steps
        assert answers(engine.generate(JOB)) == cold["new"][0]
        stats = engine.stats()
        assert (stats.weight_updates, stats.restarts > 0, stats.finished["weights_updated"] > 0) == (3, True, True)


@pytest.mark.parametrize("tier", ["device", "host", "storage"])
def test_earlier_weights_and_a_reloaded_adapter_find_their_state(files, cold, tmp_path, tier):
    options = {
        "device": {"kv_tokens": 1024, "snapshots": 16},
        "host": {"kv_tokens": 80, "tiers": TierOptions(host_cache=2**24)},
        "storage": {"kv_tokens": 80, "store": tmp_path, "tiers": TierOptions(write_policy="back", **EAGER)},
    }
    with start(files, **options[tier]) as engine:

        def served(weights):
            engine.update_weights(files[weights])
            got = [engine.generate([asked]) for asked in (PLAIN, ADAPTED)]
            assert [answers(each) for each in got] == cold[weights][1:]
            return [account(each) for [each] in got]

        assert served("old") == [{"new": 70}, {"other_weights": 70}]
        assert served("new") == [{"other_weights": 70}] * 2
        engine.unload_adapter("x")
        engine.load_adapter("x", files["x"])
        wait_until(lambda: not engine._core._control.busy)
        assert served("old") == [{tier: 64, "alignment": 6}] * 2


def test_a_fresh_engine_reads_what_an_updated_one_stored(files, cold, tmp_path):
    options = {"store": tmp_path, "tiers": TierOptions(write_policy="back", **EAGER)}
    with start(files, **options) as engine:
        engine.generate([PLAIN, ADAPTED])
        engine.update_weights(files["new"])
        engine.generate([PLAIN, ADAPTED])
    for weights in ("old", "new"):
        with start(files, weights, **options) as engine:
            got = [engine.generate([asked]) for asked in (PLAIN, ADAPTED)]
        assert [answers(each) for each in got] == cold[weights][1:]
        assert [account(each)["storage"] for [each] in got] == [64, 64]
