"""How ranks find each other. Groups are made by hand, so torch's default group stays free for the caller's own use.

Ranks on one machine listen on loopback, and others on the address from which they reach rank 0's machine, unless
`GLOO_SOCKET_IFNAME` names an interface. gloo's own default is the address of the host's name, which is often loopback.
"""

import contextlib
import datetime
import ipaddress
import os
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import psutil
import torch.distributed

from .background import in_background
from .control_channel import tcp_patience
from .messages import Failure, RankError

dist: Any = torch.distributed  # Its stubs leave out what a build may lack.

LONG_TIMEOUT = datetime.timedelta(hours=24)
"""For a rank that is still loading or computing. Its control channel notices much sooner if it is dead."""
POLL_SECONDS = 0.05
_LOOPBACK = "127.0.0.1"
TIMEOUTS_TO_JOIN = 10
"""A rank has this many times the rank timeout to join. It sends no heartbeats while it imports torch."""


@attrs.frozen(kw_only=True)
class Rendezvous:
    store: Any
    rank: int
    size: int
    local_rank: int
    local_size: int
    """How many ranks this machine has."""
    addresses: Sequence[str] = (_LOOPBACK,)
    """Where this rank listens. The control channels use the first."""
    store_patience: float | None = None
    """How long the store may take to answer."""
    torchrun_pid: int | None = None
    """None if another launcher has set the variables. That may be a shell, which a rank can outlive."""
    will_restart: bool = False
    """Whether torchrun starts this rank again if it fails."""

    @classmethod
    def at_file(cls, file: str, rank: int, size: int) -> "Rendezvous":
        """For ranks on one machine, which listen only on its loopback address."""
        store = dist.FileStore(file, -1)
        store.set_timeout(LONG_TIMEOUT)
        return cls(store=store, rank=rank, size=size, local_rank=rank, local_size=size)

    @classmethod
    def by_torchrun(cls, timeout: float) -> "Rendezvous":
        """Raises `ValueError` if the environment is not one that torchrun has set, or names an unusable interface."""
        torchrun_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        restarts, most = (
            int(os.environ.get(f"TORCHELASTIC_{name}", "0")) for name in ("RESTART_COUNT", "MAX_RESTARTS")
        )
        connecting = in_background(lambda: next(dist.rendezvous("env://", timeout=LONG_TIMEOUT)))
        open_already = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # Or else rank 0 opens it, in time.
        with _store_errors():
            store, rank, size = connecting.result(TIMEOUTS_TO_JOIN * timeout if open_already else None)
        place = cls(
            store=dist.PrefixStore("samebits", store),
            rank=rank,
            size=size,
            local_rank=int(os.environ.get("LOCAL_RANK", "0")),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
            store_patience=tcp_patience(timeout),
            torchrun_pid=torchrun_pid,
            will_restart=restarts < most,
        )
        place.post(f"failure/{rank}", "")
        with place.posting_failure():
            return attrs.evolve(place, addresses=place._choose_addresses(timeout))

    @property
    def beside_leader(self) -> bool:
        """Machines may differ in their number of ranks, and some launchers set `LOCAL_RANK` but not the size."""
        return self.rank == self.local_rank < self.local_size

    def torchrun_failure(self) -> Failure | None:
        """A torchrun that is killed leaves its ranks running, in the way of their restart."""
        if self.torchrun_pid in (None, os.getppid()):
            return None
        return Failure(RankError, f"the torchrun of rank {self.rank} has died")

    def for_run(self, name: str) -> "Rendezvous":
        """torchrun keeps its store when it restarts the ranks, and each machine counts its own restarts."""
        return attrs.evolve(self, store=dist.PrefixStore(name, self.store))

    def post(self, key: str, text: str) -> None:
        """The store does not confirm a write, so it is read back: this process may be about to end."""
        self._ask("set", key, text)
        self._ask("check", [key])

    def posted(self, key: str) -> str:
        """The text under the key, or an empty one."""
        return str(self._ask("get", key).decode()) if self._ask("check", [key]) else ""

    @contextlib.contextmanager
    def posting_failure(self) -> Iterator[None]:
        """For a rank that has no control channel yet. The leader looks for this while it waits.

        A rank that will be restarted posts nothing, or the leader's next attempt could take the failure for a new one.
        """
        try:
            yield
        except RankError:  # The store or the other machines are out of reach.
            raise
        except Exception as error:
            if not self.will_restart:
                with contextlib.suppress(RankError):
                    self.post(f"failure/{self.rank}", Failure.of(self.rank, error).message)
            raise

    def take_failures(self, ranks: Iterable[int]) -> list[str]:
        """What these ranks have posted. It is erased, since the store outlasts a restart."""
        found = {rank: text for rank in ranks if (text := self.posted(f"failure/{rank}"))}
        for rank in found:
            self.post(f"failure/{rank}", "")
        return list(found.values())

    def group(self, purpose: str, members: Sequence[int], *, nccl: bool = False) -> Any:
        """A process group. Waits until all `members` have asked for it, and numbers them in the order given."""
        store = dist.PrefixStore(f"{purpose}/{','.join(map(str, members))}", self.store)
        place = store, members.index(self.rank), len(members)
        if nccl:
            on_gpus = dist.ProcessGroupNCCL.Options()
            on_gpus._timeout = LONG_TIMEOUT
            return dist.ProcessGroupNCCL(*place, on_gpus)
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = in_background(lambda: _gloo_devices(self.addresses)).result()
        options._timeout = LONG_TIMEOUT
        return gloo(*place, options)

    def _ask(self, method: str, *arguments: object) -> Any:
        """Over a link that is cut, the store's client would wait until TCP gives up."""
        with _store_errors():
            return in_background(lambda: getattr(self.store, method)(*arguments)).result(self.store_patience)

    def _choose_addresses(self, timeout: float) -> list[str]:
        master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with _store_errors(), socket.create_connection(master, self.store_patience) as probe:
            own, masters = probe.getsockname()[0], probe.getpeername()[0]
        if not self.beside_leader:
            self.post("master", masters)
        if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
            return [_address_of(name) for name in interfaces.split(",")]
        if self.local_size == self.size:
            return [_LOOPBACK]
        if self.beside_leader and ipaddress.ip_address(own).is_loopback:
            deadline = time.monotonic() + TIMEOUTS_TO_JOIN * timeout
            while not (own := self.posted("master")):  # Only the other machines know what its name stands for.
                if time.monotonic() > deadline:
                    raise absence(range(self.local_size, self.size), TIMEOUTS_TO_JOIN * timeout)
                time.sleep(POLL_SECONDS)
        return [own]


