"""Several Linux machines on one, joined by a network that can delay packets and lose them silently. It needs root.

A machine is a set of namespaces: its own network, processes, host name and `/etc/hosts`. As on Debian, the first one's
name stands for a loopback address there; the others' names stand for nothing. A machine's only interface is a TUN
device, whose packets a thread of this process carries. Nothing changes outside the namespaces, and they end with this
process, with all that runs in them.
"""

import collections
import contextlib
import ctypes
import fcntl
import os
import re
import select
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from waiting import wait_until

INTERFACE = "eth0"
_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
_TUNSETIFF, _TUN_WITHOUT_HEADER, _CLONE_NEWNET = 0x400454CA, 0x1001, 0x40000000
_PATIENCE = 300


def why_not():
    """Why no machine can be made here, if none can."""
    if missing := [program for program in ("unshare", "nsenter", "ip", "tc") if not shutil.which(program)]:
        return f"needs Linux with {' and '.join(missing)}"
    if not os.access("/dev/net/tun", os.W_OK) or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "needs the privilege to make namespaces and TUN devices"
    return None


class Machine(contextlib.ExitStack):
    def __init__(self, number, folder):
        super().__init__()
        self.number, self.address, self.folder = number, f"10.0.0.{number + 1}", folder / f"node{number}"
        self.folder.mkdir()
        hosts = self.folder / "hosts"
        hosts.write_text(f"127.0.0.1 localhost\n{'10.0.0.1' if number else '127.0.1.1'} node0\n")
        script = f'hostname node{number} && mount --bind "$0" /etc/hosts && echo && exec cat'
        holder = subprocess.Popen([*_UNSHARE, "sh", "-c", script, hosts], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(holder)
        assert holder.stdout.readline()
        (self._init,) = psutil.Process(holder.pid).children()
        self._enter = ["nsenter", f"--target={self._init.pid}", "--net", "--uts", "--mount", "--pid"]
        self.tun = self.call(_open_tun).result()
        self.callback(os.close, self.tun)
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", INTERFACE)
        self.run("ip", "link", "set", INTERFACE, "txqueuelen", "10000", "up")

    def call(self, function, *arguments):
        """A future of a call on a thread that is on this machine's network, as are the threads that it starts."""

        def inside():
            with Path(f"/proc/{self._init.pid}/ns/net").open() as network:
                assert ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET) == 0
            return function(*arguments)

        thread = ThreadPoolExecutor(1)
        future = thread.submit(inside)
        thread.shutdown(wait=False)
        return future

    def run(self, *command):
        return subprocess.run([*self._enter, *command], check=True, capture_output=True, text=True).stdout

    def start(self, *command, **environment):
        """A job, on all cores if this is the first machine, and otherwise on one."""
        cores = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))] if self.number else []
        log = self.folder / f"{len(list(self.folder.glob('*.log')))}.log"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
        with log.open("w") as output:
            process = subprocess.Popen(
                [*self._enter, *cores, *map(str, command)], stdout=output, stderr=output, env=environment
            )
        self.callback(process.wait)
        self.callback(self.kill_all)
        return Job(process, log)

    def limit_rate(self, bits_a_second):
        """Of what this machine sends."""
        limits = ["rate", f"{bits_a_second}bit", "burst", "8kb", "latency", "50ms"]
        self.run("tc", "qdisc", "replace", "dev", INTERFACE, "root", "tbf", *limits)

    def processes(self):
        own, found = Path(f"/proc/{self._init.pid}/ns/pid").readlink(), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                inside = Path(f"/proc/{process.pid}/ns/pid").readlink() == own
                if inside and process != self._init and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill_all(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def listening(self):
        """The address and port of each socket that takes TCP connections."""
        return {tuple(line.split()[3].rsplit(":", 1)) for line in self.run("ss", "-Hltn").splitlines()}


class Job:
    def __init__(self, nsenter, log):
        self._nsenter, self._log = nsenter, log

    @property
    def output(self):
        return self._log.read_text()

    @property
    def errors(self):
        """What `samebits` printed as it failed."""
        return re.findall(r"samebits: error: (.*)", self.output)

    @property
    def process(self):
        return wait_until(psutil.Process(self._nsenter.pid).children)[0]

    def expect(self, pattern, times=1):
        def printed():
            running = self._nsenter.poll() is None
            found = re.findall(pattern, self.output)[times - 1 :]
            assert found or running, self.output
            return found

        return wait_until(printed, _PATIENCE)[0]

    def wait(self, seconds=_PATIENCE):
        return self._nsenter.wait(seconds)


class Network(contextlib.ExitStack):
    def __init__(self, count, folder):
        super().__init__()
        self.round_trip = 0.0
        """Seconds. A packet takes half of them."""
        self.loses = lambda packet: False
        self.packets = self.bytes = 0
        """Of all that was carried, with the headers."""
        self.machines = [self.enter_context(Machine(number, folder)) for number in range(count)]
        self._open = True
        relay = threading.Thread(target=self._relay, daemon=True)
        relay.start()
        self.callback(relay.join)
        self.callback(setattr, self, "_open", False)

    def cut(self, one=0, other=1):
        ends = {socket.inet_aton(self.machines[number].address) for number in (one, other)}
        self.loses = lambda packet: {packet[12:16], packet[16:20]} == ends

    def mend(self):
        self.loses = lambda packet: False

    def _relay(self):
        tuns, under_way = {socket.inet_aton(each.address): each.tun for each in self.machines}, collections.deque()
        while self._open:
            wait = max(0, under_way[0][0] - time.monotonic()) if under_way else 0.1
            for tun in select.select(list(tuns.values()), [], [], wait)[0]:
                packet = os.read(tun, 1 << 16)
                if packet[0] >> 4 == 4 and packet[16:20] in tuns and not self.loses(packet):
                    under_way.append((time.monotonic() + self.round_trip / 2, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                packet = under_way.popleft()[1]
                self.packets, self.bytes = self.packets + 1, self.bytes + len(packet)
                os.write(tuns[packet[16:20]], packet)


def torchrun(machine, nodes, *arguments, ranks=1, master="10.0.0.1", options=(), **environment):
    """`samebits serve ARGUMENTS` under torchrun, with `ranks` ranks on this machine."""
    place = ["--nnodes", nodes, "--nproc-per-node", ranks, "--node-rank", machine.number, "--master-addr", master]
    command = [sys.executable, "-m", "torch.distributed.run", *place, *options, "-m", "samebits_server", "serve"]
    return machine.start(*command, *arguments, **environment)


def _open_tun():
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), _TUN_WITHOUT_HEADER))
    return tun
