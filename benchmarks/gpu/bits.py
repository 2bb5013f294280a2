"""The promise, through the whole engine: tokens and log-probabilities are compared with `==`.

A check passes only if its situation was seen to arise, and if the answers are varied enough to show a difference.
"""

import itertools
import math
import tempfile
import zlib

from device import REHEARSAL, model_named, size
from engines import GREEDY, RECOMMENDED, ask, generate, prompt, start
from rows import check

from samebits_engine import Request, Sampling, TierOptions

_HOT = {"temperature": 10.0, "top_logprobs": 2}
"""A draft shares its noise with the token that checks it. Where noise decides, even a random module's are accepted."""
_SHARED_LENGTHS, _OWN_LENGTHS = size((0, 63, 896, 2100), (0, 16)), size((1, 17, 130, 385), (2,))
_OUTPUT = size(24, 3)
_SMALL_POOL = size(2560, 48)
"""In tokens. It holds the longest request, but not much more."""


def dense(shape, batch, options):
    trial = _Trial(model_named(shape), shape)
    with start(trial.model, **_pools(batch) | options) as started:
        yield from trial.on_the_device(started.engine, batch)
        growing = [ask(prompt(trial.model, size(250, 14), n), size(200, 5), RECOMMENDED) for n in range(size(8, 2))]
        unpreempted = generate(started.engine, growing)
        graphs = started.at_start.graphs
        yield started.nothing_late(f"{shape} bits")

    with tempfile.TemporaryDirectory() as store:
        tiers = {"store": store, "tiers": TierOptions(host_cache=size(2**31, 2**22), prefetch_threshold=16)}
        small = {"kv_tokens": _SMALL_POOL, "snapshots": 2, "max_running": len(growing)}
        with start(trial.model, **_pools(batch) | options | tiers | small) as started:
            yield from trial.through_the_tiers(started.engine)
            preempted = generate(started.engine, growing)
            yield trial.compare("preempted", unpreempted, preempted, preemptions=started.engine.stats().preemptions)

    eager = {"cuda_graphs": False, "chunk_tokens": size(208, 16)}
    with start(trial.model, **_pools(batch) | options | eager) as started:
        evidence = {} if REHEARSAL or options.get("cuda_graphs") is False else {"graphs_before": graphs}
        answers = generate(started.engine, trial.requests)
        evidence["cuts"] = started.engine.stats().prefill_cuts
        yield trial.compare("eager, in small chunks", trial.alone, answers, **evidence)


def speculative(shape, batch, options):
    trial = _Trial(model_named(shape), f"{shape} with MTP")
    with start(trial.model, **_pools(batch) | {"speculate": "mtp", "adaptive_drafts": False} | options) as started:
        yield from trial.on_the_device(started.engine, batch)
        stats = started.engine.stats()
        yield started.nothing_late(f"{trial.name} bits")

    plain = {"speculate": None, "draft_tokens": None, "adaptive_drafts": True, "cuda_graphs": False}
    with start(trial.model, **_pools(batch) | options | plain) as started:
        yield trial.compare(
            "against eager, without speculation",
            generate(started.engine, trial.requests),
            trial.alone,
            drafts_accepted=stats.draft_tokens_accepted,
            rejected=stats.draft_tokens - stats.draft_tokens_accepted,
        )


def _pools(batch):
    pools = {"max_running": size(batch, 4), "kv_tokens": size(32768, 512), "snapshots": size(32, 8)}
    return pools | size({}, {"chunk_tokens": 32})


class _Trial:
    def __init__(self, model, name):
        self.model, self.name, self.alone = model, name, []
        shared = prompt(model, max(_SHARED_LENGTHS), 0)
        prompts = [shared[:n] + prompt(model, m, n + m) for n in _SHARED_LENGTHS for m in _OWN_LENGTHS]
        samplings = itertools.cycle([RECOMMENDED, _HOT, GREEDY])
        self.requests = [ask(each, _OUTPUT, next(samplings)) for each in prompts]

    def on_the_device(self, engine, batch):
        for request in self.requests:
            engine.flush_cache()
            self.alone += generate(engine, [request])
        yield soundness(f"{self.name}: alone and cold", self.alone)

        engine.flush_cache()
        crowd = [ask(prompt(self.model, size(5 + n % 60, 2), -n), size(40, 1)) for n in range(1, size(batch, 2))]
        before = engine.stats().steps
        answers = generate(engine, self.requests + crowd)
        saved = sum(len(each.tokens) for each in answers) - (engine.stats().steps - before)
        yield self.compare("in a crowd", self.alone, answers[: len(self.alone)], steps_saved=saved)

        rounds = size(2, 1)  # The crowd may have evicted the snapshots that the first round needs.
        warm = [each for _ in range(rounds) for each in generate(engine, self.requests)]
        yield self.compare("warm", self.alone * rounds, warm, tokens_reused=_reused(warm, "device"))

        wholes = [[*request.prompt, *each.token_ids] for request, each in zip(self.requests, self.alone, strict=True)]
        scored = generate(engine, [Request(whole, Sampling(max_tokens=0), score_prompt=True) for whole in wholes])
        yield same_bits(
            f"{self.name}: scored as a prompt",
            [[(token.id, token.logprob) for token in each.tokens] for each in self.alone],
            [[(token.id, token.logprob) for token in each.prompt_scores[-_OUTPUT:]] for each in scored],
        )

    def through_the_tiers(self, engine):
        longest, expected = self.requests[-1:], self.alone[-1:]
        generate(engine, longest)
        generate(engine, [ask(prompt(self.model, _SMALL_POOL - 2, 1), 1)])  # Evicts all else from the device.
        answers = generate(engine, longest)
        yield self.compare("from the host cache", expected, answers, tokens_reused=_reused(answers, "host"))
        print("Flushed:", engine.flush_cache())
        answers = generate(engine, longest)
        yield self.compare("from a store", expected, answers, tokens_reused=_reused(answers, "storage"))

    def compare(self, situation, expected, observed, **evidence):
        answers = ([each.tokens for each in side] for side in (expected, observed))
        return same_bits(f"{self.name}: {situation}", *answers, **evidence)


def soundness(name, completions):
    """Equal answers would prove nothing if the model gave a constant."""
    logprobs = [token.logprob for each in completions for token in each.tokens]
    digest = zlib.crc32(repr([each.tokens for each in completions]).encode())
    sound = all(map(math.isfinite, logprobs)) and len({*logprobs}) > len(logprobs) / 2
    return check(name, sound, f"{len({*logprobs})} distinct log-probabilities in {len(logprobs)}; digest {digest:08x}")


def same_bits(name, expected, observed, **evidence):
    """Compares two lists of answers. Each count in `evidence` must be positive, or the situation did not arise."""
    differences = []
    for request, pair in enumerate(zip(expected, observed, strict=True)):
        tokens = enumerate(itertools.zip_longest(*pair))
        differences += itertools.islice(((at, request, old, new) for at, (old, new) in tokens if old != new), 1)
    if differences:
        position, request, old, new = min(differences)
        print(f"{name}: in request {request}, token {position} was {old} and became {new}")
        first = f"first request {request} at token {position}"
        return check(name, False, f"{len(differences)} of {len(expected)} answers differ, {first}")
    counts = "".join(f"; {label.replace('_', ' ')}: {count}" for label, count in evidence.items())
    if not all(count > 0 for count in evidence.values()):
        return check(name, False, f"the situation did not arise{counts}")
    return check(name, True, f"{sum(map(len, expected))} tokens equal{counts}")


def _reused(completions, tier):
    return sum(each.cache_report.reused[tier] for each in completions)
