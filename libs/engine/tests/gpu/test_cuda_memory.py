"""What the CUDA back end does to memory outside the kernels: pinned blocks, and their copies."""

import contextlib
import gc
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_rig import DEVICE, INTERPRETED, normal, on_gpu, shapes  # isort: skip

from samebits_engine._runner.cuda import transfer
from samebits_engine._runner.cuda.pinned import MOST_PADDING, PinnedBlocks, host_budget
from samebits_engine._runner.cuda.transfer import Transfers
from samebits_hicache import HEADER_BYTES, Move, TierOptions
from streams_double import Streams

PAYLOADS = {"kv": 3 * 2 * 8 * 4, "state": 241 * 4}
PAGE, SNAPSHOT = (HEADER_BYTES + size for size in PAYLOADS.values())
SLOTS = 12


def arena(budget, payloads=None, pin=not INTERPRETED):
    return PinnedBlocks(payloads or list(PAYLOADS.values()), budget, pin=pin)


def move(pieces, component="kv", slot=0):
    return Move(component, slot, pieces[0][HEADER_BYTES:], pieces[1:])


def is_pinned(blocks, pieces):
    return all(np.shares_memory(blocks.memory, np.frombuffer(piece, np.uint8)) for piece in pieces)


def paint(pieces, colour):
    for piece in pieces:
        np.frombuffer(piece, np.uint8)[:] = colour


def colours(pieces):
    return set(b"".join(pieces))


def fragment(blocks, count):
    """Takes that many pages, and returns every other one."""
    return [blocks.take(PAGE) for _ in range(count)][::2]


