"""The error for a broken invariant. Unlike `assert`, the check also runs under `python -O`."""


class AuditError(AssertionError):
    """An invariant does not hold; the message names it."""


def require(holds: object, invariant: str) -> None:
    """Raise `AuditError` unless the invariant holds."""
    if not holds:
        raise AuditError(f"broken invariant: {invariant}")
