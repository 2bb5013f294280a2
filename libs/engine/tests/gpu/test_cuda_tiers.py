"""The host cache and the store on the CUDA back end's pinned blocks and transfers."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_rig import DEVICE, INTERPRETED  # isort: skip

from checkpoints import hybrid_model
from samebits_engine import Engine, EngineOptions, TierOptions
from samebits_engine._backend import PoolSizes
from samebits_engine._runner.cuda.pinned import PinnedBlocks, host_budget
from samebits_engine._runner.cuda.runner import CudaRunner
from samebits_engine._runner.cuda.transfer import Transfers
from samebits_hicache import HEADER_BYTES, Move, Tiers
from smallest_hybrid import SMALLEST
from stepping import Stepper, bits, request, text
from tier_rig import KV, PAGE, SCHEMA, SNAPSHOT, STATE, MemoryStore, Rig, chain, content, prefix
from waiting import wait_until

SHAPE = SMALLEST | {"head_dim": 16}
POOLS = {"device": "cuda", "gdn": "recurrent", "kv_tokens": 32, "snapshots": 1, "max_running": 1, "cuda_graphs": False}
ASKED, OTHER = request(text(1, 17), 1), request(text(2, 17), 1)


def pinned_tiers(options, store):
    """Tiers on real pools. Also returns whether each block that was taken came from the arena."""
    payloads, from_arena = [KV.size, STATE.size], []
    pools = {each.name: torch.zeros(16, each.size, dtype=torch.uint8, device=DEVICE) for each in (KV, STATE)}
    blocks = PinnedBlocks(payloads, host_budget(options, payloads, store=store is not None), pin=not INTERPRETED)
    transfers = Transfers({name: [pool] for name, pool in pools.items()}, blocks, torch.device(DEVICE))

    def host_pieces(size):
        pieces = blocks.take(size)
        from_arena.append(hasattr(pieces[0].obj, "span"))
        return pieces

    device = SimpleNamespace(
        host_buffer=lambda size: memoryview(bytearray(size)),
        host_pieces=host_pieces,
        copy_out=transfers.copy_out,
        copy_in=transfers.copy_in,
    )
    return Tiers(SCHEMA, device, store, options), pools, from_arena


@given(st.integers(0, 2**32), st.integers(PAGE, 12 * SNAPSHOT), st.booleans(), st.sampled_from(["through", "back"]))
@settings(max_examples=15, deadline=None)
def test_an_arena_of_the_budget_loses_no_hit_that_unlimited_memory_has(seed, host_cache, stored, write_policy):
    options = {"host_cache": host_cache, "write_policy": write_policy, "staging": 8 * SNAPSHOT, "prefetch_threshold": 0}
    plain, chance = Rig(MemoryStore() if stored else None, **options), random.Random(seed)
    tiers, pools, from_arena = pinned_tiers(TierOptions(**options), MemoryStore() if stored else None)

    def settle():
        wait_until(lambda: tiers.poll() or not tiers.busy)
        plain.settle()

    with contextlib.closing(tiers), contextlib.closing(plain.tiers):
        for _ in range(25):
            tokens = chain(chance.randrange(4))
            if chance.random() < 0.6:
                blocks = prefix(tokens, chance.choice([4, 4, 12, 40]))
                for slot, block in enumerate(blocks):
                    pools[block.component.name][slot] = torch.tensor(list(content(block)))
                tiers.offer(blocks, range(len(blocks)))
                plain.compute(blocks)
                settle()
                for name, some in ((KV.name, blocks[:-1]), (STATE.name, blocks[-1:])):
                    tiers.release(name, [blocks.index(block) for block in some])
                    plain.evict(some)
                    settle()
            else:
                fetch = tiers.fetch(tokens, lambda block: block.position // 4, expected=True)
                settle()
                assert fetch.result.tiers == plain.restore(tokens, expected=True).tiers
                for block in prefix(tokens, fetch.result.length) if fetch.result.length else []:
                    assert bytes(pools[block.component.name][block.position // 4].tolist()) == content(block)
    assert stored or all(from_arena)  # A store's threads may return their blocks a moment late.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    hybrid_model(**SHAPE).bfloat16().save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def test_a_snapshot_in_scattered_cells_comes_back_from_the_host_and_the_store(folder, tmp_path):
    options = POOLS | {
        "store": tmp_path,
        "tiers": TierOptions(host_cache=30_000, staging=40_000, prefetch_threshold=16),
    }

    @contextlib.contextmanager
    def start():
        with contextlib.closing(CudaRunner(folder, EngineOptions(**options))) as backend:
            backend.allocate(PoolSizes(pages=1, running=1, snapshots=0, step_tokens=8, drafts=0))
            cell = backend._pinned.padded(1)
            _others = [backend.host_pieces(cell) for _ in range(len(backend._pinned.memory) // cell)][::2]
            assert len(backend.host_pieces(HEADER_BYTES + backend.info.snapshot_bytes)) > 1
            with contextlib.closing((engine := Stepper(backend, **options)).scheduler):
                yield engine

    with start() as engine:
        expected = bits(engine.run(ASKED))
        engine.run(OTHER)
        again = engine.one(ASKED)
        assert (again.cache_report.reused["host"], bits([again])) == (16, expected)
    with start() as engine:
        again = engine.one(ASKED)
        assert (again.cache_report.reused["storage"], bits([again])) == (16, expected)


@pytest.mark.skipif(not INTERPRETED and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ranks_use_the_host_cache_without_pinning_it(folder, monkeypatch):
    budgets = []

    def noted(payloads, budget, pin):
        budgets.append(budget)
        return PinnedBlocks(payloads, budget, pin=pin)

    monkeypatch.setattr("samebits_engine._runner.cuda.runner.PinnedBlocks", noted)
    options = EngineOptions(**POOLS, pipeline_parallel=2, tiers=TierOptions(host_cache=1 << 20))
    monkeypatch.setattr("samebits_engine._engine.check_invariance", lambda *_: None)  # Slow under the interpreter.
    with Engine(folder, options) as engine:
        first, _, again = (engine.generate([each])[0] for each in (ASKED, OTHER, ASKED))
    assert (again.cache_report.reused["host"], bits([again]), budgets) == (16, bits([first]), [0])


def test_the_only_rank_under_torchrun_can_copy_for_its_leader(folder):
    with contextlib.closing(CudaRunner(folder, EngineOptions(**POOLS, torchrun=True))) as backend:
        backend.allocate(PoolSizes(pages=2, running=1, snapshots=0, step_tokens=8))
        sent, back = (backend.host_buffer(backend.info.page_bytes) for _ in range(2))
        sent[:] = random.Random(0).randbytes(len(sent))
        backend.copy_in([Move("kv", 1, sent)])
        backend.copy_out([Move("kv", 1, back)]).wait()
        assert back == sent


def test_an_engine_without_tiers_takes_no_memory_for_them(folder):
    with contextlib.closing(CudaRunner(folder, EngineOptions(**POOLS))) as backend:
        Stepper(backend, **POOLS).scheduler.close()
        assert (len(backend._pinned.memory), hasattr(backend, "_transfers")) == (0, False)


def test_a_host_cache_beyond_the_free_memory_is_refused(folder):
    with pytest.raises(ValueError, match=r"1,073,741,824 MiB for the host cache, .* of the host's memory are free"):
        Engine(folder, EngineOptions(**POOLS, tiers=TierOptions(host_cache=1 << 50)))
