import random

import pytest

from samebits_hicache._rotation import Rotation
from tier_rig import PAGE, SNAPSHOT, chain, prefix

WHOLE = 10 * PAGE + SNAPSHOT
CHATS = range(12)
both_policies = pytest.mark.parametrize("policy", ["through", "back"])


def turn(tiers, seed, length=40):
    """One request on a device that keeps nothing afterwards. Returns the tokens that came from the host."""
    blocks = prefix(chain(seed, length), length)
    restored = tiers.restore(chain(seed, length)).tiers["host"]
    tiers.compute(blocks)
    tiers.tiers.keep(blocks)
    tiers.evict(blocks)
    assert tiers.stats.host_used <= tiers.stats.host_capacity
    return restored


def hits(tiers, seeds):
    return [turn(tiers, seed) == 40 for seed in seeds]


def rotating(rig, policy, room=6):
    tiers = rig(None, host_cache=room * WHOLE, write_policy=policy)
    hits(tiers, [*CHATS] * 3)
    return tiers


@both_policies
@pytest.mark.parametrize("room", [2, 6, 11, 12])
def test_a_rotation_hits_as_many_prefixes_as_fit(rig, policy, room):
    assert sum(hits(rotating(rig, policy, room), CHATS)) == room


@both_policies
@pytest.mark.parametrize("chats", [1, 2, 5])
def test_an_abandoned_rotation_does_not_lock_out_new_chats(rig, policy, chats):
    tiers, new = rotating(rig, policy), range(100, 100 + chats)
    hits(tiers, [*new] * 3)
    assert all(hits(tiers, new))


@both_policies
def test_one_off_requests_end_a_rotation(rig, policy):
    tiers = rotating(rig, policy)
    hits(tiers, range(100, 118))
    assert all(hits(tiers, range(112, 118)))


@both_policies
def test_a_superseded_state_makes_room_before_a_prefix_that_is_due(rig, policy):
    tiers = rig(None, host_cache=12 * (WHOLE + 4 * PAGE) + SNAPSHOT, write_policy=policy)
    hits(tiers, [*CHATS] * 2)
    for length in (44, 48, 52, 56):
        assert [turn(tiers, seed, length) for seed in CHATS] == [length - 4] * 12


@both_policies
def test_random_returns_hit_as_under_lru(rig, policy):
    seeds = random.Random(0).choices(CHATS, k=400)
    lru = sum(seed in list(dict.fromkeys(reversed(seeds[:index])))[:6] for index, seed in enumerate(seeds))
    assert sum(hits(rig(None, host_cache=6 * WHOLE, write_policy=policy), seeds)) >= 0.97 * lru


@both_policies
@pytest.mark.parametrize("works", [True, False])
def test_a_declined_block_is_written_or_counted_as_lost(rig, store, policy, works):
    tiers, blocks = rig(host_cache=6 * WHOLE, write_policy=policy), prefix(chain(99), 40)
    for seed in [*CHATS] * 3:
        turn(tiers, seed)
        tiers.settle()
    if not works:
        store.fail("write")
    turn(tiers, 99)
    tiers.settle()
    assert tiers.restore(chain(99)).tiers == {"device": 0, "host": 0, "storage": 40 * works}
    assert tiers.stats.lost_blocks == (0 if works else len(blocks))
    store.fail()


def test_the_keys_of_old_prefixes_are_forgotten():
    rotation = Rotation(WHOLE)
    for seed in range(100):
        rotation.record_use(prefix(chain(seed), 40))
    assert (len(rotation._uses), len(rotation._retained), len(rotation._last_use)) == (16, 16, 16 * 11)