def absence(ranks: Sequence[int], seconds: float) -> RankError:
    who = f"rank {ranks[0]} has" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))} have"
    return RankError(
        f"{who} not joined in {seconds:g} s; every machine needs the same command and a link to the others"
    )


def _gloo_devices(addresses: Sequence[str]) -> list[Any]:
    """Call it on a thread of its own, whose scheduling policy the devices' threads inherit.

    Such a thread spins while a sender holds its connection's lock. With no idle core it would preempt that very sender,
    and a collective would take milliseconds. A batch thread never preempts another when it wakes.
    """
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has the policy, and a sandbox may forbid it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return [dist.ProcessGroupGloo.create_device(hostname=address) for address in addresses]


def _address_of(interface: str) -> str:
    usable = {
        name: found[0]
        for name, entries in psutil.net_if_addrs().items()
        if (found := [each.address for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)])
    }
    if interface not in usable:
        choices = ", ".join(f"{name} ({address})" for name, address in usable.items())
        raise ValueError(f"GLOO_SOCKET_IFNAME names {interface}, but the interfaces with an address are {choices}")
    return usable[interface]


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = "it does not answer" if isinstance(error, TimeoutError) else str(error).partition("\n")[0]
        raise RankError(f"the torchrun of rank 0 has ended or is cut off: {cause}") from None
