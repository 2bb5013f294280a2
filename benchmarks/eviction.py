"""How much agents reuse when a pool is too small: the engine's policy, beside LRU and one that knows the future.

    python benchmarks/eviction.py [--seed N]

The engine is the real scheduler and prefix cache, without a model. The other two are idealised: a chat takes one
snapshot, which always lies where its next turn will resume, and needs none while it runs. Only the tokens of a chat's
own history count, since every policy keeps the shared system prompt. The working set is the live chats' peak need.
It exits with 1 if the engine reuses less than 90% of what the offline policy does.
"""

import argparse
import logging
import sys
from collections import OrderedDict
from pathlib import Path

import attrs
import numpy as np

from samebits_radix import common_prefix

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from agent_traces import PAGE, SYSTEM_TOKENS, Workload, replay

TARGET = 0.9
SHARES = (0.5, 0.75, 1.0)
PLENTY = {"kv_tokens": 2**26, "snapshots": 2**12}


def tool_time(chance, agent):
    return round(chance.lognormvariate(5, 0.7))


WORKLOADS = {
    "Taking turns": Workload(pause=lambda chance, agent: chance.randint(270, 330)),
    "Taking turns, replies rewritten": Workload(pause=lambda chance, _: chance.randint(270, 330), replies_kept=False),
    "Tools and people": Workload(pause=tool_time, person=12),
    "Tools, people and one-shots": Workload(pause=tool_time, person=12, one_shots=0.5),
    "Fast and slow agents": Workload(pause=lambda chance, agent: round(chance.lognormvariate(4.5 + agent % 4, 0.4))),
    "Memoryless pauses": Workload(pause=lambda chance, agent: round(chance.expovariate(1 / 300))),
}


@attrs.frozen
class Pause:
    """The time between two turns of a chat, as the turns that arrive meanwhile, and what the later one could reuse."""

    first: int
    stop: int
    later: int
    tokens: int


def pauses_and_running(turns):
    """Also, for each arrival, the tokens that running turns hold then."""
    arrivals, running = [turn.arrival for turn in turns], np.full(len(turns), SYSTEM_TOKENS)
    pauses, latest = [], {}
    for index, turn in enumerate(turns):
        ended = int(np.searchsorted(arrivals, turn.end))
        running[index:ended] += len(turn.prompt) + turn.output_tokens - SYSTEM_TOKENS + PAGE
        if turn.chat in latest:
            before, first = latest[turn.chat]
            shared = common_prefix(before.prompt, turn.prompt)
            shared += before.output_tokens - 1 if shared == len(before.prompt) else 0
            pauses.append(Pause(first, index, index, shared // PAGE * PAGE - SYSTEM_TOKENS))
        latest[turn.chat] = turn, ended
    return pauses, running


def working_set(turns, pauses, running):
    """The snapshots are one for each chat that is running or paused, and one for the system prompt."""
    tokens, chats = running.copy(), np.ones(len(turns), int)
    for pause in pauses:
        tokens[pause.first : pause.stop] += pause.tokens
        chats[pause.first : pause.stop] += 1
    arrivals = [turn.arrival for turn in turns]
    for index, turn in enumerate(turns):
        chats[index : np.searchsorted(arrivals, turn.end)] += 1
    return {"kv_tokens": int(tokens.max()), "snapshots": int(chats.max())}


def offline_kv(pauses, running, pool):
    """Belady's rule, which is optimal for pages: the pauses that end first keep as many as there is room for."""
    room, reused = pool - running, 0
    for pause in sorted(pauses, key=lambda pause: pause.stop):
        span = room[pause.first : pause.stop]
        span -= (kept := max(min(pause.tokens, span.min(initial=pause.tokens)), 0))
        reused += kept
    return reused


def offline_snapshots(pauses, turns, pool):
    """The optimum, as a minimum-cost flow: each slot in turn takes the best path through time that is left."""
    taken, reused = np.zeros(turns, int), 0
    held = np.zeros(len(pauses), bool)
    for _ in range(pool - 1):
        edges = [(at, at + 1, 0, None) for at in range(turns)]
        edges += [(each.first, each.stop, each.tokens, n) for n, each in enumerate(pauses) if not held[n]]
        backward = [(at + 1, at, 0, None) for at in range(turns) if taken[at]]
        backward += [(each.stop, each.first, -each.tokens, n) for n, each in enumerate(pauses) if held[n]]
        edges = [*sorted(edges, key=_source), *sorted(backward, key=_source, reverse=True)]
        best, via, changed = [0] + [-np.inf] * turns, {}, True
        while changed:
            changed = False
            for source, target, gain, pause in edges:
                if source != target and best[source] + gain > best[target]:
                    best[target], via[target], changed = best[source] + gain, (source, pause), True
        reused, at = reused + best[turns], turns
        while at:
            source, pause = via[at]
            if pause is None:
                taken[min(source, at)] += 1 if source < at else -1
            else:
                held[pause] = source < at
            at = source
    return reused + sum(pause.tokens for pause in pauses if pause.first == pause.stop)


def _source(edge):
    return edge[0]


def lru(turns, pauses, running, name, pool):
    """An evicted tail takes its snapshot with it, so a chat that loses any KV loses all."""
    could, arrivals = {pause.later: pause.tokens for pause in pauses}, [turn.arrival for turn in turns]
    ending = [[] for _ in range(len(turns) + 1)]
    idle, reused = OrderedDict(), 0
    for index, turn in enumerate(turns):
        idle |= ending[index]
        if idle.pop(turn.chat, None) is not None:
            reused += could[index]
        size = len(turn.prompt) + turn.output_tokens - SYSTEM_TOKENS if name == "kv_tokens" else 1
        ending[np.searchsorted(arrivals, turn.end)].append((turn.chat, size))
        while idle and sum(idle.values()) > pool - (running[index] if name == "kv_tokens" else 1):
            idle.popitem(last=False)
    return reused


def compare(turns, name, share):
    """The shares of the reusable tokens that LRU, the engine and the offline policy reuse."""
    pauses, running = pauses_and_running(turns)
    pool = round(share * working_set(turns, pauses, running)[name])
    ours = sum(max(tokens - SYSTEM_TOKENS, 0) for tokens in replay(turns, **PLENTY | {name: pool}))
    best = offline_kv(pauses, running, pool) if name == "kv_tokens" else offline_snapshots(pauses, len(turns), pool)
    reusable = sum(pause.tokens for pause in pauses)
    return [tokens / reusable for tokens in (lru(turns, pauses, running, name, pool), ours, best)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the start of a workload's name")
    arguments = parser.parse_args()
    logging.disable()
    print("Each cell: LRU / engine / offline, in percent of the reusable tokens, and (engine over offline)\n")
    print("| Workload | Short pool |", " | ".join(f"{share:.0%}" for share in SHARES), "|\n" + "| --- " * 5 + "|")
    missed = 0
    for title, workload in WORKLOADS.items():
        turns = workload.trace(arguments.seed)
        for name in PLENTY if title.startswith(arguments.only) else ():
            results = [compare(turns, name, share) for share in SHARES]
            missed += sum(ours < TARGET * best for _, ours, best in results)
            cells = [f"{100 * a:.0f} / {100 * b:.0f} / {100 * c:.0f} ({b / c:.2f})" for a, b, c in results]
            print(f"| {title} | {name} |", " | ".join(cells), "|", flush=True)
    sys.exit(f"{missed} cells are below the target" if missed else 0)


if __name__ == "__main__":
    main()
