"""Determinism checks: one request must give the same tokens and log-probabilities under different conditions.

Values are compared with ==. Where possible, the run under test comes before its reference run, so that it is computed
in full even on a server whose prefix cache cannot be bypassed.
"""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs

from .findings import Finding, NotObservedError, compare
from .probe import CacheScope, Probe, Run

# No length is a multiple of a likely block size, and the longest of each kind exceeds a common prefill chunk size.
_PROMPT = 77
_CONCURRENT_PROMPTS = (5, 19, 37, 61, 83, 131, 173, 277)
_LATE_PROMPTS = (601, 23)
_CACHED_PROMPT, _EXTENSION = 601, 45
_LONG_OUTPUT = 150
_RUNNING_OUTPUT = 1024
_WORDS_AFTER_IMAGE = 70


def repeat(probe: Probe) -> Finding:
    prompt = probe.prompt(_PROMPT)
    return _compare([probe.complete(prompt)], [probe.complete(prompt)], None)


def seeded(probe: Probe) -> Finding:
    prompt = probe.prompt(_PROMPT)
    first, second, other = (probe.complete(prompt, temperature=1, seed=seed) for seed in (1, 1, 2))
    return _compare([first], [second], "another seed gave the same reply" if other.tokens == first.tokens else None)


def concurrent(probe: Probe) -> Finding:
    prompts = [probe.prompt(length) for length in _CONCURRENT_PROMPTS]
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(probe.complete, prompts))
    overlapped = any(itertools.starmap(_overlap, itertools.combinations(together, 2)))
    unmet = None if overlapped else "no two requests were seen to run at once"
    return _compare([probe.complete(prompt) for prompt in prompts], together, unmet)


def arrivals(probe: Probe) -> Finding:
    """One request keeps decoding while a long and then a short request arrive and finish."""
    prompt, newcomers = probe.prompt(_PROMPT), [probe.prompt(length) for length in _LATE_PROMPTS]
    decoding, done = threading.Event(), threading.Event()

    def keep_reading() -> bool:
        decoding.set()
        return not done.is_set()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(probe.complete, prompt, keep_reading=keep_reading, max_tokens=_RUNNING_OUTPUT)
        running.add_done_callback(lambda _: decoding.set())
        try:
            decoding.wait()
            late = [probe.complete(newcomer) for newcomer in newcomers]
        finally:
            done.set()
    resident = running.result()
    alone = [probe.complete(prompt, max_tokens=len(resident.tokens)), *map(probe.complete, newcomers)]
    joined = all(run.halfway < resident.arrivals[-1] for run in late)
    return _compare(alone, [resident, *late], None if joined else "the newcomers did not run beside the first request")


def warm_prompt(probe: Probe) -> Finding:
    """A prompt is repeated, and then sent with a suffix."""
    prompt, cache = probe.prompt(_CACHED_PROMPT), CacheScope()
    longer = prompt + probe.prompt(_EXTENSION)
    first, *warm = (probe.complete(tokens, cache) for tokens in (prompt, prompt, longer))
    cold = [first, probe.complete(longer)]
    return _compare(cold, warm, _unmet_cache_precondition(cold, warm, beyond=0))


def warm_output(probe: Probe) -> Finding:
    """A prompt is continued with its own output, so that state cached by decoding replaces a prefill."""
    prompt, cache = probe.prompt(_PROMPT), CacheScope()
    longer = [*prompt, *_ids(probe.complete(prompt, cache, max_tokens=_LONG_OUTPUT)), *probe.prompt(_EXTENSION)]
    warm, cold = [probe.complete(longer, cache)], [probe.complete(longer)]
    return _compare(cold, warm, _unmet_cache_precondition(cold, warm, beyond=len(prompt)))


def images(probe: Probe) -> Finding:
    """A message is sent with one image, then with another of the same size, and then with the first again."""
    text, cache = {"type": "text", "text": probe.message("user", _WORDS_AFTER_IMAGE)["content"]}, CacheScope()
    one, other = ([probe.image(), text] for _ in range(2))
    first, *warm = (probe.answer(content, cache) for content in (one, other, one))
    cold = [probe.answer(other), first]
    blind = "another image gave the same reply" if cold[0].tokens == first.tokens else None
    return _compare(cold, warm, blind or _unmet_cache_precondition(cold, warm, beyond=0))


def scored(probe: Probe) -> Finding:
    prompt = probe.prompt(_PROMPT)
    generated = probe.complete(prompt)
    whole = [*prompt, *_ids(generated)]
    scores = probe.complete(whole, echo=True, max_tokens=1).tokens[len(prompt) : len(whole)]
    if len(scores) != len(generated.tokens):
        raise NotObservedError("the server does not score a prompt that it echoes")
    # The tokens are the same by construction, however the server prints them in an echoed prompt.
    tokens = [attrs.evolve(token, logprob=score.logprob) for token, score in zip(generated.tokens, scores, strict=True)]
    return compare([generated.tokens], [tokens], None)


def _compare(references: Sequence[Run], observed: Sequence[Run], unmet: str | None) -> Finding:
    return compare([run.tokens for run in references], [run.tokens for run in observed], unmet)


def _overlap(one: Run, other: Run) -> bool:
    """Each began before the other was half done. A shorter overlap could come from the client's own threads."""
    return one.arrivals[0] < other.halfway and other.arrivals[0] < one.halfway


def _ids(run: Run) -> Sequence[int]:
    if run.ids is None:
        raise NotObservedError("the server did not give the id of every token that it generated")
    return run.ids


def _unmet_cache_precondition(cold: Sequence[Run], warm: Sequence[Run], *, beyond: int) -> str | None:
    if any(run.cached is None for run in (*cold, *warm)):
        return "the server does not report cached tokens"
    hits = [(reference, run) for reference, run in zip(cold, warm, strict=True) if (run.cached or 0) > beyond]
    if not hits:
        return "no generated token was reused" if beyond else "nothing was reused"
    if all(reference.cached for reference, _ in hits):
        return "the server could not be made to run cold"
    return None
