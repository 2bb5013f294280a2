"""A seeded simulation of the scheduler: one of several workloads, cancellations, flushes and faults on small pools.

Half of the runs have lower tiers, whose store loses, damages and refuses blocks, is down or full for a while, and
comes back. Some have a prefiller. The store's threads are real, so those runs vary in their timing. In every third run
a trainer pauses the engine, and changes its weights and adapters. In every fourth, prompts hold images.
After each step every ledger is audited and, without a trainer, the bounds on waiting are checked. Every snapshot is
checked as it enters the cache, and every answer is compared with a cold run under the weights that it names.
Run a long one with `python tests/support/simulation.py FIRST_SEED SEEDS`. That uses every core, and audits at every
16th step only, which saves half of the time.
"""

import functools
import gc
import itertools
import logging
import random
import sys
import traceback
from collections import Counter
from concurrent.futures import Future, ProcessPoolExecutor

import attrs

from fake_backend import VISION, FakeBackend
from samebits_engine import ErrorKind, Finished, FinishReason, Handoff, HandoffError, Started, TierOptions
from samebits_engine._api.handoff import ask_safely
from samebits_engine._cache.image_keys import FIRST_IMAGE_ID
from samebits_engine._scheduler.room import Patience
from samebits_hicache import StoreError, StoreFullError
from simulated_traffic import WORKLOADS, InjectedError, Mixed, with_images
from simulated_updates import Trainer
from stepping import Stepper, bits
from tier_rig import MemoryStore
from wait_bounds import WaitBounds

_LONG_RUN_AUDITS = 16
_CUT_SHORT = (FinishReason.CANCELLED, FinishReason.ABORTED, FinishReason.WEIGHTS_UPDATED)


