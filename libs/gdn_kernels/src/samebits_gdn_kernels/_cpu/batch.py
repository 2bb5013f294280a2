"""The metadata of a batch: which state each sequence continues, and where its snapshots go."""

import attrs
import torch

from samebits_row_kernels.cpu_primitives import Ints, check, inline, valid_starts


@attrs.frozen(eq=False)
class StateBatch:
    """The state slots of a packed batch of variable-length sequences. All three tensors are int32.

    Sequence s owns the rows starts[s]:starts[s + 1], and advances the state in slots[s] in place. Where snapshots[r] is
    not -1, the state just after row r is also written to that slot. No slot may be named twice.
    """

    starts: torch.Tensor
    slots: torch.Tensor
    snapshots: torch.Tensor

    def __attrs_post_init__(self) -> None:
        check("slots", self.slots, None, dtype=torch.int32)
        check("starts", self.starts, len(self.slots) + 1, dtype=torch.int32)
        check("snapshots", self.snapshots, None, dtype=torch.int32)


def batch_arguments(batch: StateBatch, rows: int, states: torch.Tensor) -> tuple[torch.Tensor | int, ...]:
    check("snapshots", batch.snapshots, rows, dtype=torch.int32)
    if rows and not len(batch.slots):
        raise ValueError(f"the batch has no sequence for its {rows} rows")
    return states, len(states), batch.starts, batch.slots, batch.snapshots, len(batch.slots), rows


@inline
def indices_in_range(
    sequence: int, num_slots: int, starts: Ints, slots: Ints, snapshots: Ints, sequences: int, rows: int
) -> bool:
    if not (valid_starts(starts, sequences, rows) and 0 <= slots[sequence] < num_slots):
        return False
    valid = True
    for r in range(starts[sequence], starts[sequence + 1]):
        valid &= -1 <= snapshots[r] < num_slots
    return valid
