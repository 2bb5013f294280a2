"""A kernel beside a peer. Its time counts only if their results agree."""

from rows import check, compare

_TOLERANCE = 0.02


def beside(name, ours, peer, theirs, *, result, expected, limit=None):
    """`ours` and `theirs` are milliseconds, and `result` and `expected` what the two computed."""
    error = float((result.float() - expected.float()).norm() / expected.float().norm())
    if not error < _TOLERANCE:
        return check(name, False, f"the result differs from {peer}'s by {error:.1%}")
    return compare(name, ours, peer, theirs, limit)
