"""What the network between ranks adds to a decode step: round trips, bytes, and time at several delays.

    sudo python benchmarks/network.py MODEL

Each rank runs under torchrun in network namespaces of its own, and a relay in this process delays their packets. The
round trips of a step are its time's slope between two long delays. Exits with 1 if an answer differs.
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

import httpx

from samebits_engine import fetch_checkpoint

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import machines

LAYOUTS = ["pipeline=2", "pipeline=4", "tensor=2", "decode-context=2"]
POOLS = ["--device", "cpu", "--kv-tokens", 4096, "--snapshots", 8, "--max-running", 1, "--language-model-only"]
PROMPT = [5 + index % 200 for index in range(600)]
LONG_DELAYS_MS = 20, 60


def complete(network, client, tokens):
    """The seconds and bytes that a request takes, and its answer."""
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    began, carried = time.perf_counter(), network.bytes
    reply = client.post("/v1/completions", json=body).raise_for_status().json()
    return time.perf_counter() - began, network.bytes - carried, str(reply["choices"])


def decode(network, steps):
    """The seconds and bytes of a step: what a cached prompt takes with and without them, at the better of two tries."""
    with httpx.Client(base_url="http://127.0.0.1:8000", timeout=600, trust_env=False) as client:
        short, long = (min(complete(network, client, tokens) for _ in range(2)) for tokens in (1, 1 + steps))
    return (long[0] - short[0]) / steps, (long[1] - short[1]) / steps, long[2]


def measure(model, layout, delays, steps):
    sizes = dict(part.split("=") for part in layout.split(","))
    flags = [word for kind, size in sizes.items() for word in (f"--{kind}-parallel", size)]
    count, found = math.prod(map(int, sizes.values())), {}
    with tempfile.TemporaryDirectory() as folder, machines.Network(count, Path(folder)) as network:
        jobs = [machines.torchrun(each, count, model, *POOLS, "--threads", 1, *flags) for each in network.machines]
        jobs[0].expect("Serving")
        for delay in [*delays, *LONG_DELAYS_MS]:
            network.round_trip = delay / 1000
            found[delay] = network.machines[0].call(decode, network, steps).result()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, help="such as pipeline=2,tensor=2")
    parser.add_argument("--delays", nargs="+", type=float, default=[0, 1, 5], help="round-trip times, in ms")
    parser.add_argument("--steps", type=int, default=10)
    arguments, answers = parser.parse_args(), set()
    if reason := machines.why_not():
        raise SystemExit(f"this {reason}")
    model = fetch_checkpoint(arguments.model).absolute()
    print(f"{'':24}{'round trips':>12}{'KiB':>8}" + "".join(f"{f'ms at {each:g}':>12}" for each in arguments.delays))
    for layout in arguments.layouts:
        found, (short, long) = measure(model, layout, arguments.delays, arguments.steps), LONG_DELAYS_MS
        trips = 1000 * (found[long][0] - found[short][0]) / (long - short)
        times = "".join(f"{1000 * found[delay][0]:12.1f}" for delay in arguments.delays)
        print(f"{layout:24}{trips:12.1f}{found[short][1] / 1024:8.1f}{times}", flush=True)
        answers |= {answer for _, _, answer in found.values()}
        if len(answers) > 1:
            raise SystemExit(f"{layout}: an answer differs")


if __name__ == "__main__":
    main()
