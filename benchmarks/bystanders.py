"""Do oversized requests exhaust a server's memory, or make others wait? It starts its own server, on Linux:

    python benchmarks/bystanders.py [ROW...]

The model is a tiny hybrid with a vision tower. It has one token for each byte, which makes texts as long in tokens as
they can be. While the requests of a row are sent at once, a bystander sends /health, /metrics and a short chat in turn.
It exits with 1 if a row gets a status that it should not, the bystander waits for 0.5 s, the server's resident memory
grows by 500 MB, or the server still works a second after the row's clients have gone.
"""

import argparse
import contextlib
import http.client
import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import psutil
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from pictures import saved, user_turn
from servers import serve_in_process
from vision_checkpoints import vision_model, write_vision_checkpoint

LONGEST_WAIT, MOST_GROWTH, MOST_LATE_WORK = 0.5, 500e6, 0.2
COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
VOCABULARY = 49_152
EMOJI = "😀" * 3_999_000


@attrs.frozen
class Row:
    route: str
    body: object
    """A function that makes it. With `differs`, it takes the client's number."""
    statuses: set
    clients: int = 1
    differs: bool = False
    leaves_after: float | None = None


def chat(text, count=1, **fields):
    return {"messages": [{"role": "user", "content": text}] * count, "max_tokens": 1, **fields}


def ids(count, first=0):
    return [1000 + (first + index) % 40_000 for index in range(count)]


def scoring(prompt, alternatives, **fields):
    return {"prompt": prompt, "echo": True, "logprobs": alternatives, "max_tokens": 1, **fields}


def repeated(**fields):
    return {"prompt": [[1]] * 1024, "max_tokens": 1, **fields}


def schema(number):
    properties = {f"p{number}_{index}": {"type": "string"} for index in range(1500)}
    return chat("Hello", guided_json={"type": "object", "properties": properties})


def blank(width, height, mode="RGB"):
    return saved(Image.new(mode, (width, height)))


def showing(file, count=1):
    """Bytes after its end make each copy another file."""
    return {"messages": [user_turn(*(file + bytes(number) for number in range(count)))], "max_tokens": 1}


ROWS = {
    "over-long chats": Row(CHAT, lambda: chat("word " * 780_000), {400}, clients=12),
    "over-long chats of many messages": Row(CHAT, lambda: chat("word " * 30, 20_000), {400}, clients=12),
    "escaped markup": Row(CHAT, lambda: chat("😀" + "<think>" * 570_000), {400}),
    "8 million ids": Row(COMPLETIONS, lambda: {"prompt": [300] * 8_000_000}, {400}),
    "2 million ids": Row(COMPLETIONS, lambda: {"prompt": ids(2_400_000)}, {400}, clients=4),
    "half a million keys": Row(CHAT, lambda: chat("Hello", extra=dict.fromkeys(map(str, range(499_000)))), {200}),
    "scores for 1,024 choices": Row(COMPLETIONS, lambda: scoring(ids(2000), 20, n=1024), {400}),
    "scores for 16 choices": Row(COMPLETIONS, lambda: scoring(ids(2000), 20, n=16), {200}),
    "scores, and the client leaves": Row(COMPLETIONS, lambda: scoring(ids(2000), 20, n=96), set(), leaves_after=4),
    "a batch of lm-eval": Row(COMPLETIONS, lambda: scoring([ids(500, first) for first in range(32)], 1), {200}),
    "agents of 250,000 tokens": Row("/tokenize", lambda: chat("word " * 500, 100), {200}, clients=16),
    "stop ids": Row(COMPLETIONS, lambda: repeated(stop_token_ids=list(range(49_000))), {200}),
    "biases": Row(COMPLETIONS, lambda: repeated(logit_bias=dict.fromkeys(range(49_000), 1)), {200}),
    "allowed ids": Row(COMPLETIONS, lambda: repeated(allowed_token_ids=list(range(49_000)), min_tokens=1), {200}),
    "emoji": Row(CHAT, lambda: chat(EMOJI), {400}),
    "emoji to count": Row("/tokenize", lambda: {"prompt": EMOJI}, {400}),
    "emoji to truncate": Row(CHAT, lambda: chat(EMOJI[:1_000_000], truncate_prompt_tokens=64), {200}),
    "text to tokenize": Row("/tokenize", lambda: {"prompt": "1" * 4_000_000, "return_token_strs": True}, {200}),
    "ids to detokenize": Row("/detokenize", lambda: {"tokens": [258] * 2**20}, {200}, clients=4),
    "30 MB bodies": Row(CHAT, lambda: chat("a" * 30_000_000), {400, 429}, clients=60),
    "30 MB bodies of wide text": Row(CHAT, lambda: chat("😀" + "a" * 30_000_000), {400, 429}, clients=60),
    "30 MB to repeat": Row(RESPONSES, lambda: {"input": "a", "metadata": {"a": "a" * 30_000_000}}, {400, 429}, 60),
    "images past the context": Row(CHAT, lambda: showing(blank(1920, 1080), 999), {400}, clients=4),
    "images of 48 megapixels": Row(CHAT, lambda: showing(blank(8000, 6000, "RGBA")), {200}),
    "images of 100 megapixels": Row(CHAT, lambda: showing(blank(10000, 10000, "1")), {400}, clients=12),
    "images of a long session": Row(CHAT, lambda: showing(blank(1920, 1080), 100), {200}),
    "grammars, and the clients leave": Row(CHAT, schema, set(), clients=60, differs=True, leaves_after=2),
    "counting, and the clients leave": Row(
        "/v1/messages/count_tokens", lambda: chat("word " * 780_000), set(), clients=12, leaves_after=1
    ),
}


