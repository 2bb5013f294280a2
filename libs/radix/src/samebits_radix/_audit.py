"""How an audit reports a ledger that disagrees with a recount. It works under `python -O` too."""


class AuditError(AssertionError):
    """An invariant does not hold; the message names it."""


def require(holds: object, invariant: str) -> None:
    if not holds:
        raise AuditError(f"broken invariant: {invariant}")
