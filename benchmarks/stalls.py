"""Does rendering a long chat stall a stream? Start a server, then:

    python benchmarks/stalls.py http://127.0.0.1:8000

One stream decodes, first alone and then while another client has a chat of about 100,000 tokens rendered and
tokenised again and again. That client only counts tokens, so no prefill shares the stream's steps.
It exits with 1 if the stream ever waited for half of a rendering longer than it does alone.
"""

import argparse
import inspect
import itertools
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

TOKENS = 100_000
SECONDS = 4
RESULT_LENGTHS = (2000, 40)  # The first is mostly tokenising, and the second mostly the template, which holds the GIL.
SOURCE = inspect.getsource(argparse)


def long_chat(steps, length):
    messages = [{"role": "user", "content": "Mend the build."}]
    for step in range(steps):
        start = step * length % (len(SOURCE) - length)
        call = {"type": "tool_use", "id": str(step), "name": "Read", "input": {"path": f"{step}.py"}}
        result = {"type": "tool_result", "tool_use_id": str(step), "content": SOURCE[start : start + length]}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return json.dumps({"messages": messages, "tools": [{"name": "Read", "input_schema": {"type": "object"}}]}).encode()


def count_tokens(client, body):
    return client.post("/v1/messages/count_tokens", content=body).raise_for_status().json()["input_tokens"]


def token_gaps(client):
    body = {"prompt": "Once", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    times = []
    with client.stream("POST", "/v1/completions", json=body) as response:
        for _ in filter(None, response.raise_for_status().iter_lines()):
            times.append(time.perf_counter())
            if times[-1] - times[0] > SECONDS:
                break
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def describe(gaps):
    return f"between tokens: median {statistics.median(gaps) * 1000:.0f} ms, longest {max(gaps) * 1000:.0f} ms"


def gaps_beside_renderings(client, body):
    with ThreadPoolExecutor(1) as pool:
        stream, renderings = pool.submit(token_gaps, client), []
        while not stream.done():
            start = time.perf_counter()
            count_tokens(client, body)
            renderings.append(time.perf_counter() - start)
    return stream.result(), statistics.median(renderings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    stalled = False
    with httpx.Client(base_url=parser.parse_args().url, timeout=120) as client:
        alone = token_gaps(client)
        print(f"alone; {describe(alone)}")
        for length in RESULT_LENGTHS:
            steps = 200 * TOKENS // count_tokens(client, long_chat(200, length))
            body = long_chat(steps, length)
            gaps, rendering = gaps_beside_renderings(client, body)
            chat = f"{count_tokens(client, body)} tokens in {2 * steps + 1} messages"
            print(f"beside {chat}, {rendering * 1000:.0f} ms a rendering; {describe(gaps)}")
            stalled |= max(gaps) - max(alone) > rendering / 2
    return int(stalled)


if __name__ == "__main__":
    sys.exit(main())