def encoded_bodies(row):
    def encode(body):
        return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()

    return (
        [encode(row.body(each)) for each in range(row.clients)] if row.differs else [encode(row.body())] * row.clients
    )


def send(server, row, body):
    """The status, or None for a client that leaves."""
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=300)) as connection:
        connection.request("POST", row.route, body)
        if row.leaves_after is not None:
            time.sleep(row.leaves_after)
            return None
        response = connection.getresponse()
        while response.read(2**20):
            pass
        return response.status


def bystander_waits(server):
    waits = {}
    for path, body in (("/health", None), ("/metrics", None), (CHAT, chat("Hello"))):
        began = time.perf_counter()
        server.http.request("POST" if body else "GET", path, json=body).raise_for_status()
        waits[path] = time.perf_counter() - began
    return waits


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def run(server, row):
    """A line of figures, and whether the row has met its targets."""
    bodies, process = encoded_bodies(row), psutil.Process(server.process.pid)
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
    before, longest, began = peak_memory(process), Counter(), time.perf_counter()
    with ThreadPoolExecutor(row.clients) as pool:
        replies = [pool.submit(send, server, row, body) for body in bodies]
        while not (longest and all(reply.done() for reply in replies)):
            longest |= bystander_waits(server)
            time.sleep(0.02)
    seconds, statuses = time.perf_counter() - began, Counter(filter(None, (reply.result() for reply in replies)))
    time.sleep(1)
    worked = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    late_work, peak = (sum(process.cpu_times()[:2]) - worked) / 0.5, peak_memory(process)
    met = (
        statuses.keys() <= row.statuses
        and max(longest.values()) < LONGEST_WAIT
        and peak - before < MOST_GROWTH
        and late_work < MOST_LATE_WORK
    )
    waits = ", ".join(f"{path.rpartition('/')[2]} {wait:.2f}" for path, wait in longest.items())
    memory = f"{before / 1e6:.0f} + {(peak - before) / 1e6:.0f} MB"
    return f"{dict(statuses)} in {seconds:.1f} s; {memory}; waits in s: {waits}; then {late_work:.0%} of a core", met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="run only the rows whose names have one of these words")
    words = parser.parse_args().rows or [""]
    rows = {name: row for name, row in ROWS.items() if any(word in name for word in words)}
    if not rows:
        parser.error(f"the rows are: {'; '.join(ROWS)}")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        model = write_vision_checkpoint(Path(folder) / "model", vision_model(vocab_size=VOCABULARY))
        flags = ["--model", model, "--threads", 1, "--kv-tokens", 32768, "--snapshots", 64, "--max-running", 16]
        with serve_in_process(Path(folder) / "log", *flags) as server:
            server.post(COMPLETIONS, **scoring(ids(600), 20))  # The kernels are compiled or loaded on first use.
            bystander_waits(server)
            for name, row in rows.items():
                figures, met = run(server, row)
                print(f"{'ok    ' if met else 'MISSED'} {name}: {figures}", flush=True)
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
