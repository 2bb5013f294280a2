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
SECONDS = 5
SOURCE = inspect.getsource(argparse)


def long_chat(steps):
    messages = [{"role": "user", "content": "Mend the build."}]
    for step in range(steps):
        start = step * 2000 % (len(SOURCE) - 2000)
        call = {"type": "tool_use", "id": str(step), "name": "Read", "input": {"path": f"{step}.py"}}
        result = {"type": "tool_result", "tool_use_id": str(step), "content": f"{step}: {SOURCE[start : start + 2000]}"}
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    with httpx.Client(base_url=parser.parse_args().url, timeout=120) as client, ThreadPoolExecutor(1) as pool:
        body = long_chat(100 * TOKENS // count_tokens(client, long_chat(100)))
        alone = token_gaps(client)
        stream, renderings = pool.submit(token_gaps, client), []
        while not stream.done():
            start = time.perf_counter()
            tokens = count_tokens(client, body)
            renderings.append(time.perf_counter() - start)
        beside = stream.result()
    rendering = statistics.median(renderings)
    print(f"{len(renderings)} renderings of {tokens} tokens, {rendering * 1000:.0f} ms each")
    for name, gaps in (("alone", alone), ("beside them", beside)):
        median, longest = statistics.median(gaps) * 1000, max(gaps) * 1000
        print(f"between tokens, {name}: median {median:.0f} ms, longest {longest:.0f} ms")
    return int(max(beside) - max(alone) > rendering / 2)


if __name__ == "__main__":
    sys.exit(main())
