"""Runs the workloads of `samebits bench` on several servers in turn, and writes the figures as JSON.

usage: python benchmarks/compare.py SERVERS.toml RESULTS.json [--only WORKLOAD ...] [--repeats N]

SERVERS.toml maps each server's name to its command, in which {port} and {scratch} stand for a free port and an empty
folder. Servers take turns at each repeat of each workload, so that a busy spell of the machine falls on all alike.
Those that wait are suspended. Figures already in RESULTS.json are kept, and new runs are added to them.
"""

import argparse
import collections
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import httpx
import limits
import psutil

from samebits_server._client.api_client import ApiClient, RefusedError
from samebits_server._client.bench import WORKLOADS, measure
from samebits_server._client.bench.workloads import decode, prefill


class Server(contextlib.ExitStack):
    def __init__(self, name, command):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        scratch = self.enter_context(tempfile.TemporaryDirectory())
        self.name, self.url, self.log = name, f"http://127.0.0.1:{port}", Path(scratch) / "log"
        self.command = command.format(port=port, scratch=Path(scratch) / "data")
        self.remote, self.starts = self.enter_context(ApiClient(self.url)), []

    def start(self):
        began = time.perf_counter()
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                f"exec env {self.command}", shell=True, stdout=log, stderr=log, process_group=0
            )
        while not self.ready():
            if self.process.poll() is not None:
                sys.exit(f"{self.name} did not start:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.1)
        self.starts.append(time.perf_counter() - began)
        self.warm_up()

    def warm_up(self):
        prefill(self.remote, 600)
        decode(self.remote, 2)

    def ready(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").is_success

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self):
        self.signal(signal.SIGCONT)
        self.process.terminate()
        self.process.wait()
        self.signal(signal.SIGKILL)

    def restart(self):
        self.stop()
        self.start()

    def resident_bytes(self):
        process = psutil.Process(self.process.pid)
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    earlier = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    results = collections.defaultdict(dict, earlier)

    def record(name, figures):
        for label, value in figures.items():
            print(f"{name:<20}{label:<62}{value:>10.1f}", flush=True)
            results[name].setdefault(label, []).append(round(value, 2))
        arguments.results.write_text(json.dumps(results, indent=1) + "\n")

    with contextlib.ExitStack() as stack:
        servers = []
        for name, command in tomllib.loads(arguments.servers.read_text()).items():
            servers.append(server := stack.enter_context(Server(name, command)))
            server.start()
            server.callback(server.stop)
            server.signal(signal.SIGSTOP)
        for workload in arguments.only:
            for _ in range(arguments.repeats):
                peak, bandwidth = limits.measure()
                record("limits", {"Products (GFLOP/s)": peak / 1e9, "Memory (GB/s)": bandwidth / 1e9})
                for server in servers:
                    server.signal(signal.SIGCONT)
                    try:
                        prefill(server.remote, 32)  # Whatever was paged out comes back.
                        record(server.name, measure(workload, server.remote, server.restart))
                    except RefusedError as error:
                        print(f"{server.name} refused {workload}: {error}")
                    server.signal(signal.SIGSTOP)
        for server in servers:
            record(server.name, {"Resident memory (GB)": server.resident_bytes() / 1e9})
            for seconds in server.starts:
                record(server.name, {"Start (s)": seconds})


if __name__ == "__main__":
    main()
