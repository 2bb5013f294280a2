"""`Component`: the interface for keeping data on the tree.

The tree itself holds only tokens, locks and the eviction order. A component keeps its own data for each node, is told
of splits and removals, and can refuse a node as the place to resume a prefix.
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
        """`leaf` is about to be evicted. Components are called in the order in which the tree was given them."""

    def audit(self, nodes: Set[Node]) -> None:
        """Check the bookkeeping against all the nodes but the root. Raise `AuditError` on a mismatch."""