@given(st.lists(st.integers(1, 9000), min_size=1, max_size=2), st.integers(0, 60_000), st.integers(0, 2**32))
@settings(max_examples=60, deadline=None)
def test_any_mix_within_the_budget_is_pinned_and_no_two_blocks_overlap(payloads, budget, seed):
    blocks, chance, held = arena(budget, payloads, pin=False), random.Random(seed), []
    sizes = [HEADER_BYTES + payload for payload in payloads if HEADER_BYTES + payload <= budget]
    for turn in range(200 if sizes else 0):
        size = chance.choice(sizes if turn // 50 % 2 else [min(sizes)])
        while size + sum(each for each, _, _ in held) > budget:
            held.pop(chance.randrange(len(held)))
        held.append((size, turn, blocks.take(size)))
        assert sum(map(len, held[-1][2])) == size
        assert is_pinned(blocks, held[-1][2])
        paint(held[-1][2], turn)
    assert all(colours(pieces) == {colour} for _, colour, pieces in held)


@given(st.integers(4096, 2**21), st.integers(4096, 2**28))
@settings(deadline=None)
def test_the_arena_exceeds_its_budget_by_little(page, snapshot):
    budget = 2**30 + 12345
    assert budget <= len(arena(budget, [page, snapshot], pin=False).memory) <= budget * (1 + MOST_PADDING) + page + 128


def test_pages_of_published_models_are_one_piece():
    for page, snapshot in [(196_608, 20_201_472), (524_288, 52_690_944)]:
        blocks = arena(2**27, [page, snapshot], pin=False)
        assert blocks.padded(1) == HEADER_BYTES + page


def test_a_block_is_reused_only_after_its_last_view_is_gone():
    blocks = arena(PAGE, [PAYLOADS["kv"]])
    view = blocks.take(PAGE)[0][HEADER_BYTES:]
    beyond = blocks.take(PAGE)
    assert (sum(map(len, beyond)), is_pinned(blocks, beyond)) == (PAGE, False)
    del view
    assert is_pinned(blocks, blocks.take(PAGE))


def test_a_block_may_be_dropped_while_another_is_being_taken():
    """The garbage collector can run at any allocation."""
    blocks = arena(2 * PAGE)
    held = blocks.take(PAGE)
    with blocks._lock:
        held.clear()
    assert is_pinned(blocks, blocks.take(PAGE) + blocks.take(PAGE))


def test_threads_share_the_arena():
    blocks = arena(4 * (SNAPSHOT + PAGE))
    find = blocks._find
    blocks._find = lambda run: (find(run), time.sleep(1e-4))[0]  # Lets another thread find the same cells.

    def work(colour):
        for _ in range(30):
            pieces = blocks.take(PAGE) + blocks.take(SNAPSHOT)
            paint(pieces, colour)
            assert is_pinned(blocks, pieces)
            assert colours(pieces) == {colour}
            del pieces

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.fixture
def runtime(monkeypatch):
    """Stands in for CUDA's runtime, and lists the pinned ranges."""
    ranges = {}
    fake = SimpleNamespace(
        ranges=ranges,
        cudaHostRegister=lambda address, size, flags: ranges.update({address: size}) or 0,
        cudaHostUnregister=ranges.pop,
        cudaGetErrorString={2: "out of memory"}.get,
    )
    monkeypatch.setattr("torch.cuda.cudart", lambda: fake)
    return fake


def test_memory_is_pinned_once_and_unpinned_once(runtime):
    arena(0, pin=True)
    blocks = arena(10 * PAGE, pin=True)
    paint(held := blocks.take(PAGE), 7)
    assert runtime.ranges == {blocks.memory.ctypes.data: len(blocks.memory)}
    blocks.close()
    blocks.close()
    assert (runtime.ranges, colours(held), is_pinned(blocks, blocks.take(PAGE))) == ({}, {7}, False)
    arena(10 * PAGE, pin=True)
    gc.collect()
    assert runtime.ranges == {}


def test_a_refusal_to_pin_is_explained(runtime):
    runtime.cudaHostRegister = lambda *_: 2
    with pytest.raises(ValueError, match=r"cannot pin 3 MiB for the host cache .*: out of memory"):
        arena(3 << 20, [2**16], pin=True)


@on_gpu
def test_torch_takes_the_arena_for_pinned():
    blocks = arena(1 << 20)
    tensor = torch.from_numpy(blocks.memory)
    assert tensor.is_pinned()
    blocks.close()
    assert not tensor.is_pinned()


def test_the_budget_has_staging_only_with_a_store_and_must_be_free(monkeypatch):
    monkeypatch.setattr("samebits_engine._runner.host_memory.free_memory", lambda: 600 << 20)
    tiers = TierOptions(host_cache=100 << 20)
    assert host_budget(TierOptions(), [PAGE], store=False) == 0
    assert host_budget(TierOptions(), [PAGE], store=True) == 512 << 20
    assert host_budget(tiers, [PAGE], store=False) == 100 << 20
    with pytest.raises(
        ValueError, match=r"100 MiB for the host cache, 512 MiB for the staging buffer, .* only 600 MiB"
    ):
        host_budget(tiers, [PAGE], store=True)


def make_pools(device):
    """As in `MemoryPool`: pages lie in several strided tensors, and a rank may have an empty one."""
    kv, states = normal(3, 2, SLOTS, 8).to(device), normal(2 + SLOTS, 241, seed=1).to(device)
    return {"kv": kv.movedim(2, 0).tensor_split([1, 1], dim=1), "state": [states[2:]]}


def contents(pools):
    return {
        (component, slot): b"".join(part[slot].cpu().numpy().tobytes() for part in parts)
        for component, parts in pools.items()
        for slot in range(SLOTS)
    }


@contextlib.contextmanager
def simulated(ahead):
    with pytest.MonkeyPatch.context() as patch:
        streams = Streams(ahead)
        patch.setattr("torch.get_device_module", lambda where: streams)
        yield streams


@pytest.mark.parametrize("ahead", ["compute", "bus", None])
@given(seed=st.integers(0, 2**32), ring=st.sampled_from([0, 5000, 1 << 20]), budget=st.integers(0, 20_000))
@settings(max_examples=20, deadline=None)
def test_copies_take_effect_in_order_with_compute(ahead, seed, ring, budget):
    """On the device's own streams, and whichever simulated one runs ahead. Blocks beyond the budget are not pinned."""
    chance, device = random.Random(seed), torch.device("cpu" if ahead else DEVICE)
    pools, blocks = make_pools(device), arena(budget)
    expected, saved, copies = contents(pools), [], []
    _others = fragment(blocks, budget // PAGE)
    with simulated(ahead) if ahead else contextlib.nullcontext() as streams, pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "STAGING_BYTES", ring)
        transfers = Transfers(pools, blocks, device)
        with streams or contextlib.nullcontext():
            for _ in range(12):
                slots = chance.sample(list(expected), chance.randrange(10))
                if chance.random() < 0.5:
                    taken = [blocks.take(HEADER_BYTES + PAYLOADS[component]) for component, _ in slots]
                    moves = [move(pieces, *slot) for pieces, slot in zip(taken, slots, strict=True)]
                    copies.append(transfers.copy_out(moves))
                    saved += [(each, expected[slot]) for each, slot in zip(moves, slots, strict=True)]
                else:
                    moves = []
                    for component, slot in slots:
                        if alike := [each for each in saved if each[0].component == component]:
                            source, expected[component, slot] = chance.choice(alike)
                            moves.append(Move(component, slot, source.data, source.rest))
                    copies.append(transfers.copy_in(moves))
                for component, slot in slots[:3]:  # The next step reuses slots at once.
                    for part in pools[component]:
                        part[slot].neg_()
                    expected[component, slot] = (-np.frombuffer(expected[component, slot], np.float32)).tobytes()
        if streams:
            assert (streams.waits, [each for each in streams.allocations if "lift" not in str(each)]) == (0, [])
        transfers.close()
    assert all(copy.done() for copy in copies)
    assert [b"".join([each.data, *each.rest]) for each, _ in saved] == [value for _, value in saved]
    if streams:
        streams.drain()
    assert contents(pools) == expected


@pytest.mark.parametrize("direction", ["copy_out", "copy_in"])
@pytest.mark.parametrize(("fragmented", "crossings"), [(False, 1), (True, SLOTS)])
def test_a_batch_takes_one_launch_for_each_pool_and_one_copy_for_each_run(direction, fragmented, crossings):
    pools, blocks = make_pools("cpu"), arena(2 * SLOTS * PAGE, [PAYLOADS["kv"]])
    _others = fragment(blocks, 2 * SLOTS * fragmented)
    moves = [move(blocks.take(PAGE), slot=slot) for slot in range(SLOTS)]
    with simulated("bus") as streams:
        transfers = Transfers({"kv": pools["kv"]}, blocks, torch.device("cpu"))
        with streams:
            copy = getattr(transfers, direction)(moves[::-1])
    assert not copy.done()
    assert sum(stream == "compute" for stream, _ in streams.launches) == 3  # The slots' numbers, and two pools.
    assert [len(targets) for stream, (targets, *_) in streams.launches if stream == "bus"] == [crossings]


@pytest.mark.parametrize(("layers", "head", "state", "pages"), shapes([(2, 16, 3000, 40)], [(8, 256, 13_172_736, 700)]))
def test_a_long_prefix_and_its_snapshot_come_back(layers, head, state, pages):
    kv = torch.randint(-(2**15), 2**15, (layers, 2, 4, pages, 16 * head), dtype=torch.int16, device=DEVICE)
    pools = {"kv": [kv.view(torch.bfloat16).movedim(-2, 0)], "state": [states := normal(2, state)]}
    sizes = {name: HEADER_BYTES + parts[0][0].nbytes for name, parts in pools.items()}
    blocks = arena(pages * sizes["kv"] + sizes["state"], [size - HEADER_BYTES for size in sizes.values()])
    transfers, expected = Transfers(pools, blocks, torch.device(DEVICE)), (kv.flip(3), states[0].clone())
    moves = [
        move(blocks.take(sizes[name]), name, slot) for name, slot in [("state", 0), *(("kv", n) for n in range(pages))]
    ]
    transfers.copy_out(moves)
    kv.zero_()
    last = {"kv": pages - 1, "state": 1}
    transfers.copy_in([Move(each.component, last[each.component] - each.slot, each.data, each.rest) for each in moves])
    assert (kv.equal(expected[0]), states[1].equal(expected[1])) == (True, True)


def test_a_wrong_move_is_refused_before_it_reaches_the_device():
    blocks = arena(SNAPSHOT)
    transfers = Transfers(make_pools(DEVICE) | {"state": [normal(0, 241)]}, blocks, torch.device(DEVICE))
    with pytest.raises(IndexError, match="not all in a pool of 0"):
        transfers.copy_in([move(blocks.take(SNAPSHOT), "state")])
    with pytest.raises(IndexError, match="slots -1 to -1"):
        transfers.copy_out([move(blocks.take(PAGE), slot=-1)])
    with pytest.raises(ValueError, match="a kv block has 192 bytes, not 191"):
        transfers.copy_out([Move("kv", 0, memoryview(bytearray(191)))])


def test_the_cuda_back_end_imports_without_numba():
    script = "import sys; sys.modules['numba'] = None; import samebits_engine._runner.cuda.runner"
    subprocess.run([sys.executable, "-c", script], check=True)
