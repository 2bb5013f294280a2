"""The seam through which data is kept on the tree.

The tree holds tokens, locks and an eviction order. Everything else is a component, which keeps its own data by node,
follows splits and removals, and has a vote on where a prefix can be resumed.
"""

from collections.abc import Set

from ._node import Node


class Component:
    """Accepts every node and keeps nothing. Override what you need."""

    def refusal(self, node: Node) -> str | None:
        """The reason why computation cannot resume at the end of `node`, or None if it can."""
        return None

    def split(self, head: Node, tail: Node) -> None:
        """The new node `head` has taken the first tokens of `tail`, and is now its parent."""

    def remove(self, leaf: Node) -> None:
        """`leaf` is about to be evicted. Components hear of it in the order in which the tree was given them."""

    def audit(self, nodes: Set[Node]) -> None:
        """Recount every ledger, given all the nodes but the root. Raise `AuditError` on a difference."""
