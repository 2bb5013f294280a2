"""Activations between ranks: gloo on CPUs, NCCL on GPUs. They are copied and never added up, so no bit can change."""

import math
from typing import Any

import torch

from .._model import Device, Share
from .meeting import Meeting


class Wires:
    device: Device
    """Set once the model is loaded."""

    def __init__(self, meeting: Meeting, share: Share, *, nccl: bool) -> None:
        rank, strips = meeting.rank, share.strips

        def join(purpose: str, members: range) -> Any:
            return meeting.group(purpose, members, nccl=nccl) if len(members) > 1 else None

        self._share = share
        self._across = join("strips", range(rank - share.strip, rank - share.strip + strips))
        self._along = join("stages", range(share.strip, meeting.size, strips))
        self._staging: dict[torch.dtype, torch.Tensor] = {}

    def exchange(self, strip: torch.Tensor, whole: torch.Tensor) -> None:
        share = self._share
        staged = self._staged((share.strips, *strip.shape), strip.dtype)
        self.device.assign(own := staged[share.strip], strip)
        self._across.allgather([list(staged.unbind())], [own]).wait()
        self.device.assign(whole.unflatten(-1, (share.strips, -1)), staged.movedim(0, -2))

    def pass_on(self, rows: torch.Tensor) -> None:
        """To the next stage."""
        self.device.assign(staged := self._staged(rows.shape, rows.dtype), rows)
        self._along.send([staged], self._share.stage + 1, 0).wait()

    def take(self, rows: torch.Tensor) -> None:
        """From the stage before."""
        self._along.recv([staged := self._staged(rows.shape, rows.dtype)], self._share.stage - 1, 0).wait()
        self.device.assign(rows, staged)

    def _staged(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Contiguous memory, valid until the next call."""
        size = math.prod(shape)
        if len(self._staging.get(dtype, ())) < size:
            self._staging[dtype] = self.device.zeros((2 * size,), dtype)
        return self._staging[dtype][:size].view(shape)
