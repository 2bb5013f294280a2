"""Does a server stay right, and its memory flat, under mixed traffic?

    python benchmarks/soak.py --minutes 20

It starts its own server on loopback: a tiny hybrid with random weights, small pools, a host cache and a store. Rounds
of concurrent requests mix the four APIs, streams, hang-ups and bad requests. Each answer's tokens and log-probabilities
are compared with its first occurrence. It rests between rounds, so that both sides together use half a core.
The timed run begins once the engine's history of recent prompts has reached its cap.
It exits with 1 on a failure, if memory grew after the first quarter of the run, or if a tier was never hit.
"""

import argparse
import contextlib
import json
import random
import string
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from checkpoints import hybrid_model, write_checkpoint
from samebits_engine._cache.misses import HISTORY_TOKENS
from servers import serve_in_process
from waiting import wait_until

FLAGS = "--threads 1 --kv-tokens 2048 --snapshots 6 --max-running 4 --chunk-tokens 128"
FLAGS += " --host-cache 4M --store-size 32M --prefetch-threshold 32"
COMPLETIONS, CHAT, MESSAGES, RESPONSES = ROUTES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
)
CHATS, TURNS, CLIENTS, REPORTS = 24, 4, 8, 20
CORES = 0.5
GROWTH_MB = 10
FAULTS = [
    {"top_p": "high"},
    {"temperature": -1},
    {"logit_bias": {"99999": 1}},
    {"messages": 1, "input": 1, "prompt": 1},
]
KINDS = {"whole": 45, "stream": 35, "hang-up": 12, "bad": 8}
SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


