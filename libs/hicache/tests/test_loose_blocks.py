"""Blocks that belong to no prefix: `put` and `get`."""

import pytest

from samebits_hicache import Block, Component, StoreFullError

BLOCK = Block(b"k" * 32, Component("image", 5, cumulative=False), 0)


def got(rig):
    lookup = rig.tiers.get(BLOCK)
    rig.until(lambda: lookup.done)
    return lookup.payload


def test_a_block_is_written_once_and_read_by_another_process(rig, store):
    writer, reader = rig(), rig()
    assert got(reader) is None
    for _ in range(2):
        writer.tiers.put(BLOCK, b"hello")
        writer.settle()
    assert (writer.stats.writes["stored"], store.touched.count(BLOCK.key)) == (1, 2)
    assert got(reader) == b"hello"
    assert reader.stats.read_bytes == writer.stats.written_bytes == len(store.values[BLOCK.key])


def test_closing_finishes_the_write(rig, store):
    writer = rig()
    writer.tiers.put(BLOCK, b"hello")
    writer.tiers.close()
    assert BLOCK.key in store.values


def test_a_damaged_block_is_a_miss_and_is_deleted(rig, store):
    both = rig()
    both.tiers.put(BLOCK, b"hello")
    both.settle()
    store.values[BLOCK.key] = store.values[BLOCK.key][:-1] + b"0"
    assert got(both) is None
    assert BLOCK.key not in store.values


def test_a_failed_write_is_counted_and_the_next_use_repairs_it(rig, store):
    both = rig()
    store.fail("write", error=StoreFullError)
    both.tiers.put(BLOCK, b"hello")
    both.settle()
    assert both.stats.writes["store_full"] == 1
    store.fail()
    both.tiers.put(BLOCK, b"hello")
    both.settle()
    assert got(both) == b"hello"


def test_a_read_from_a_store_that_hangs_ends_by_its_deadline(rig, store):
    reader = rig(prefetch_timeout=0.05)
    store.open.clear()
    assert got(reader) is None
    store.open.set()


def test_a_payload_of_another_size_is_refused(rig):
    with pytest.raises(ValueError, match="has 5 bytes, not 2"):
        rig().tiers.put(BLOCK, b"hi")
