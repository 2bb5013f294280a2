"""A node of the radix tree: a run of tokens.

Tokens are packed into bytes, so that comparing them is a `memcmp`. A node's `end` never changes: a split moves its
first tokens to a new parent, so a reference to a node always stands for the same prefix.
"""

from array import array
from collections.abc import Hashable, Iterator, Sequence

import attrs

TOKEN_BYTES = array("I").itemsize


def pack(tokens: Sequence[int]) -> bytes:
    """Token ids as bytes. An `array("I")` is copied whole; other sequences are read id by id."""
    if isinstance(tokens, array) and tokens.typecode == "I":
        return tokens.tobytes()
    return array("I", list(tokens)).tobytes()


def common_bytes(first: bytes, second: bytes) -> int:
    """The length of the longest common prefix, found by bisection."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences share."""
    if not first or not second or first[0] != second[0]:
        return 0
    return common_bytes(pack(first), pack(second)) // TOKEN_BYTES


@attrs.define(eq=False, repr=False)
class Node:
    """The tokens from `start` to `end` of every sequence that passes through it. Only the tree changes a node."""

    parent: "Node | None"
    start: int
    end: int
    packed: bytes
    label: Hashable
    """The key among its parent's children."""
    locks: int = 0
    """The lock reference count: locks on this node and on its descendants."""
    children: "dict[Hashable, Node]" = attrs.field(factory=dict)

    def path(self) -> "Iterator[Node]":
        """This node and its ancestors, deepest first, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def __repr__(self) -> str:
        return f"<Node {self.start}:{self.end}>"
