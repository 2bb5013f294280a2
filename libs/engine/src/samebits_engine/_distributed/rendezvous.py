"""How ranks find each other. Groups are made by hand, so torch's default group stays free for the caller's own use."""

import datetime
import os
from collections.abc import Sequence
from typing import Any

import attrs
import torch.distributed

dist: Any = torch.distributed  # Its stubs leave out what a build may lack.

LONG_TIMEOUT = datetime.timedelta(hours=24)
"""For a rank that is still loading or computing. Its control channel notices much sooner if it is dead."""


@attrs.frozen(kw_only=True)
class Rendezvous:
    store: Any
    rank: int
    size: int
    local_rank: int
    local_size: int
    """How many ranks this machine has."""
    loopback: bool

    @classmethod
    def at_file(cls, file: str, rank: int, size: int) -> "Rendezvous":
        """For ranks on one machine, which listen only on its loopback address."""
        store = dist.FileStore(file, -1)
        store.set_timeout(LONG_TIMEOUT)
        return cls(store=store, rank=rank, size=size, local_rank=rank, local_size=size, loopback=True)

    @classmethod
    def by_torchrun(cls) -> "Rendezvous":
        """Raises `ValueError` if the environment is not one that torchrun has set."""
        store, rank, size = next(dist.rendezvous("env://", timeout=LONG_TIMEOUT))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return cls(
            store=dist.PrefixStore(f"samebits/{attempt}", store),
            rank=rank,
            size=size,
            local_rank=int(os.environ.get("LOCAL_RANK", "0")),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
            loopback=False,
        )

    def group(self, purpose: str, members: Sequence[int], *, nccl: bool = False) -> Any:
        """A process group. Waits until all `members` have asked for it, and numbers them in the order given."""
        store = dist.PrefixStore(f"{purpose}/{','.join(map(str, members))}", self.store)
        place = store, members.index(self.rank), len(members)
        if nccl:
            on_gpus = dist.ProcessGroupNCCL.Options()
            on_gpus._timeout = LONG_TIMEOUT
            return dist.ProcessGroupNCCL(*place, on_gpus)
        gloo = dist.ProcessGroupGloo
        if not self.loopback:
            return gloo(*place, LONG_TIMEOUT)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], LONG_TIMEOUT
        return gloo(*place, options)
