"""Stored state is reused wherever the fingerprint is equal, so a fingerprint must stand for one set of bits for ever.

If a change of arithmetic fails these tests, raise the ARITHMETIC_VERSION of the code that changed, and pin the new
fingerprints with their digests. Never give an old fingerprint a new digest.
"""

import json

import pytest

import pinned
from processors import run_on

pytestmark = pytest.mark.slow

PINNED = {
    "sb_24b47d69f5d28d41a01a30702e56d368": "5f2d52f282a2353f",
    "sb_61357cc4188ee8c1d217d297461c8f27": "800f9468be74a876",
    "sb_90e2ec8265ce40b249d3dc30862a7a00": "b4d085efaa379e30",
    "sb_9205258f12e5d2d1c53b41821eca89c0": "222f35ae2e374fb2",
    "sb_1f6c757e02ed6f08493f713148269c73": "8805847853873b76",
    "sb_27687944a62637b341f94c5c062d979f": "7f239c7e22e0ffe2",
    "sb_2f61286615f6e22b1f6c190c179119c1": "27a6257a4a257288",
    "sb_b242f3b015b1fefdbd7515bd1113b3e2": "a10e40198e21f1bc",
    "sb_59b92367658be59ae5ae4a9a460bf4ed": "9d0ae2359597ddc1",
    "sb_8ef716d6abc43456e84936e5cb184348": "135864625cda8212",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pinned.write_models(folder := tmp_path_factory.mktemp("pinned"))
    return folder


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_fingerprint_keeps_its_bits(folder, threads):
    assert pinned.digests(folder, threads) == PINNED


@pytest.mark.parametrize("processor", ["avx2", "portable", "arm-dot"])
def test_other_instruction_sets_give_the_same_bits(folder, processor):
    assert json.loads(run_on(processor, pinned.__file__, folder)) == PINNED
