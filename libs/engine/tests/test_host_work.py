"""A decode step reads and sends only what is new in its sequences, and the device and the ranks still see all of them.

The scheduler is real. Work is counted here, and timed in `benchmarks/host_work.py`.
"""

import pickle

import attrs
import pytest

from fake_backend import FakeBackend
from samebits_engine._backend import ScheduledChunk
from samebits_engine._distributed.chunk_updates import UpdateReader, UpdateWriter
from samebits_engine._layers.device import Table
from samebits_engine._runner.cpu.device import CpuDevice
from samebits_engine._runner.page_tables import PageTables
from stepping import Stepper, request, text

PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 1, "logit_bias": {1: 2}}


class RemoteDevice(CpuDevice):
    """As on a GPU, the kernels see only what was sent."""

    def __init__(self):
        super().__init__(team=None)
        self.cells_sent = 0

    def table(self, *shape):
        table = super().table(*shape)
        return Table(table.host.copy(), table.device)

    def send_cells(self, table, cells):
        self.cells_sent += len(cells)
        table.device.numpy().put(cells, table.host.take(cells))


class Watched(list):
    """Counts the values that are read from it, which must be by slices."""

    read = 0

    def __getitem__(self, span):
        self.read += len(values := super().__getitem__(span))
        return values

    __iter__ = None


class Mirrored(FakeBackend):
    """Sends each step to a rank and loads its page tables there, and checks that both then hold the whole chunks."""

    def __init__(self, **info):
        super().__init__(**info)
        self.device, self.writer, self.reader = RemoteDevice(), UpdateWriter(), UpdateReader()
        self.before_forward = self.mirror
        self.costs, self.last, self.replaced_after = [], {}, set()

    def allocate(self, pools):
        super().allocate(pools)
        self.tables = PageTables(pools.running, self.info.context, self.device)

    def begin(self, slot, snapshot):
        super().begin(slot, snapshot)
        self.writer.begin(slot)
        self.reader.begin(slot)
        self.tables.known.forget(slot)
        self.last.pop(slot, None)

    def mirror(self, chunks):
        message, sent = pickle.dumps(self.writer.write(chunks)), self.device.cells_sent
        received = [self.reader.read(update) for update in pickle.loads(message)]
        assert list(map(contents, received)) == list(map(contents, chunks))

        watched = [attrs.evolve(chunk, pages=Watched(chunk.pages)) for chunk in chunks]
        self.tables.known.count_step(watched)
        self.tables.load(watched)
        for chunk, row in zip(chunks, self.tables.in_batch_order, strict=False):
            used = -(-chunk.end // 16)
            assert row[:used].tolist() == list(chunk.pages[:used])
            decode, pages = self.last.get(chunk.slot, (False, []))
            if list(chunk.pages[: len(pages)]) != pages:
                self.replaced_after.add("decode" if decode else "prefill")
            self.last[chunk.slot] = chunk.decode, list(chunk.pages)
        self.costs.append((len(message), sum(chunk.pages.read for chunk in watched), self.device.cells_sent - sent))


def contents(chunk):
    samples = [*chunk.verify, chunk.sample] if chunk.sample else []
    prompts = [each.prompt if each.sampling.repetition_penalty != 1 else len(each.prompt) for each in samples]
    rest = attrs.evolve(chunk, pages=list(chunk.pages), sample=None, verify=())
    masks = [each.allowed is None or each.allowed.tolist() for each in samples]
    return rest, prompts, masks, [attrs.evolve(each, prompt=(), allowed=None) for each in samples]


@pytest.mark.parametrize("speculate", [None, "ngram"])
@pytest.mark.parametrize("info", [{}, {"asynchronous": True}, {"stages": 2}], ids=str)
def test_nothing_is_lost_as_rows_move_slots_are_reused_pages_are_replaced_and_drafts_are_rejected(info, speculate):
    """Without snapshots a repeated prompt is computed again, and the cache then swaps its pages for the first's."""
    backend = Mirrored(**info)
    engine = Stepper(backend, speculate=speculate, snapshots=0, max_running=4, kv_tokens=208, chunk_tokens=64)
    few_tokens = {"allowed_token_ids": [11, 12, 13], "temperature": 1}
    asked = [request(text(n % 2, 40), 30 + 9 * n, sampling=few_tokens | (PENALTIES if n % 3 else {})) for n in range(9)]
    engine.run(*asked)
    stats = engine.stats
    assert (stats.failed_steps, stats.preemptions > 0) == (0, True)
    assert not speculate or 0 < stats.draft_tokens_accepted < stats.draft_tokens
    assert "prefill" in backend.replaced_after or info.get("asynchronous")
    assert ("decode" in backend.replaced_after) == info.get("asynchronous", False)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_decode_step_costs_the_same_bytes_and_pages_at_any_length(stages):
    """With two stages, two batches take turns at the same rows."""

    def costs(length):
        backend = Mirrored(stages=stages)
        engine = Stepper(backend, chunk_tokens=4096, max_running=2)
        engine.run(*(request(text(seed, length), 40, sampling=PENALTIES) for seed in range(2)))
        assert engine.stats.failed_steps == 0
        return [max(each) for each in zip(*backend.costs[-32:], strict=True)]

    (short_message, *short_pages), (long_message, *long_pages) = costs(256), costs(2048)
    assert short_pages == long_pages == [2 // stages] * 2
    assert short_message == pytest.approx(long_message, abs=4)  # Larger numbers take a byte more.


def test_pages_that_could_not_be_sent_are_sent_with_the_next_sequence(monkeypatch):
    tables = PageTables(1, 64, device := RemoteDevice())
    chunks = [ScheduledChunk(slot=0, start=0, tokens=[1] * 20, pages=[7, 8])]
    with monkeypatch.context() as patch:
        patch.setattr(device, "send_cells", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tables.load(chunks)
    tables.known.forget(0)
    tables.load(chunks)
    assert tables.in_batch_order[0, :2].tolist() == [7, 8]
