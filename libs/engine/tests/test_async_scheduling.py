"""A step is queued before the last one's tokens are taken, and neither an answer nor the cache can tell."""

import contextlib

import attrs
import numpy as np
import pytest

from checkpoints import hybrid_model
from fake_backend import FakeBackend
from mtp_oracle import PlainMtp, add_mtp
from samebits_engine import ErrorKind, FinishReason
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cpu.runner import CpuRunner
from simulation import reuse_in_turn
from stepping import Stepper, bits, request, text


def pair(info=None, **options):
    """An engine that runs ahead, and one that does not."""
    backends = (FakeBackend(asynchronous=True, **info or {}) for _ in range(2))
    return [Stepper(each, async_scheduling=on, **options) for each, on in zip(backends, (True, False), strict=True)]


class OtherParity:
    """A constraint whose every mask depends on the token before. It allows nothing after `most` tokens."""

    def __init__(self, most=1000):
        self.tokens, self.most = [0], most

    def allowed(self):
        word = 0 if len(self.tokens) > self.most else 0x55555555 if self.tokens[-1] % 2 else 0x2AAAAAAA
        return np.full(3, word, np.int32)

    def accept(self, token):
        self.tokens.append(token)

    def rollback(self, count):
        del self.tokens[-count:]


def watch(backend):
    """A list that gets "queued n" when the layers of step n are queued, and "taken n" when its results are."""
    log, in_order = [], backend._in_order

    def steps():
        return sum(entry.startswith("queued") for entry in log)

    def taken(number, outputs):
        log.append(f"taken {number}")
        yield from outputs

    backend.before_forward = lambda chunks: log.append(f"queued {steps() + 1}")
    backend._in_order = lambda *arguments: taken(steps(), in_order(*arguments))
    return log


@pytest.mark.parametrize(
    "fields", [{}, {"constraint": OtherParity}, {"sampling": {"presence_penalty": 1}}], ids=["plain", "mask", "penalty"]
)
def test_each_step_is_queued_before_the_last_one_is_taken(fields):
    ahead, plain = pair(chunk_tokens=16)
    log, asked = watch(ahead.backend), request(text(1, 20), 3, **fields)
    assert bits(ahead.run(asked)) == bits(plain.run(asked))
    assert log == ["queued 1", "queued 2", "taken 1", "queued 3", "taken 2", "queued 4", "taken 3", "taken 4"]
    assert plain.backend.queued_ahead == 0


def test_requests_that_come_and_go_do_not_hold_up_the_others():
    ahead, _ = pair()
    ahead.submit(request(text(1, 5), 200))
    for seed in range(2, 12):
        ahead.step(5)
        ahead.submit(request(text(seed, 30), 50, sampling={"stop_token_ids": range(50)}))
    ahead.drain()
    assert (ahead.stats.finished["stop"], ahead.stats.steps, ahead.backend.queued_ahead) == (10, 200, 199)


@pytest.mark.parametrize("end", ["stop", "no token"])
@pytest.mark.parametrize("length", [27, 28, 29, 30])
def test_the_row_after_the_end_leaves_nothing_in_the_cache(end, length):
    """One of the lengths puts that row just before a grid point, where a snapshot is due."""
    results, prompt = [], text(1, 3)
    for engine in pair(max_running=1):
        tokens = pair()[1].one(request(prompt, 40, constraint=OtherParity)).token_ids
        if end == "stop":
            asked = request(prompt, 40, constraint=lambda: Ends(length), sampling={"stop_token_ids": [99]})
        else:
            asked = request(prompt, 40, constraint=lambda: OtherParity(length - 1))
        first = engine.one(asked)
        assert first.token_ids == tokens[: length - 1] + [99] * (end == "stop")
        later = engine.run(*(request([*prompt, *tokens[: length - 1], last, 5, 6]) for last in (7, 99)))
        reports = [each.cache_report for each in later]
        assert reports[0].reused["device"] >= 16
        results.append((bits([first, *later]), reports, engine.stats.computed_tokens))
    assert results[0] == results[1]


