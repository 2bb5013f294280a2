"""The component for KV pages. Each node holds the pages of its own tokens.

A node has all its pages or none, and has them only if its parent does. An attached page belongs to the tree, which
frees it exactly once.
"""

from collections.abc import Callable, Iterator, Sequence, Set

from ._audit import require
from ._component import Component
from ._node import Node


class Pages(Component):
    """One page number for every `page_tokens` tokens, which must divide the tree's block. Refuses with `no_kv`."""

    def __init__(self, page_tokens: int, free: Callable[[Sequence[int]], None]) -> None:
        self._page_tokens = page_tokens
        self._free = free
        self._held: dict[Node, list[int]] = {}

    def __iter__(self) -> Iterator[int]:
        return (page for pages in self._held.values() for page in pages)

    def table(self, node: Node) -> list[int]:
        """The pages from position 0 to the end of `node`."""
        table: list[int] = []
        for ancestor in reversed(list(node.path())):
            table += self._held[ancestor]
        return table

    def attach(self, node: Node, table: list[int]) -> None:
        """Hand over a sequence's pages up to the end of `node`; `table` lists them from position 0.

        Where the tree has those tokens already, `table` is pointed at the tree's pages, then the duplicates are freed.
        """
        if node.end % self._page_tokens or len(table) * self._page_tokens < node.end:
            raise ValueError(f"{len(table)} pages of {self._page_tokens} tokens cannot end at position {node.end}")
        for ancestor in node.path():
            span = slice(ancestor.start // self._page_tokens, ancestor.end // self._page_tokens)
            offered = table[span]
            held = self._held.setdefault(ancestor, offered)
            if held is offered:
                continue
            if held == offered:
                return  # The sequence shares this node, and so everything above it.
            table[span] = held
            self._free([page for page, kept in zip(offered, held, strict=True) if page != kept])

    def refusal(self, node: Node) -> str | None:
        return None if node in self._held else "no_kv"

    def split(self, head: Node, tail: Node) -> None:
        if (pages := self._held.get(tail)) is not None:
            count = (head.end - head.start) // self._page_tokens
            self._held[head], self._held[tail] = pages[:count], pages[count:]

    def remove(self, leaf: Node) -> None:
        if leaf in self._held:
            self._free(self._held.pop(leaf))

    def audit(self, nodes: Set[Node]) -> None:
        for node, pages in self._held.items():
            require(node in nodes, "pages belong to nodes of the tree")
            require(len(pages) * self._page_tokens == node.end - node.start, "a node's pages cover its tokens")
            require(node.start == 0 or node.parent in self._held, "a path's pages have no gap")
        every = list(self)
        require(len(every) == len(set(every)), "no page is held twice")
