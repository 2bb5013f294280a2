"""A device with a fixed pool, which lends blocks in pieces and needs them back promptly."""

import gc
import itertools
import weakref

import pytest

from samebits_hicache import HEADER_BYTES, StoreError
from tier_rig import SNAPSHOT, LateCopy, chain, prefix


class Piece(bytearray):
    """A plain bytearray cannot be weakly referenced."""


def lend_pieces(device, first):
    """Blocks are cut after `first` bytes, and then after every 300. Returns the pieces that are still held."""
    lent = weakref.WeakValueDictionary()
    numbers, copy_in = itertools.count(), device.copy_in

    def host_pieces(size):
        cuts = [0, *range(first, size, 300), size]
        pieces = [Piece(b"\xff" * (end - start)) for start, end in itertools.pairwise(cuts)]
        lent.update(zip(numbers, pieces, strict=False))
        return [memoryview(piece) for piece in pieces]

    def copy_out(moves):
        values = [device.slots[move.component, move.slot] for move in moves]

        def fill():
            for move, value in zip(moves, values, strict=True):
                move.data.obj[:HEADER_BYTES] = bytes(HEADER_BYTES)
                for piece in (move.data, *move.rest):
                    piece[:], value = value[: len(piece)], value[len(piece) :]

        return LateCopy(device._stream, fill)

    def joined(moves):
        LateCopy(device._stream, lambda: None).wait()
        return copy_in([type(move)(move.component, move.slot, b"".join([move.data, *move.rest])) for move in moves])

    device.host_pieces, device.copy_out, device.copy_in = host_pieces, copy_out, joined
    return lent


@pytest.mark.parametrize("first", [HEADER_BYTES, 256])
@pytest.mark.parametrize("host_cache", [0, 8 * SNAPSHOT])
def test_pieces_are_stored_as_whole_blocks_and_come_back(rig, store, first, host_cache):
    blocks = prefix(chain(1), 16)
    rig().save(blocks)
    whole = dict(store.values)
    store.values.clear()

    writer, reader = rig(host_cache=host_cache), rig()
    for each in (writer, reader):
        lend_pieces(each.device, first)
    writer.save(blocks)
    assert store.values == whole
    assert writer.restore(chain(1)).tiers["host" if host_cache else "storage"] == 16
    assert reader.restore(chain(1)).tiers["storage"] == 16

    store.values[blocks[-1].key] = whole[blocks[-1].key][:-1] + b"?"
    assert reader.restore(chain(1)).outcome == "corrupt"


@pytest.mark.parametrize("call", ["read", "write"])
def test_a_failed_operation_returns_its_pieces_without_the_garbage_collector(rig, store, call):
    def fail(name):
        try:
            if name == call:
                raise OSError("unplugged")
        except OSError as error:
            raise StoreError(str(error)) from None

    tiers, store.before = rig(), fail
    lent = lend_pieces(tiers.device, 256)
    gc.disable()
    try:
        tiers.save(prefix(chain(1), 16))
        assert tiers.restore(chain(1)).outcome == {"read": "store_down", "write": "write_failed"}[call]
        tiers.until(lambda: not lent)
    finally:
        gc.enable()
