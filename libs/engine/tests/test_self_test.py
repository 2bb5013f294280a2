"""The GPU's start-up test finds each kind of fault. It runs on any back end, and is quickest on the CPU's."""

import contextlib

import attrs
import pytest

from checkpoints import hybrid_model
from samebits_engine import EngineOptions, SelfTestError
from samebits_engine._backend import PoolSizes
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.devices import load_runner
from samebits_engine._runner.self_test import check_invariance
from samebits_engine._runner.state_pool import StatePool

POOLS = PoolSizes(pages=64, running=5, snapshots=2, step_tokens=512, drafts=3)


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    hybrid_model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    with contextlib.closing(load_runner(folder, EngineOptions(device="cpu", threads=1), Shard())) as backend:
        backend.info = attrs.evolve(backend.info, self_test_tokens=74)
        backend.allocate(POOLS)
        yield backend


@pytest.mark.parametrize("drafts", [1, 3])
def test_a_sound_back_end_passes_every_case(backend, caplog, drafts):
    caplog.set_level("INFO")
    check_invariance(backend, attrs.evolve(POOLS, drafts=drafts))
    assert caplog.messages[-1].endswith(
        "batched; decoded among others; cut in growing steps; in a step of 222 tokens; in a step of 370 tokens; "
        "drafts are rolled back"
    )


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (lambda chunks, rows: rows == 1 and chunks[0].end == 64, "cut and then decoded, token 63"),
        (lambda chunks, rows: len(chunks) > 4, "decoded among others, token 0"),
        (lambda chunks, rows: 8 < rows <= 16, "cut in growing steps, token 0"),
        (lambda chunks, rows: rows > 256, "in a step of 370 tokens, token 0"),
    ],
    ids=["the decode that fills a chunk", "many sequences", "a small tile", "a large tile"],
)
def test_bits_that_depend_on_the_step_are_found(backend, monkeypatch, faulty, message):
    def hidden_states(chunks, sound=backend.hidden_states):
        return sound(chunks) + 1e-2 * faulty(chunks, sum(len(chunk.tokens) for chunk in chunks))

    monkeypatch.setattr(backend, "hidden_states", hidden_states)
    with pytest.raises(SelfTestError, match=message):
        check_invariance(backend, POOLS)


def test_a_rollback_to_the_wrong_state_is_found(backend, monkeypatch):
    sound = StatePool.roll_back
    monkeypatch.setattr(StatePool, "roll_back", lambda pool, chunk, accepted: sound(pool, chunk, len(chunk.verify)))
    with pytest.raises(SelfTestError, match="drafts are rolled back, token 17"):
        check_invariance(backend, POOLS)
