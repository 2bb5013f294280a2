"""The replies that are being generated, so that a trainer can abort them. Only the event loop uses this."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

from .generation import Generation


class OpenReplies:
    def __init__(self) -> None:
        self._ids: dict[Generation, Sequence[Collection[str]]] = {}

    @contextlib.contextmanager
    def holding(self, generation: Generation, ids: Sequence[Collection[str]]) -> Iterator[None]:
        """`ids` has the names of each prompt of the generation."""
        self._ids[generation] = ids
        try:
            yield
        finally:
            del self._ids[generation]

    def abort(self, ids: Collection[str] | None) -> int:
        """End the prompts with these ids, or all if None, with the tokens that they have. Returns their number."""
        wanted, count = frozenset(ids or ()), 0
        for generation, own in self._ids.items():
            prompts = [index for index, names in enumerate(own) if ids is None or not wanted.isdisjoint(names)]
            generation.abort(prompts)
            count += len(prompts)
        return count
