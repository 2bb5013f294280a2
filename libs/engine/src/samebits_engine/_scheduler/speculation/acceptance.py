"""How long a draft pays, judged by how a choice's drafts have fared. It counts tokens and never reads a clock."""

import attrs

_DECAY = 0.8


@attrs.define
class AcceptanceRate:
    """Each token of a draft is taken to be right with the same chance, if those before it were."""

    _accepted: float = 1.5
    _verified: float = 2.0
    missed: bool = False
    """The latest draft was wrong from its first token."""

    def record(self, drafted: int, accepted: int) -> None:
        self._accepted = _DECAY * self._accepted + accepted
        self._verified = _DECAY * self._verified + min(accepted + 1, drafted)
        self.missed = not accepted

    def length(self, most: int, cost: float) -> int:
        """How many tokens are likely enough to be accepted. `cost` is that of one, as a part of what it may save."""
        chance = self._accepted / self._verified
        return sum(chance**depth >= cost for depth in range(1, most + 1))
