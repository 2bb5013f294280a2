"""The radix tree: prefix matching, locks and LRU eviction.

Nodes hold whole blocks. A match is the deepest node that every component accepts, even below a node that one refuses.
A lock covers a node and its ancestors. Unlocked nodes are in one LRU queue, each behind all its children, so the
first in the queue is always a leaf and no operation searches the tree.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

import attrs

from ._audit import require
from ._component import Component
from ._node import TOKEN_BYTES, Node, common_bytes, pack


@attrs.frozen
class Match:
    node: Node
    """The deepest node at whose end computation can resume; the root if there is none."""
    matched: int
    """How many leading tokens the tree holds, in whole blocks."""
    refuser: Component | None = None
    """The first component that refused position `matched`."""
    reason: str | None = None
    """The refuser's reason. None means that the whole match is usable."""

    @property
    def usable(self) -> int:
        return self.node.end


class Tree:
    """Sequences of token ids, from 0 to 2**32 - 1. Those with different salts share nothing."""

    def __init__(self, block: int, components: Sequence[Component] = ()) -> None:
        if block < 1:
            raise ValueError(f"a block must hold at least one token, not {block}")
        self.block = block
        self.root = Node(parent=None, start=0, end=0, packed=b"", label=None)
        self._components = tuple(components)
        self._lru: OrderedDict[Node, None] = OrderedDict()
        self._nodes = 0
        self._tokens = 0
        self._locked_tokens = 0

    @property
    def nodes(self) -> int:
        return self._nodes

    @property
    def tokens(self) -> int:
        return self._tokens

    @property
    def evictable_tokens(self) -> int:
        return self._tokens - self._locked_tokens

    def match(self, tokens: Sequence[int], salt: Hashable = "") -> Match:
        """Find the longest usable prefix of `tokens`, and mark the matched path as recently used."""
        deepest = self._descend(self.root, pack(tokens), salt)
        self._touch(deepest)
        usable = next((node for node in deepest.path() if self._refusal(node) is None), self.root)
        refusal = None if usable is deepest else self._refusal(deepest)
        return Match(usable, deepest.end) if refusal is None else Match(usable, deepest.end, *refusal)

    def insert(self, tokens: Sequence[int], salt: Hashable = "", *, after: Node | None = None) -> Node:
        """Add the whole blocks of `tokens`, which follow the locked node `after`, and return the node they end at."""
        if after is None:
            after = self.root
        elif after is not self.root and not after.locks:
            raise ValueError("lock a node before inserting after it")
        length = len(tokens) - len(tokens) % self.block
        packed = pack(tokens)[: length * TOKEN_BYTES]
        node = self._descend(after, packed, salt)
        if rest := packed[(node.end - after.end) * TOKEN_BYTES :]:
            leaf = Node(node, node.end, after.end + length, rest, self._label(node, rest, 0, salt))
            node.children[leaf.label] = leaf
            self._nodes += 1
            self._tokens += leaf.end - leaf.start
            node = leaf
        self._touch(node)
        return node

    def lock(self, node: Node, *, instead_of: Node | None = None) -> None:
        """Keep the path to `node` from eviction. Moving a lock down from an ancestor visits only the nodes between."""
        above = self.root if instead_of is None else instead_of
        between = []
        reached = node
        while reached.end > above.end and reached.parent is not None:
            between.append(reached)
            reached = reached.parent
        if reached is not above or (above is not self.root and not above.locks):
            raise ValueError("a lock needs a node of the tree, and can move only down from a locked ancestor")
        for ancestor in between:
            if not ancestor.locks:
                del self._lru[ancestor]
                self._locked_tokens += ancestor.end - ancestor.start
            ancestor.locks += 1

    def unlock(self, node: Node) -> None:
        if node is not self.root and not node.locks:
            raise ValueError("the node is not locked")
        for ancestor in node.path():
            ancestor.locks -= 1
            if not ancestor.locks:
                self._lru[ancestor] = None
                self._locked_tokens -= ancestor.end - ancestor.start

    def evict(self, tokens: int) -> int:
        """Evict `tokens`, rounded up to whole blocks, from the least recently used leaves. Returns how many went."""
        dropped = 0
        while dropped < tokens and self._lru:
            dropped += self.trim(next(iter(self._lru)), tokens - dropped)
        return dropped

    def trim(self, leaf: Node, tokens: int) -> int:
        """As `evict`, from the end of one unlocked leaf. What remains of it becomes a new leaf, the next in line."""
        if leaf.children or leaf not in self._lru or tokens < 1:
            raise ValueError("only an unlocked leaf of the tree can be trimmed, by one token or more")
        if (kept := leaf.end - leaf.start - (tokens + -tokens % self.block)) > 0:
            head = self._split(leaf, kept)
            self._lru[head] = None
            self._lru.move_to_end(head, last=False)
        self._remove(leaf)
        return leaf.end - leaf.start

    def audit(self) -> None:
        """Check the bookkeeping of the tree and its components, and raise `AuditError` on a mismatch."""
        nodes = [self.root]
        for node in nodes:
            for label, child in node.children.items():
                require(child.parent is node and child.start == node.end, "a child starts where its parent ends")
                salt = label[0] if isinstance(label, tuple) else None
                require(label == child.label == self._label(node, child.packed, 0, salt), "labels are first blocks")
                nodes.append(child)
        del nodes[0]
        places = {node: place for place, node in enumerate(self._lru)}
        for node in nodes:
            length = node.end - node.start
            require(length > 0 and length % self.block == 0, "a node holds whole blocks")
            require(len(node.packed) == length * TOKEN_BYTES, "a node's tokens fill its span")
            require(node.locks >= sum(child.locks for child in node.children.values()), "locks run to the root")
        require(places.keys() == {node for node in nodes if not node.locks}, "exactly the unlocked nodes are queued")
        for node, place in places.items():
            require(all(places[child] < place for child in node.children.values()), "children are evicted first")
        require(self._nodes == len(nodes), "the count of nodes is right")
        require(self._tokens == sum(node.end - node.start for node in nodes), "the count of tokens is right")
        require(self.evictable_tokens == sum(node.end - node.start for node in places), "the locked count is right")
        for component in self._components:
            component.audit(set(nodes))

    def _refusal(self, node: Node) -> tuple[Component, str] | None:
        for component in self._components:
            if (reason := component.refusal(node)) is not None:
                return component, reason
        return None

    def _label(self, parent: Node, packed: bytes, offset: int, salt: Hashable) -> Hashable:
        block = packed[offset : offset + self.block * TOKEN_BYTES]
        return (salt, block) if parent is self.root else block

    def _descend(self, node: Node, packed: bytes, salt: Hashable) -> Node:
        """Follow `packed` down from `node`, splitting where it leaves a node. The caller must touch the result."""
        offset = 0
        while child := node.children.get(self._label(node, packed, offset, salt)):
            if not packed.startswith(child.packed, offset):
                shared = common_bytes(child.packed, packed[offset : offset + len(child.packed)]) // TOKEN_BYTES
                return self._split(child, shared - shared % self.block)
            offset += len(child.packed)
            node = child
        return node

    def _split(self, child: Node, length: int) -> Node:
        """Move the first `length` tokens of `child` to a new parent, which the caller must queue if it is unlocked."""
        assert child.parent is not None
        size = length * TOKEN_BYTES
        parent = Node(child.parent, child.start, child.start + length, child.packed[:size], child.label, child.locks)
        child.parent.children[parent.label] = parent
        child.parent, child.start, child.packed = parent, parent.end, child.packed[size:]
        child.label = self._label(parent, child.packed, 0, None)
        parent.children[child.label] = child
        self._nodes += 1
        for component in self._components:
            component.split(parent, child)
        return parent

    def _touch(self, node: Node) -> None:
        for ancestor in node.path():
            if ancestor.locks:
                return
            self._lru[ancestor] = None
            self._lru.move_to_end(ancestor)

    def _remove(self, leaf: Node) -> None:
        assert leaf.parent is not None
        for component in self._components:
            component.remove(leaf)
        del leaf.parent.children[leaf.label], self._lru[leaf]
        leaf.parent = None
        self._nodes -= 1
        self._tokens -= leaf.end - leaf.start
