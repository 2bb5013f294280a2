"""The result of a check.

Any difference is a failure, whatever else went wrong. A pass also needs evidence that the condition under test, such
as a cache hit, really occurred.
"""

import enum
import itertools
from collections.abc import Sequence

import attrs


class Verdict(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_OBSERVED = "not observed"


class NotObservedError(Exception):
    """A check cannot run, because the server lacks an optional feature."""


@attrs.frozen
class Token:
    text: str
    logprob: float | None

    def __str__(self) -> str:
        return f"{self.text!r} ({self.logprob!r})"


@attrs.frozen
class Difference:
    """The first position at which two runs of one request differ. A run that had already ended has None."""

    request: int
    position: int
    reference: Token | None
    observed: Token | None

    def __str__(self) -> str:
        sides = (self.reference or "the end", self.observed or "the end")
        return f"request {self.request}, token {self.position}: {sides[0]} became {sides[1]}"


@attrs.frozen
class Reuse:
    prompt_tokens: int
    computed: int
    computed_again: int
    """Computed tokens that were also in an earlier prompt."""


@attrs.frozen
class Finding:
    verdict: Verdict
    detail: str
    differences: Sequence[Difference] = ()
    """One for each request that differed, the earliest position first."""
    reuse: Reuse | None = None


def compare(references: Sequence[Sequence[Token]], observed: Sequence[Sequence[Token]], unmet: str | None) -> Finding:
    """`unmet` names the precondition that did not hold, if there is one."""
    pairs = list(zip(references, observed, strict=True))
    found = (_first_difference(request, *pair) for request, pair in enumerate(pairs))
    if differences := sorted(filter(None, found), key=lambda difference: difference.position):
        other_tokens = sum(_texts(reference) != _texts(other) for reference, other in pairs)
        detail = f"{len(differences)} of {len(pairs)} replies differ, {other_tokens} of them in their tokens"
        return Finding(Verdict.FAILED, detail, differences)
    if unmet is not None:
        return Finding(Verdict.NOT_OBSERVED, unmet)
    return Finding(Verdict.PASSED, f"{sum(map(len, observed))} tokens and their log-probabilities are equal")


def _first_difference(request: int, reference: Sequence[Token], observed: Sequence[Token]) -> Difference | None:
    for position, (expected, found) in enumerate(itertools.zip_longest(reference, observed)):
        if expected != found:
            return Difference(request, position, expected, found)
    return None


def _texts(tokens: Sequence[Token]) -> list[str]:
    return [token.text for token in tokens]
