"""The fleet of docs/deployment.md, run by that page's own commands.

Only these change: each port becomes a free one, the model becomes the caller's, and the caller's flags are appended.
Redis stands in for Valkey where only it is installed. Programs go by the ports that the page gives them.
"""

import collections
import contextlib
import random
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import httpx

from servers import PATIENCE, SERVE, Server
from waiting import wait_until

STORE, REPLICAS, ADDED, ROUTER = 6379, (8001, 8002, 8003), 8004, 30000

_ROUTER_METRICS = 29000
_PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"
_PORT = re.compile(r"(?:(?<=port )|(?<=127\.0\.0\.1:))\d+")
_UNASSIGNED_PORTS = range(10_000, 29_000)  # No outgoing connection takes one of these while its program is down.


def documented(heading):
    """The lines of the first shell block under a heading."""
    pattern = rf"^#+ {heading}\n.*?^```sh\n(.*?)^```"
    return re.search(pattern, _PAGE.read_text(), re.DOTALL | re.MULTILINE)[1].replace("\\\n", " ").splitlines()


class Fleet(contextlib.ExitStack):
    """Starts nothing until `run` is called. Each program's output is in `folder`, in PORT.log."""

    def __init__(self, folder, model, *replica_flags):
        super().__init__()
        self._folder, self._model = folder, str(model)
        self._replica_flags = [str(flag) for flag in replica_flags]
        self._ports = collections.defaultdict(self._free_port)
        self._lines, self.processes = {}, {}
        self.servers = {
            port: self.enter_context(Server(f"http://127.0.0.1:{self._ports[port]}"))
            for port in (*REPLICAS, ADDED, ROUTER, _ROUTER_METRICS)
        }
        self.router, self.store_url = self.servers[ROUTER], f"valkey://127.0.0.1:{self._ports[STORE]}"
        self.callback(lambda: [self.kill(port) for port in self.processes])

    def run(self, heading):
        """Run the commands under a heading, and wait until the replicas and the router among them are in service."""
        started = []
        for line in documented(heading):
            if line.endswith("&"):
                started.append(port := int(re.search(r"--port (\d+)", line)[1]))
                self._lines[port] = line.removesuffix("&")
                self._launch(port)
            else:
                subprocess.run(self._arguments(line), check=True, capture_output=True, timeout=PATIENCE)
        self._wait_for(started)

    def restart(self, *ports, flags=(), without=()):
        """Start programs again, with more flags or `without` some of the page's. Those still running are killed."""
        for port in ports:
            self.kill(port)
            self._launch(port, flags, without)
        self._wait_for(ports)

    def kill(self, port):
        self.processes[port].kill()
        self.processes[port].wait()

    def log(self, port):
        return (self._folder / f"{port}.log").read_text()

    def replicas(self):
        """Those that are running, by port."""
        started = [port for port in (*REPLICAS, ADDED) if port in self.processes]
        return {port: self.servers[port] for port in started if self.processes[port].poll() is None}

    def routed(self, outcome):
        """How many requests the cache-aware policy has placed for this reason, such as `prefix_hit`."""
        metrics = self.servers[_ROUTER_METRICS].http.get("/metrics").text
        pattern = rf'^vllm_router_prefix_routing_decisions_total{{.*outcome="{outcome}".*}} (\d+)'
        return sum(map(int, re.findall(pattern, metrics, re.MULTILINE)))

    def loads(self):
        """The open requests of each replica, as the router counts them."""
        return [worker["load"] for worker in self.router.http.get("/workers").json()["workers"]]

    def wait_for_writes(self):
        for replica in self.replicas().values():
            wait_until(lambda replica=replica: not replica.metric("unwritten_blocks"), PATIENCE)

    def watch_for_output(self):
        """Gives a function that names the busiest replica, once that has begun a reply and has stored its prompts."""
        before = {port: replica.metric("generated_tokens_total") for port, replica in self.replicas().items()}

        def writing():
            now = {port: self._unlabelled_metrics(port) for port in before}
            port = max(now, key=lambda port: now[port]["running"] + now[port]["waiting"])
            begun = now[port]["generated_tokens_total"] > before[port] + 1
            return begun and now[port]["running"] and not now[port]["unwritten_blocks"] and port

        return lambda: wait_until(writing, 60)

    def _unlabelled_metrics(self, port):
        """Quicker than Prometheus's parser, so that the replies have not ended by the time that these are read."""
        text = self.servers[port].http.get("/metrics").text
        return {name: float(value) for name, value in re.findall(r"^samebits_(\w+) (\S+)", text, re.MULTILINE)}

    def _launch(self, port, flags=(), without=()):
        arguments = self._arguments(self._lines[port])
        for flag in set(without).intersection(arguments):
            del arguments[arguments.index(flag) : arguments.index(flag) + 2]
        with (self._folder / f"{port}.log").open("a") as log:
            self.processes[port] = subprocess.Popen(
                [*arguments, *map(str, flags)], stdout=log, stderr=log, cwd=self._folder
            )

    def _arguments(self, line):
        match shlex.split(_PORT.sub(lambda port: str(self._ports[int(port[0])]), line)):
            case ["samebits", "serve", _, *flags]:
                return [*SERVE, self._model, *flags, *self._replica_flags]
            case ["valkey-server", *flags] if not shutil.which("valkey-server"):
                return ["redis-server", *flags]
            case arguments:
                return arguments

    def _wait_for(self, ports):
        """The router comes last. It is healthy when it takes all its replicas to be."""
        for port in sorted(self.servers.keys() & ports):
            wait_until(lambda port=port: self._healthy(port), PATIENCE)

    def _healthy(self, port):
        assert self.processes[port].poll() is None, self.log(port)
        with contextlib.suppress(httpx.TransportError):
            return self.servers[port].http.get("/health").status_code == 200

    def _free_port(self):
        while True:
            if (port := random.SystemRandom().choice(_UNASSIGNED_PORTS)) not in self._ports.values():
                with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                    return port