def catalogue(chance):
    """Every turn of some chats that share three system prompts. Each chat keeps to one API."""

    def prose(most):
        return "".join(chance.choices(string.ascii_lowercase + "   é", k=chance.randint(most // 4, most)))

    prefixes, requests = [prose(300) for _ in range(3)], []
    for number in range(CHATS):
        messages = [{"role": "system", "content": chance.choice(prefixes)}]
        for _ in range(TURNS):
            messages = [*messages, {"role": "user", "content": prose(160)}]
            route = ROUTES[number % len(ROUTES)]
            requests.append((route, request_body(route, messages, chance)))
            messages = [*messages, {"role": "assistant", "content": prose(60)}]
    return requests


def request_body(route, messages, chance):
    limit = chance.choice([4, 16, 48])
    body = {"seed": chance.randrange(1000), "temperature": chance.choice([0, 1]), "return_token_ids": True}
    if route == COMPLETIONS:
        prompt = "\n".join(message["content"] for message in messages)
        return body | {"prompt": prompt, "max_tokens": limit, "n": chance.choice([1, 3]), "logprobs": 1, "stop": "e"}
    if route == RESPONSES:
        return body | {"input": messages, "max_output_tokens": limit, "top_logprobs": 1}
    if route == CHAT and chance.random() < 0.3:
        body |= {"response_format": {"type": "json_schema", "json_schema": {"name": "count", "schema": SCHEMA}}}
    return body | {"messages": messages, "max_tokens": limit, "logprobs": True}


def answer_in(events):
    """Each choice's tokens and log-probabilities, from a stream's events or from one whole reply."""
    answer = defaultdict(list)
    for event in events:
        for part in event.get("choices", [event.get("response", event)]):
            if part.get("token_ids"):
                scores = part["logprobs"]
                scores = scores.get("content", scores) if isinstance(scores, dict) else scores
                values = scores["token_logprobs"] if isinstance(scores, dict) else [each["logprob"] for each in scores]
                answer[part.get("index", 0)] += zip(part["token_ids"], values, strict=True)
    return answer


class Traffic:
    def __init__(self, http, seed):
        self.http, self.chance = http, random.Random(seed)
        self.requests = catalogue(self.chance)
        self.first_answers, self.counts = {}, Counter()

    def round(self, clients, new_salts=0.15):
        """Some requests have a salt that was never seen, so that new keys keep passing through every tier."""
        chance, jobs = self.chance, []
        for kind in chance.choices(list(KINDS), list(KINDS.values()), k=CLIENTS):
            number = int(len(self.requests) * chance.random() ** 2)
            extra = chance.choice(FAULTS) if kind == "bad" else {"stream": kind != "whole"}
            extra = extra | {"cache_salt": str(chance.random()) if chance.random() < new_salts else ""}
            jobs.append((kind, number, clients.submit(self.send, kind, number, extra)))
        for kind, number, job in jobs:
            self.counts.update(["requests", kind])
            try:
                if (answer := job.result()) is not None:
                    self.counts["compared"] += number in self.first_answers
                    require(self.first_answers.setdefault(number, answer) == answer, "the answer has changed")
            except (Failure, httpx.HTTPError) as error:
                self.counts["failures"] += 1
                print(f"FAILED: {kind} request {number} to {self.requests[number][0]}: {error!r}", flush=True)

    def send(self, kind, number, extra):
        route, body = self.requests[number]
        if kind == "hang-up":
            extra = extra | {"max_tokens": 400, "max_output_tokens": 400}
        with self.http.stream("POST", route, json=body | extra) as response:
            require(response.status_code == (400 if kind == "bad" else 200), f"status {response.status_code}")
            if kind == "hang-up":
                next(response.iter_lines())
            if kind in ("hang-up", "bad"):
                return None
            lines = [line.removeprefix("data: ") for line in response.iter_lines()]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        require(not any(event.get("response", event).get("error") for event in events), f"it ended with {events[-1]}")
        require(answer := answer_in(events), "it has no tokens")
        return answer


class Failure(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise Failure(problem)


def soak(server, seconds, seed):
    """Returns the counts of requests, and the server's private megabytes at each report."""
    process, traffic, private = psutil.Process(server.process.pid), Traffic(server.http, seed), []

    def work():
        return time.process_time() + sum(process.cpu_times()[:2])

    with ThreadPoolExecutor(CLIENTS) as clients:
        print("Filling the history of prompts", flush=True)
        while server.metric("recomputed_tokens_total", reason="new") < HISTORY_TOKENS:
            traffic.round(clients, new_salts=1)
        print(f"{'seconds':>8}{'requests':>10}{'failures':>10}{'private MB':>13}{'open files':>12}{'threads':>9}")
        began = time.monotonic()
        for report in range(1, REPORTS + 1):
            while (now := time.monotonic()) < began + seconds * report / REPORTS:
                worked = work()
                traffic.round(clients)
                time.sleep(max(0, now + (work() - worked) / CORES - time.monotonic()))
            memory = process.memory_info()  # Mapped files are left out: the system may drop them, and so hide a leak.
            private.append((memory.rss - memory.shared) / 1e6)
            counts = f"{now - began:8.0f}{traffic.counts['requests']:10}{traffic.counts['failures']:10}"
            print(f"{counts}{private[-1]:13.1f}{process.num_fds():12}{process.num_threads():9}", flush=True)
    return traffic.counts, private


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samebits-soak-")))
        flags = ["--model", write_checkpoint(folder / "model", hybrid_model()), "--store", folder / "store"]
        server = stack.enter_context(serve_in_process(folder / "log", *flags, *FLAGS.split()))
        counts, private = soak(server, 60 * arguments.minutes, arguments.seed)
        wait_until(lambda: server.metric("running") + server.metric("waiting") == 0)
        reused = {tier: int(server.metric("reused_tokens_total", tier=tier)) for tier in ("device", "host", "storage")}
        growth = max(private[REPORTS // 4 :]) - private[REPORTS // 4 - 1]
        print(f"Requests: {dict(counts)}\nTokens reused: {reused}")
        print(f"Preemptions: {server.metric('preemptions_total'):.0f}\nGrowth after the first quarter: {growth:.1f} MB")
        server.process.terminate()
        checks = {
            "no request failed": not counts["failures"],
            "every tier was hit": all(reused.values()),
            f"memory grew by at most {GROWTH_MB} MB": growth <= GROWTH_MB,
            "SIGTERM ended the server cleanly": server.process.wait(60) == 0,
            "the log has no traceback": "Traceback" not in (folder / "log").read_text(),
        }
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
