import hashlib
import struct

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits_hicache import Chain, Component, Schema
from samebits_hicache._format import find_corruption
from tier_rig import KV, SCHEMA, STATE, chain, prefix

GOLDEN_SCHEMA = Schema("sb_golden", 2, [Component("kv", 8, cumulative=True)])
GOLDEN_CHAIN = Chain(GOLDEN_SCHEMA, [1, 70000, 3], "pepper")
(GOLDEN_BLOCK,) = GOLDEN_CHAIN.path(0, 2)
GOLDEN_KEY = bytes.fromhex("d6625f68bdaee94ec39562e768cf17284d7978ec75a2fb27d9491aaeac46a48a")
GOLDEN = bytes.fromhex(
    "53424843 01000000 0200000000000000 0800000000000000"
    "d6625f68bdaee94ec39562e768cf17284d7978ec75a2fb27d9491aaeac46a48a"
    "46aceb1c618cc707 73616d6562697473"
)
"""Written by the first release. Every later one must find it and read it."""


def test_a_block_of_the_first_release_is_restored(rig, store):
    store.values[GOLDEN_KEY] = GOLDEN
    reader = rig(schema=GOLDEN_SCHEMA)
    fetch = reader.tiers.fetch(GOLDEN_CHAIN, lambda block: 7)
    assert reader.until(lambda: fetch.result).length == 2
    assert reader.device.slots == {("kv", 7): b"samebits"}


def test_the_writer_produces_the_golden_block(rig, store):
    writer = rig(schema=GOLDEN_SCHEMA)
    writer.device.slots["kv", 0] = b"samebits"
    writer.tiers.offer([GOLDEN_BLOCK], [0])
    writer.settle()
    assert store.values == {GOLDEN_KEY: GOLDEN}


def test_the_golden_block_follows_the_documented_recipe():
    def field(text):
        return struct.pack("<Q", len(text)) + text

    root = hashlib.sha256(field(b"samebits") + field(b"sb_golden") + field(b"pepper")).digest()
    digest = hashlib.sha256(b"T" + root + struct.pack("<II", 1, 70000)).digest()
    assert hashlib.sha256(b"K" + digest + field(b"kv") + struct.pack("<Q", 8)).digest() == GOLDEN_KEY
    assert GOLDEN[56:64] == xxhash.xxh3_64_digest(GOLDEN[:56] + GOLDEN[64:])


def check(value):
    return find_corruption(GOLDEN_BLOCK, memoryview(value[: len(GOLDEN)].ljust(len(GOLDEN), b"\0")), len(value))


def test_every_flipped_bit_is_found():
    assert check(GOLDEN) is None
    for bit in range(8 * len(GOLDEN)):
        assert check((int.from_bytes(GOLDEN) ^ 1 << bit).to_bytes(len(GOLDEN))) is not None


@settings(derandomize=True, deadline=None)
@given(st.integers(0, len(GOLDEN)), st.integers(0, len(GOLDEN)), st.binary(max_size=100))
def test_only_the_exact_bytes_pass_verification(front, back, middle):
    value = GOLDEN[:front] + middle + GOLDEN[back:]
    assert (check(value) is None) == (value == GOLDEN)


def test_a_bad_field_is_reported_with_the_found_and_the_expected_value():
    assert check(GOLDEN[:70]) == "its length is 70, not 72"
    assert check(GOLDEN[:4] + b"\2" + GOLDEN[5:]) == "its format version is 2, not 1"


def test_whatever_changes_the_bytes_changes_every_key():
    chains = [
        chain(0),
        chain(0, salt="a"),
        chain(0, salt="\ud800"),
        chain(0, schema=Schema("modela", 4, [KV, STATE])),
        chain(0, schema=Schema("model", 8, [KV, STATE])),
        chain(0, schema=Schema("model", 4, [Component("kv", 193, cumulative=True)])),
        Chain(SCHEMA, [9, *range(1, 40)]),
    ]
    keys = [block.key for each in chains for block in prefix(each, 40)]
    assert len(set(keys)) == len(keys)


def test_a_chain_is_the_same_however_it_is_extended():
    grown = Chain(SCHEMA)
    for start, stop in [(0, 3), (3, 3), (3, 18), (18, 41)]:
        grown.extend(range(start, stop))
    assert len(grown) == 41
    assert prefix(grown, 40) == prefix(chain(0), 40)


@pytest.mark.parametrize("position", [-4, 3, 44])
def test_a_position_that_ends_no_block_is_refused(position):
    with pytest.raises(ValueError, match=f"no block of 4 tokens ends at {position}"):
        chain(0).state(position)


@pytest.mark.parametrize(
    ("arguments", "message"), [(([],), "distinct names"), (([KV, KV],), "distinct names"), (([KV], 6), "no multiple")]
)
def test_a_bad_schema_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Schema("model", 4, *arguments)


def test_an_extra_key_changes_its_block_and_all_later_ones():
    def digests(extra_keys):
        return [Chain(GOLDEN_SCHEMA, range(6), extra_keys=extra_keys).digest(end) for end in (2, 4, 6)]

    kinds = [{}, {2: "a"}, {3: "a"}, {2: "b"}, {2: "a", 3: "b"}, {2: "ab"}, {2: ""}]
    assert [len(set(each)) for each in zip(*map(digests, kinds), strict=True)] == [1, len(kinds), len(kinds)]
    assert digests({}) == digests(None)
