"""The metadata of a batch: which state each sequence continues, and where its snapshots go."""

import attrs
import torch

from samebits_row_kernels.triton_primitives import aligned, check


@attrs.frozen(eq=False)
class StateBatch:
    """The state slots of a packed batch of variable-length sequences. All three tensors are int32.

    Sequence s owns the rows starts[s]:starts[s + 1], and advances the state in slots[s] in place. Where snapshots[r] is
    not -1, the state just after row r is also written to that slot. No slot may be named twice, except by empty
    sequences, which touch nothing. starts[0] is 0, and rows past the last sequence are ignored.
    """

    starts: torch.Tensor
    slots: torch.Tensor
    snapshots: torch.Tensor

    def __attrs_post_init__(self) -> None:
        for name, length in (("slots", None), ("starts", len(self) + 1), ("snapshots", None)):
            check(name, getattr(self, name), length, dtypes=(torch.int32,))

    def __len__(self) -> int:
        return len(self.slots)


def state_arguments(batch: StateBatch, rows: int, states: torch.Tensor, *shape: int) -> tuple[object, ...]:
    check("snapshots", batch.snapshots, rows, dtypes=(torch.int32,))
    return *aligned("states", states, None, *shape, dtypes=(torch.float32,)), batch.starts, batch.slots, batch.snapshots
