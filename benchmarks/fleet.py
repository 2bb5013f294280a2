"""What do three replicas behind the router reuse, and what do they lose when they fail? It needs `vllm-router`:

    python benchmarks/fleet.py [reuse|failures]

It runs the commands of docs/deployment.md on a tiny hybrid with random weights, and counts tokens and requests. It
exits with 1 if any answer differs from one large server's, if the page's fleet loses a request, or if it reuses less
than nine tenths of what that server does.
"""

import argparse
import collections
import functools
import itertools
import signal
import sys
import tempfile
from pathlib import Path

import anthropic
import openai

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from checkpoints import hybrid_model, write_checkpoint
from fleets import ADDED, REPLICAS, ROUTER, STORE, Fleet
from sdk_agents import ALL_APIS, Team
from servers import serve_in_process
from waiting import wait_until

TARGET = 0.9
AGENTS, TURNS, AT_ONCE = 18, 8, 9
KV_TOKENS, SNAPSHOTS = 26_624, 12  # Of one replica. Three times that just holds all the histories.
LONG_REPLY = 200
ROUTINGS = {
    "as documented": {},
    "the router's own balance threshold": {"without": ["--balance-abs-threshold"]},
    "round robin": {"flags": ["--policy", "round_robin"]},
}
FAILURE_FLAGS = [
    "--cb-failure-threshold",
    "--cb-timeout-duration-secs",
    "--health-check-interval-secs",
    "--health-failure-threshold",
]

salts = map(str, itertools.count())


def pools(share):
    return ["--threads", 1, "--kv-tokens", share * KV_TOKENS, "--snapshots", share * SNAPSHOTS]


def team(server, count=AGENTS, **options):
    return Team(server, count, system_size=1000, result_size=400, salt=next(salts), **options)


def reuse(fleet, large):
    def row(name, agents, busiest):
        stored = sum(turn.report["reused"]["storage"] for turn in agents.turns)
        reasons = sum((collections.Counter(turn.report["recomputed"]) for turn in agents.turns), collections.Counter())
        cells = [name, f"{agents.reused:,}", f"{agents.reused / alone.reused:.1%}", f"{stored:,}"]
        print("|", " | ".join([*cells, f"{reasons.total():,}", f"{busiest:.0%}", str(dict(reasons))]), "|", flush=True)

    def requests():
        return [replica.metric("requests_total") for replica in fleet.replicas().values()]

    print("| | Reused | Of the large server's | From the store | Computed | Busiest replica's requests | Reasons |")
    alone, passed = team(large).play(TURNS, at_once=AT_ONCE), True
    row("One large server", alone, 1)
    for stored, (name, changes) in itertools.product((True, False), ROUTINGS.items()):
        fleet.restart(*REPLICAS, without=[] if stored else ["--store"])
        fleet.restart(ROUTER, **changes)
        agents = team(fleet.router).play(TURNS, at_once=AT_ONCE)
        row(f"{'Store' if stored else 'No store'}, {name}", agents, max(requests()) / sum(requests()))
        passed &= agents.answers == alone.answers
        if stored and not changes:
            passed &= agents.reused >= TARGET * alone.reused
    return passed


def failures(fleet, large):
    def to_a_busy_replica(number):
        writing = fleet.watch_for_output()
        return lambda: fleet.processes[writing()].send_signal(number)

    def remove():
        fleet.run("Removing a replica")
        print(f"The added replica leaves with {fleet.servers[ADDED].http.get('/load').json()['server_load']} streams")
        fleet.processes[ADDED].send_signal(signal.SIGTERM)

    def add():
        fleet.run("Adding a replica")
        return remove

    # Each prepares a turn, and gives what is to happen during it.
    events = [
        ("None", lambda: lambda: None),
        *[("SIGKILL", functools.partial(to_a_busy_replica, signal.SIGKILL))] * 3,
        ("SIGTERM", functools.partial(to_a_busy_replica, signal.SIGTERM)),
        ("A replica is added, removed and stopped", add),
        ("The store restarts empty", lambda: functools.partial(fleet.restart, STORE)),
        ("SIGKILL", functools.partial(to_a_busy_replica, signal.SIGKILL)),
    ]
    agents, alone = team(fleet.router, 9), team(large, 9).play(len(events), max_tokens=LONG_REPLY)
    print("| During the turn | Streams cut | Their prompts | Reused by their retries | From the store | All computed |")
    for name, prepare in events:
        agents.play(max_tokens=LONG_REPLY, meanwhile=prepare())
        turns = [agent.turns[-1] for agent in agents.agents]
        cut = [turn for turn in turns if turn.cut]
        counts = [len(cut), sum(turn.prompt for turn in cut), sum(turn.reused for turn in cut)]
        counts += [sum(turn.report["reused"]["storage"] for turn in cut), sum(t.prompt - t.reused for t in turns)]
        print("|", name, "|", " | ".join(f"{count:,}" for count in counts), "|", flush=True)
        if name.startswith("SIG"):
            wait_until(lambda: not set(REPLICAS) <= fleet.replicas().keys())
            fleet.restart(*(set(REPLICAS) - fleet.replicas().keys()))
            wait_until(lambda: fleet.router.http.get("/health").status_code == 200)
    same = sum(ours == theirs for ours, theirs in zip(agents.answers, alone.answers, strict=True))
    print(f"{same} of {len(alone.answers)} answers equal the large server's")

    for name, without in (("as documented", []), ("with the router's own settings", FAILURE_FLAGS)):
        lost = {api.__name__: lost_after_a_kill(fleet, api, without) for api in ALL_APIS}
        print(f"Lost of the first 10 requests after a kill, {name}: {lost}", flush=True)
        same -= 0 if without else sum(lost.values())
    return same == len(alone.answers)


def lost_after_a_kill(fleet, api, without):
    """The replica that dies is the one to which an idle router sends requests."""
    fleet.restart(*(set(REPLICAS) - fleet.replicas().keys()))
    fleet.restart(ROUTER, without=without)
    probe, *teams = (team(fleet.router, 1, apis=[api]) for _ in range(11))
    lost = 0
    before = {port: replica.metric("requests_total") for port, replica in fleet.replicas().items()}
    probe.play()
    wait_until(
        lambda: sum(replica.metric("requests_total") for replica in fleet.replicas().values()) > sum(before.values())
    )
    fleet.kill(next(port for port, count in before.items() if fleet.servers[port].metric("requests_total") > count))
    for agents in teams:
        try:
            agents.play()
        except (openai.APIError, anthropic.APIError):
            lost += 1
    return lost


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["reuse", "failures"])
    parts = [part for part in (failures, reuse) if parser.parse_args().part in (None, part.__name__)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_checkpoint(folder / "model", hybrid_model())
        with serve_in_process(folder / "log", model, *pools(3)) as large, Fleet(folder, model, *pools(1)) as fleet:
            fleet.run("A fleet")
            return int(not all([part(fleet, large) for part in parts]))  # noqa: C419 - All parts are to run.


if __name__ == "__main__":
    sys.exit(main())
