"""On which context-parallel rank the scheduler puts each page. The back end is a fake."""

import collections
import random

import pytest

from fake_backend import FakeBackend
from stepping import Stepper, bits, request, text

SPLIT_PAGES = 16


def engine_on(ranks, **options):
    """Also gives, for each decode, the ranks that hold the pages of each split."""
    backend, decodes = FakeBackend(context_ranks=ranks, split_starts=range(0, 4097, 256)), []
    rank_pages = -(-options["kv_tokens"] // 16 // ranks)

    def watch(chunks):
        for chunk in (each for each in chunks if each.decode):
            held = [page // rank_pages for page in chunk.pages]
            decodes.append([set(held[first : first + SPLIT_PAGES]) for first in range(0, len(held), SPLIT_PAGES)])

    backend.before_forward = watch
    return Stepper(backend, **options), decodes


def test_a_sequence_s_splits_go_to_the_ranks_in_turn():
    engine, decodes = engine_on(3, kv_tokens=65536)
    engine.run(request(text(1, 1270), 20))
    assert decodes[-1] == [{0}, {1}, {2}, {0}, {1}, {2}]


def test_short_sequences_fill_all_ranks_alike():
    engine, decodes = engine_on(4, kv_tokens=8192, max_running=32)
    engine.run(*(request(text(seed, 200), 2) for seed in range(32)))
    counts = collections.Counter(rank for ((rank,),) in decodes)
    assert (len(counts), engine.stats.preemptions) == (4, 0)
    assert max(counts.values()) - min(counts.values()) <= 1


@pytest.mark.parametrize("kv_tokens", [16, 48, 1040])
def test_one_sequence_can_fill_a_pool_that_the_ranks_do_not_divide(kv_tokens):
    asked = request(text(1, kv_tokens - 5), 5)
    assert bits(engine_on(4, kv_tokens=kv_tokens)[0].run(asked)) == bits(Stepper(FakeBackend()).run(asked))


def chats(ranks):
    """Eight chats that grow and start again. Returns the tokens reused, and how many ranks held each decoded split.

    That leaves out the second split, in which they branch from the system prompt.
    """
    engine, decodes = engine_on(ranks, kv_tokens=28672, snapshots=64)
    chance, system = random.Random(0), text(0, 300)
    histories, reused = [system] * 8, 0
    for _ in range(30):
        kept = [each if len(each) < 3000 else system for each in histories]
        prompts = [each + text(chance.randrange(10**6), chance.randrange(20, 600)) for each in kept]
        replies = engine.run(*(request(each, 3) for each in prompts))
        histories = [each + [token.id for token in reply.tokens] for each, reply in zip(prompts, replies, strict=True)]
        reused += sum(each.cache_report.cached_tokens for each in replies)
    assert engine.stats.pages_evicted > engine.stats.pages_total
    return reused, [len(holders) for splits in decodes for holders in (splits[0], *splits[2:])]


def test_splits_stay_whole_in_a_full_cache_at_no_cost_in_hits():
    reused, holders = chats(4)
    assert (reused, set(holders)) == (chats(1)[0], {1})


def test_sequences_that_share_a_system_prompt_spread_out_and_keep_their_own_pages_together():
    engine, _ = engine_on(4, kv_tokens=16384, max_running=16, snapshots=64)
    tables, system = [], text(0, 32)
    engine.run(request([*system, 7], 1, anchors=[32]))
    engine.backend.before_forward = lambda chunks: tables.extend(list(each.pages) for each in chunks if each.decode)
    for first in range(0, 128, 16):
        engine.run(*(request(system + text(seed, 200), 2) for seed in range(first, first + 16)))
    holders = [{page // 256 for page in table[2:]} for table in tables]
    assert engine.stats.pages_evicted > 0
    assert set().union(*holders[:16]) == {0, 1, 2, 3}
    assert sum(len(each) > 1 for each in holders) == 0


def test_what_a_queued_request_will_reuse_is_not_evicted_early():
    """Each rank has 10 cached pages and 22 free ones. So the long request's third split fits on neither."""
    engine, _ = engine_on(2, kv_tokens=1024, max_running=1)
    cached = [request(text(seed, 161), 1) for seed in (1, 2)]
    engine.run(*cached)
    _, *again = engine.run(request(text(3, 500), 170), *cached)
    assert [each.cache_report.cached_tokens for each in again] == [160, 160]


def test_the_default_pool_grows_with_the_ranks():
    pages = [Stepper(FakeBackend(2**50, context_ranks=ranks)).config.pools.pages for ranks in (1, 4)]
    assert pages == [2**16, 2**18]
