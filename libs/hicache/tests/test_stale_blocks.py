import attrs
import pytest

from samebits_hicache import Chain
from tier_rig import PAGE, SCHEMA, SNAPSHOT, prefix

WHOLE = 10 * PAGE + SNAPSHOT
pytestmark = pytest.mark.parametrize("policy", ["through", "back"])


def under(fingerprint):
    return Chain(attrs.evolve(SCHEMA, fingerprint=fingerprint), range(40))


def save(tiers, fingerprints):
    for each in fingerprints:
        tiers.save(prefix(under(each), 40))


def held(tiers, fingerprints, tier="host"):
    return "".join(each for each in fingerprints if tiers.restore(under(each)).tiers[tier] == 40)


def test_stale_blocks_go_first_and_the_oldest_of_them_first(rig, policy):
    tiers = rig(None, host_cache=3 * WHOLE, write_policy=policy)
    save(tiers, "abc")
    tiers.tiers.serve({"a", "d"})
    save(tiers, "d")
    assert held(tiers, "abcd") == "acd"


def test_blocks_that_are_served_again_are_no_longer_stale(rig, policy):
    tiers = rig(None, host_cache=2 * WHOLE, write_policy=policy)
    save(tiers, "ab")
    tiers.tiers.serve({"a"})
    tiers.tiers.serve({"a", "b", "c"})
    save(tiers, "c")
    assert held(tiers, "abc") == "bc"


def test_stale_blocks_that_find_no_room_still_reach_the_store(rig, policy):
    tiers = rig(host_cache=WHOLE, write_policy=policy)
    tiers.tiers.serve({"a"})
    save(tiers, "ab")
    assert (held(tiers, "ab"), held(tiers, "ab", "storage")) == ("a", "b")
