"""The log-probabilities of scored prompts, so that a shared prefix is scored once.

To resume at position p, a scored prompt needs the score of token p too, which came from the row before the snapshot.
So scores are kept in a radix tree of their own that is exact to the token. They live in host memory, and the least
recently used go first.
"""

from collections.abc import Sequence

from samebits_radix import Component, Node, Tree

from .._api.events import Token
from .namespace import Namespace

SCORE_BYTES = 128 * 2**20
_TOKEN_BYTES, _ALTERNATIVE_BYTES, _NODE_BYTES = 160, 120, 800
"""About what Python takes for each."""
_UNSCORED = Token(0, 0.0)
"""Stands in for the first token's score, which does not exist."""


class PromptScores(Component):
    def __init__(self) -> None:
        self._held: dict[Node, tuple[int, list[Token]]] = {}
        """For each node, how many alternatives were asked for, and a score for each of its tokens."""
        self._bytes = 0
        self._tree = Tree(block=1, components=[self])

    def record(self, prompt: Sequence[int], namespace: Namespace, alternatives: int, scores: Sequence[Token]) -> None:
        """`scores` are for the tokens from the second on, and may end before the prompt does.

        One prompt takes at most half of the memory.
        """
        most = SCORE_BYTES // 2 // (_TOKEN_BYTES + alternatives * _ALTERNATIVE_BYTES)
        for node in self._tree.insert(prompt[: min(len(scores), most) + 1], namespace).path():
            if node in self._held and self._held[node][0] >= alternatives:
                break
            self.remove(node)
            own = scores[max(node.start - 1, 0) : node.end - 1]
            self._hold(node, alternatives, [*own] if node.start else [_UNSCORED, *own])
        while self._bytes + self._tree.nodes * _NODE_BYTES > SCORE_BYTES:
            self._tree.evict(256)

    def lookup(self, prompt: Sequence[int], namespace: Namespace, alternatives: int, start: int) -> list[Token]:
        """The scores that are known with enough alternatives, for the tokens from position `start` on."""
        scores: list[Token] = []
        nodes = [node for node in self._tree.match(prompt, namespace).node.path() if node.end > start]
        for node in reversed(nodes):
            kept, own = self._held[node]
            if kept < alternatives:
                break
            own = own[max(start - node.start, 0) :]
            scores += own if kept == alternatives else [Token(t.id, t.logprob, t.top[:alternatives]) for t in own]
        return scores

    def split(self, head: Node, tail: Node) -> None:
        alternatives, scores = self._held[tail]
        length = head.end - head.start
        self._held[head], self._held[tail] = (alternatives, scores[:length]), (alternatives, scores[length:])

    def remove(self, leaf: Node) -> None:
        if leaf in self._held:
            self._bytes -= _size(*self._held.pop(leaf))

    def _hold(self, node: Node, alternatives: int, scores: list[Token]) -> None:
        self._held[node] = alternatives, scores
        self._bytes += _size(alternatives, scores)


def _size(alternatives: int, scores: Sequence[Token]) -> int:
    return len(scores) * (_TOKEN_BYTES + alternatives * _ALTERNATIVE_BYTES)