def simulate(seed, requests=40, audit_every=1):
    """Returns the final counters, so that the caller can check that the interesting things happened."""
    chance = random.Random(seed)
    info = {
        "page_tokens": chance.choice([2, 4]),
        "snapshot_grid": chance.choice([1, 1, 8]),
        "cut_grid": chance.choice([1, 1, 4]),
        "snapshot_bytes": chance.choice([0, 64, 64, 64]),
        "decode_equals_prefill": chance.random() < 0.75,
    }
    info, speculation = _speculation(random.Random(-seed), info)
    info |= VISION if (images := seed % 4 == 2) else {}
    info |= {"context_ranks": 2 + seed % 3, "split_starts": range(0, 4097, 16)} if seed % 5 == 3 else {}
    patience = Patience(overdue=chance.choice([4, 16]), grace=chance.choice([0, 8]), review=chance.choice([1, 4]))
    stepper = Stepper(
        FakeBackend(**info),
        patience,
        **speculation,
        chunk_tokens=chance.choice([8, 9, 20, 64, 512]),
        max_running=chance.choice([1, 3, 6, 12]),
        kv_tokens=chance.choice([160, 240, 400, 4000]),
        snapshots=chance.choice([0, 1, 2, 6, 40]),
        fork_token=chance.choice([None, 3]),
        encoder_cache=[0, 400, None][seed // 4 % 3],
        max_loras=1 + seed // 3 % 3,
        **(_lower_tiers(chance) if chance.random() < 0.5 else {"prefix_cache": chance.random() < 0.8}),
    )
    store, prefiller = stepper.config.options.store, None
    if store is not None and stepper.config.reuses and chance.random() < 0.7:
        prefiller = Stepper(FakeBackend(**info), store=store, snapshots=4, tiers=TierOptions(write_policy="back"))
        _audit_every(prefiller, audit_every)
        ask = functools.partial(_prefill, prefiller, chance)
        stepper.scheduler.prefetcher.use_prefiller(functools.partial(ask_safely, ask), 16)

    def sometimes_fail(chunks):
        if chance.random() < 0.002:
            raise InjectedError

    stepper.backend.before_forward = stepper.backend.before_results = stepper.backend.before_encoding = sometimes_fail
    _check_snapshots(stepper)
    audit = _audit_every(stepper, audit_every)
    bounds = WaitBounds(stepper, patience)
    trainer = Trainer(random.Random(f"trainer {seed}"), stepper, prefiller) if seed % 3 == 2 else None
    if trainer is None:
        stepper.scheduler.step = functools.partial(bounds.step, stepper.scheduler.step)
    traffic, tickets, submitted = chance.choice(WORKLOADS)(chance), [], 0
    while submitted < requests:
        if trainer is not None:
            trainer.act()
        action = chance.random()
        if action < 0.3:
            submitted += len(asked := [with_images(each) if images else each for each in traffic.submission()])
            bounds.watch(ticket := trainer.submit(asked) if trainer else stepper.submit(*asked))
            tickets.append(ticket)
        elif action < 0.33 and tickets:
            stepper.cancel(chance.choice(tickets[-6:]))
        elif action < (0.335 if store is None else 0.35):
            stepper.scheduler.flush()
        elif action < 0.45 and tickets:
            traffic.hear(chance.choice(chance.choice(tickets[-10:]).choices))
        elif action < 0.47 and store is not None:
            _damage(store, chance)
        elif store is not None and action < (0.57 if store.outage else 0.485):
            store.outage = None if store.outage else chance.choice([StoreError, StoreFullError])
        else:
            stepper.step(chance.randint(1, 4))
    if trainer is not None:
        trainer.end()
    stepper.drain()
    audit()

    cold = Stepper(FakeBackend(**info), prefix_cache=False, max_running=1, async_scheduling=False)
    _audit_every(cold, 1000)
    for ticket in tickets:
        _check(ticket, trainer.cold_run(ticket, info) if trainer else cold.run(*ticket.requests))
    stats = stepper.stats
    assert not stepper.backend.encodings
    if store is not None:
        _check_recovery(stepper, store)
    stepper.flush()
    assert (stepper.stats.pages_used, stepper.stats.snapshots_used) == (0, 0)
    assert (stepper.stats.tiers.host_used, stepper.stats.tiers.staging_used) == (0, 0)
    for each in filter(None, (stepper, prefiller)):
        each.scheduler.close()
    return _flattened(stats) + bounds.reached + Counter({"requests": submitted, type(traffic).__name__: submitted})


def _audit_every(stepper, steps):
    """Returns the audit itself."""
    audit, calls = stepper.scheduler.audit, itertools.count(1)
    stepper.scheduler.audit = lambda: next(calls) % steps or audit()
    return audit


def _check_recovery(stepper, store):
    """Once the store works again, a flush leaves nothing unwritten that was still held."""
    store.before, tiers = lambda call: None, stepper.scheduler._tiers
    held, lost = list(tiers._device._slots), stepper.stats.tiers.lost_blocks
    stepper.flush()
    assert (stepper.stats.tiers.unwritten_blocks, stepper.stats.tiers.lost_blocks) == (0, lost)
    assert all(block.key in store.values or block.key in store.dropped for block in held)


def reuse_in_turn(seed, **options):
    """What each of a series of requests reuses, when it arrives after the one before has ended."""
    traffic, reused = Mixed(chance := random.Random(seed)), []
    backend = FakeBackend(asynchronous=True, page_tokens=4, snapshot_bytes=chance.choice([0, 64, 64]), vocabulary=12)
    sizes = {"chunk_tokens": chance.choice([8, 20, 512]), "snapshots": chance.choice([1, 2, 3, 6, 40])}
    _check_snapshots(stepper := Stepper(backend, **sizes, **options))
    for _ in range(12):
        [asked] = traffic.submission()
        for completion in stepper.run(asked):
            traffic.known.append([*asked.prompt, *completion.token_ids])
            reused.append(completion.cache_report and completion.cache_report.reused)
    return reused


def _check_snapshots(stepper):
    """Otherwise a wrong one would show only if a later request happened to start from it."""
    cache = stepper.scheduler._cache
    attach = cache._attach_snapshot

    def checked(lease, tokens, node, slot, **flags):
        unknown = flags.get("restored") or max(prefix := tokens(0, node.end)) >= FIRST_IMAGE_ID
        assert unknown or stepper.backend.holds_state(slot, prefix, lease._namespace.weights)
        attach(lease, tokens, node, slot, **flags)

    cache._attach_snapshot = checked


def _speculation(chance, info):
    """Some runs have a pipeline or async scheduling. Some have drafts, and so few tokens that many are right."""
    stages = chance.choice([1, 1, 1, 1, 2, 3])
    info = info | {"stages": stages, "asynchronous": stages == 1 and chance.random() < 0.6}
    if chance.random() < 0.65:
        return info, {}
    method = chance.choice(["ngram", "mtp"] if info["snapshot_bytes"] else ["ngram"])
    info |= {"cut_grid": 1, "snapshot_grid": 1, "decode_equals_prefill": True, "vocabulary": 6}
    options = {"speculate": method, "draft_tokens": chance.choice([1, 3, 7]), "adaptive_drafts": chance.random() < 0.3}
    return info | {"mtp": method == "mtp"}, options


def _lower_tiers(chance):
    store, faults = chance.choice([None, MemoryStore(), MemoryStore()]), random.Random(chance.random())

    def sometimes_fail(call):
        if (outage := store.outage) is StoreError or (outage and call == "write"):
            raise outage("injected")
        if faults.random() < 0.02:
            raise faults.choice([StoreError, StoreFullError])("injected")

    if store is not None:
        store.before, store.outage, store.dropped = sometimes_fail, None, set()
    tiers = TierOptions(
        host_cache=chance.choice([30_000, 300_000] if store is None else [0, 30_000, 300_000]),
        staging=chance.choice([10_000, None]),
        write_policy=chance.choice(["through", "back"]),
        prefetch_threshold=chance.choice([0, 16]),
        prefetch_rate=10**6,
    )
    return {"store": store, "tiers": tiers}


def _damage(store, chance):
    share = chance.choice([0.1, 0.1, 0.9])
    for key, value in store.values.copy().items():
        if (luck := chance.random()) < share:
            store.values[key] = value[:64] + bytes([value[64] ^ 1]) + value[65:]
        elif luck < share + 0.02:
            store.values.pop(key, None)
        if luck < share + 0.02:
            store.dropped.add(key)


def _prefill(prefiller, chance, asked):
    ticket = prefiller.submit(asked)
    prefiller.drain()
    answer, finished = Future(), ticket.events[-1]
    if chance.random() < 0.1:
        answer.set_exception(InjectedError())
    elif finished.error_kind is ErrorKind.NOT_STORED:
        answer.set_exception(HandoffError(Handoff.NOT_STORED, finished.error))
    else:
        answer.set_result(finished.published)
    return answer


def _check(ticket, cold):
    assert sum(isinstance(event, Finished) for event in ticket.events) == len(ticket.choices)
    assert sum(isinstance(event, Started) for event in ticket.events) <= len(ticket.choices)
    for choice, got, expected in zip(ticket.choices, ticket.completions, cold, strict=True):
        assert got.fingerprint in (None, expected.fingerprint) or expected.fingerprint is None
        if got.finish_reason in _CUT_SHORT or got.error_kind is ErrorKind.STEP_FAILED:
            assert got.error is None or "InjectedError" in got.error, got.error
            assert got.tokens == expected.tokens[: len(got.tokens)]
            assert got.prompt_scores in ((), expected.prompt_scores)
        else:
            assert (bits([got]), got.error) == (bits([expected]), expected.error)
        if got.cache_report is not None:
            counts = [*got.cache_report.reused.values(), *got.cache_report.recomputed.values()]
            assert min(counts) >= 0
            assert sum(counts) == len(choice.prompt)


def _counters(name, value):
    if isinstance(value, dict):
        for part, inner in value.items():
            yield from _counters(f"{name}.{part}", inner)
    elif isinstance(value, int):
        yield name, value


def _flattened(stats):
    counts = Counter()
    for name, value in attrs.asdict(stats).items():
        counts.update(value if name in ("reused", "recomputed", "finished") else dict(_counters(name, value)))
    return counts


def totals(seeds, audit_every=1):
    """The counters of several simulations, added up."""
    total = Counter()
    for seed in seeds:
        try:
            total += simulate(seed, audit_every=audit_every)
        except Exception as error:
            error.add_note(f"in the simulation with seed {seed}")
            raise
    return total


def _in_long_run(seed):
    """A failure is printed and counted, and the run goes on."""
    try:
        return totals([seed], _LONG_RUN_AUDITS)
    except Exception:
        traceback.print_exc()
        return Counter({"FAILED SEEDS": 1})


if __name__ == "__main__":
    logging.disable()
    gc.freeze()  # Otherwise every full collection walks through all of torch.
    first, count = map(int, sys.argv[1:])
    total = Counter()
    with ProcessPoolExecutor() as pool:
        for done, counts in enumerate(pool.map(_in_long_run, range(first, first + count), chunksize=10), 1):
            total += counts
            if done % 100 == 0:
                print(f"{total['requests']:,} requests have passed", file=sys.stderr)
    for name, value in sorted(total.items()):
        print(f"{name:36}{value:>16,}")
    sys.exit("FAILED SEEDS" in total)