class Ends(OtherParity):
    """Forces token 99 as the last of `length`."""

    def __init__(self, length):
        super().__init__()
        self.length = length

    def allowed(self):
        return np.array([0, 0, 0, 1 << 3], np.int32) if len(self.tokens) == self.length else super().allowed()


def test_a_constraint_that_fails_ends_only_its_own_request():
    class Fails(OtherParity):
        def allowed(self):
            assert len(self.tokens) < 4
            return super().allowed()

    asked = request(text(1, 9), 9, constraint=Fails), request(text(2, 9), 9)
    ahead, plain = (engine.run(*asked) for engine in pair())
    assert bits(ahead) == bits(plain)
    assert [(len(each.tokens), each.error_kind) for each in ahead] == [(3, ErrorKind.CONSTRAINT_FAILED), (9, None)]


def test_preemption_changes_no_token():
    asked = [request(text(seed, 20), 70, constraint=OtherParity, sampling={"presence_penalty": 1}) for seed in range(4)]
    ahead, _ = pair(kv_tokens=160, chunk_tokens=16)
    assert bits(ahead.run(*asked)) == bits(pair()[1].run(*asked))
    assert ahead.stats.preemptions > 0
    assert ahead.backend.queued_ahead > ahead.stats.steps // 2


def test_a_snapshot_that_the_next_step_overwrites_is_not_cached():
    """A preempted request prefills its output again, and its constraint fails once the last chunk is queued."""

    class Fails(OtherParity):
        def allowed(self):
            assert not ahead.stats.preemptions
            return super().allowed()

    ahead, plain = pair(kv_tokens=160, chunk_tokens=32, snapshots=4)
    _, failed = ahead.run(request(text(1, 5), 150), request(prompt := text(2, 5), 150, constraint=Fails))
    assert failed.error_kind is ErrorKind.CONSTRAINT_FAILED
    later = request([*prompt, *failed.token_ids, 7])
    assert bits(ahead.run(later)) == bits(plain.run(later))


def test_a_fault_in_a_commit_is_not_taken_for_a_failed_step():
    """It must stop the engine: the rest of that batch would wait for ever."""
    ahead, _ = pair()
    ahead.submit(request(text(1, 5), 9), request(text(2, 5), 1))
    ahead.step()
    ahead.scheduler._cache.commit = lambda *arguments: 1 / 0
    with pytest.raises(ZeroDivisionError):
        ahead.step()


@pytest.mark.parametrize("half", ["hidden_states", "outputs"])
def test_a_step_that_cannot_be_queued_costs_no_token_of_the_one_before(half):
    ahead, _ = pair()
    ticket = ahead.submit(request(text(1, 5), 9), request(text(2, 5), 9, sampling={"stop_token_ids": range(100)}))
    ahead.step()
    setattr(ahead.backend, half, lambda *arguments: 1 / 0)
    ahead.drain()
    ends = [(len(each.tokens), each.finish_reason) for each in ticket.completions]
    assert ends == [(1, FinishReason.ERROR), (1, FinishReason.STOP)]


@pytest.mark.parametrize("seed", range(12))
def test_requests_in_turn_reuse_as_much(seed):
    assert reuse_in_turn(seed) == reuse_in_turn(seed, async_scheduling=False)


def test_a_snapshot_in_flight_does_not_take_the_only_slot_from_the_next():
    prompt = text(1, 50)
    for engine in pair(snapshots=1, chunk_tokens=16):
        engine.run(request(prompt, 1, anchors=[32]))
        assert engine.one(request(prompt, 1)).cache_report.reused["device"] == 48


