"""`samebits serve` under torchrun on the machines of `machines.py`, with a client on the first."""

import contextlib
import shutil

import httpx
import pytest

import machines
from servers import PATIENCE
from waiting import wait_until

POOLS = ["--device", "cpu", "--kv-tokens", 8192, "--snapshots", 16, "--max-running", 4]
PROMPT = [5 + 7 * index % 200 for index in range(600)]
ENDLESS = 7000


def question(tokens=8, **fields):
    return {"prompt": PROMPT, "max_tokens": tokens, "seed": 1, "logprobs": 2, "ignore_eos": True} | fields


def bits(reply):
    return reply["choices"], reply["system_fingerprint"]


class Cluster(machines.Network):
    """Each machine has its own copy of the model, under another path."""

    def __init__(self, count, folder, model):
        if reason := machines.why_not():
            pytest.skip(reason)
        super().__init__(count, folder)
        self.models = [shutil.copytree(model, each.folder / "model") for each in self.machines]
        self.jobs = [None] * count

    def start(self, *flags, on=None, **settings):
        for number in range(len(self.machines)) if on is None else [on]:
            arguments = self.models[number], *POOLS, *flags
            self.jobs[number] = machines.torchrun(self.machines[number], len(self.machines), *arguments, **settings)

    def ready(self, times=1):
        self.jobs[0].expect("Serving", times)

    def post(self, route, body):
        """A future of the reply's JSON."""

        def send():
            return httpx.post(f"http://127.0.0.1:8000{route}", json=body, timeout=PATIENCE, trust_env=False).json()

        return self.machines[0].call(send)

    def ask(self, tokens=8, **fields):
        return self.post("/v1/completions", question(tokens, **fields))

    def under_way(self, tokens):
        """As `ask`, but returns once the ranks are busy with it. A long delay keeps it from ending unseen."""
        usual, self.round_trip = self.round_trip, 0.05
        before, reply = self.packets, self.ask(tokens)
        wait_until(lambda: self.running() and self.packets > before + 20, PATIENCE)
        self.round_trip = usual
        assert not reply.done()
        return reply

    def running(self):
        metrics = self.machines[0].call(lambda: httpx.get("http://127.0.0.1:8000/metrics", trust_env=False).text)
        return "samebits_running 1" in metrics.result()

    def ranks(self, number):
        return sorted(self.jobs[number].process.children(), key=lambda process: process.pid)

    def ends(self, seconds=100):
        """Waits until nothing runs on any machine. Returns each torchrun's status and the errors of its ranks."""
        statuses = [job.wait(seconds) for job in self.jobs]
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not any(machine.processes() for machine in self.machines), seconds)
        assert [machine.processes() for machine in self.machines] == [[]] * len(self.machines)
        return [(status, "\n".join(job.errors)) for status, job in zip(statuses, self.jobs, strict=True)]

    def fails(self, *causes):
        """Every torchrun fails, and the ranks of each print its cause, or all the same one."""
        for (status, errors), cause, job in zip(self.ends(), causes * len(self.jobs), self.jobs, strict=False):
            assert status != 0 and cause in errors, job.output  # noqa: PT018
