"""A sequence's recent acceptance rate, and the draft length that is worth it. It counts tokens and reads no clock."""

import attrs

_DECAY = 0.8


@attrs.define
class AcceptanceRate:
    """Assumes that each draft token is accepted with the same probability, given that those before it were."""

    _accepted: float = 1.5
    _verified: float = 2.0
    missed: bool = False
    """The first token of the latest draft was rejected."""

    def record(self, drafted: int, accepted: int) -> None:
        self._accepted = _DECAY * self._accepted + accepted
        self._verified = _DECAY * self._verified + min(accepted + 1, drafted)
        self.missed = not accepted

    def length(self, most: int, cost: float) -> int:
        """How many tokens to draft. `cost` is that of one draft token, as a fraction of the step that it may save."""
        chance = self._accepted / self._verified
        return sum(chance**depth >= cost for depth in range(1, most + 1))