def test_a_cancelled_request_ends_at_once_and_its_slot_serves_the_next():
    ahead, plain = pair(max_running=1)
    ticket = ahead.submit(request(text(1, 9), 99))
    ahead.step(4)
    ahead.cancel(ticket)
    assert [(len(each.tokens), each.finish_reason) for each in ticket.completions] == [(4, FinishReason.CANCELLED)]
    assert bits(ahead.run(request(text(2, 9)))) == bits(plain.run(request(text(2, 9))))


def test_failures_that_show_only_in_the_results_are_counted_in_a_row():
    """As a GPU's do. The step behind a failed one has nothing left to sample, and so proves nothing."""
    ahead, _ = pair()
    in_order = ahead.backend._in_order

    def failing(outcomes, chunks):
        list(in_order(outcomes, chunks))
        return (1 / 0 if chunk.sample else outcome for chunk, outcome in zip(chunks, outcomes, strict=True))

    ahead.backend._in_order = failing
    assert [ahead.one(request(text(seed, 9))).error_kind for seed in range(3)] == [ErrorKind.STEP_FAILED] * 3
    assert ahead.scheduler.failures_in_a_row == 3


def test_prompt_lookup_waits_only_while_it_has_drafts():
    asked = request(text(1, 9), 60)
    ahead, plain = pair(speculate="ngram")
    assert bits(ahead.run(asked)) == bits(plain.run(asked))
    assert ahead.backend.queued_ahead > 50

    asked = request([1, 2, 1, 1, 2], 60)
    ahead, plain = pair({"vocabulary": 3}, speculate="ngram", adaptive_drafts=False)
    assert bits(ahead.run(asked)) == bits(plain.run(asked))
    assert ahead.stats.draft_tokens_accepted > 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (model := hybrid_model().bfloat16()).save_pretrained(path := tmp_path_factory.mktemp("model"))
    return add_mtp(path, PlainMtp(model))


@pytest.mark.parametrize("speculate", [None, "ngram", "mtp"])
def test_the_real_runner_gives_the_same_bits_and_snapshots(folder, speculate):
    """The CPU's runner stands in for a GPU's: they share all that carries a token from one step to the next."""
    sampled = {"temperature": 1, "top_k": 3, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
    asked = [
        request(text(1, 40), 30, sampling=sampled, constraint=OtherParity),
        request(text(2, 5), 9, score_prompt=True),
        request(text(3, 7), 45, sampling={"temperature": 1}),
    ]
    results = []
    for on in (True, False):
        with contextlib.closing(CpuRunner(folder, 1, shard=Shard(mtp=speculate == "mtp"))) as runner:
            runner.info, runner.skips_unread_rows = attrs.evolve(runner.info, asynchronous=on), False
            engine = Stepper(runner, speculate=speculate, chunk_tokens=32, kv_tokens=512, snapshots=12, max_running=3)
            first = engine.run(*asked)
            later = engine.run(*(request([*a.prompt, *c.token_ids, 5]) for a, c in zip(asked, first, strict=True)))
            assert [each.cache_report.reused["device"] for each in later] == [64, 0, 48]
            results.append(bits(first + later))
    assert results[0] == results[1]


def test_draft_passes_that_are_queued_at_once_draft_the_same_tokens(folder):
    drafts = []
    for on in (True, False):
        with contextlib.closing(CpuRunner(folder, 1, shard=Shard(mtp=True))) as runner:
            runner.info = attrs.evolve(runner.info, asynchronous=on)
            engine = Stepper(runner, speculate="mtp", adaptive_drafts=False, kv_tokens=512, max_running=2, snapshots=0)
            drafts.append(verified := [])
            load = runner.hidden_states
            runner.hidden_states = lambda chunks, to=verified, load=load: to.extend(chunks) or load(chunks)
            engine.run(*(request(text(seed, 9), 6 * seed, sampling={"temperature": 1}) for seed in (1, 2)))
    queued, waited = ([list(chunk.tokens) for chunk in chunks if chunk.verify] for chunks in drafts)
    assert queued == waited
    assert sum(len(set(tokens)) == 4 for tokens in queued) > 2
