"""Times a 1,024 x 768 screenshot on several servers in turn, over HTTP.

usage: python benchmarks/images.py SERVERS.toml [--only NAME ...] [--repeats N]

SERVERS.toml is as for `compare.py`, and the first server is the one that the others are compared with. Each repeat
draws a new screenshot, which all servers get. The servers that wait are suspended. The first repeat also times:

- the same screenshot in another conversation, where a prefix cache cannot help but a cache of encodings can;
- the longest gap in a stream that decodes while another screenshot is encoded and read.
"""

import argparse
import base64
import collections
import contextlib
import io
import itertools
import random
import signal
import statistics
import string
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compare import Server
from PIL import Image, ImageDraw

WIDTH, HEIGHT, TOKEN_PIXELS = 1024, 768, 32
NEW, SEEN = "First token, new screenshot (s)", "First token, seen screenshot (s)"
GAP, BESIDE = "Longest gap in a stream beside it (s)", "First token beside that stream (s)"
TARGET = 1.5
# Random weights may write broken UTF-8, which some servers hold back or refuse. Token 64 is a letter.
PLAIN = {"temperature": 0, "logit_bias": {"64": 100}}


def words(count):
    return " ".join("".join(random.choices(string.ascii_lowercase, k=random.randint(2, 9))) for _ in range(count))


def screenshot(width=WIDTH, height=HEIGHT):
    """Lines of coloured text, as in an editor. Gives the PNG as a data URL, and its number of tokens."""
    image, file = Image.new("RGB", (width, height), (30, 30, 30)), io.BytesIO()
    for top in range(0, height, 16):
        colour = tuple(random.choices(range(100, 256), k=3))
        ImageDraw.Draw(image).text((8, top), words(random.randint(3, 25)), colour)
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", width * height // TOKEN_PIXELS**2


def first_token(remote, image):
    """Seconds for an answer of one token. Random words come before the image, so no prefix is shared."""
    url, tokens = image
    content = [{"type": "text", "text": words(2)}, {"type": "image_url", "image_url": {"url": url}}]
    began = time.perf_counter()
    reply = remote.post("/v1/chat/completions", messages=[{"role": "user", "content": content}], max_tokens=1, **PLAIN)
    if not tokens < reply["usage"]["prompt_tokens"] < tokens + 100:
        sys.exit(f"an image of {tokens} tokens gave a prompt of {reply['usage']['prompt_tokens']}")
    return time.perf_counter() - began


def beside_a_stream(remote, image):
    events = remote.stream("/v1/completions", prompt=words(8), max_tokens=4000, ignore_eos=True, **PLAIN)
    with contextlib.closing(events), ThreadPoolExecutor(1) as pool:
        *_, (start, _) = itertools.islice(events, 3)
        arrivals, answer = [start], pool.submit(first_token, remote, image)
        for arrival, _ in events:
            arrivals.append(arrival)
            if answer.done():
                return {GAP: max(b - a for a, b in itertools.pairwise(arrivals)), BESIDE: answer.result()}
    sys.exit("the stream ended before the screenshot was read")


class ImageServer(Server):
    def warm_up(self):
        first_token(self.remote, screenshot(256, 256))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="some of the servers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--new-only", action="store_true", help="time nothing but new screenshots")
    arguments = parser.parse_args()
    commands = tomllib.loads(arguments.servers.read_text())
    results = {name: collections.defaultdict(list) for name in arguments.only or commands}

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(ImageServer(name, commands[name])) for name in results]
        for server in servers:
            server.start()
            server.callback(server.stop)
            server.signal(signal.SIGSTOP)
        for repeat in range(arguments.repeats):
            image, another = screenshot(), screenshot()
            for server in servers:
                server.signal(signal.SIGCONT)
                figures = {NEW: first_token(server.remote, image)}
                if not repeat and not arguments.new_only:
                    figures |= {SEEN: first_token(server.remote, image)} | beside_a_stream(server.remote, another)
                server.signal(signal.SIGSTOP)
                for label, seconds in figures.items():
                    print(f"{server.name:<28}{label:<42}{seconds:>8.2f}", flush=True)
                    results[server.name][label].append(seconds)

    (ours, own), *peers = ((name, statistics.median(figures[NEW])) for name, figures in results.items())
    if not peers:
        return 0
    peer, fastest = min(peers, key=lambda each: each[1])
    print(f"Medians: {ours} {own:.2f} s, {peer} {fastest:.2f} s. Ratio {fastest / own:.2f}; the target is {TARGET}")
    return int(fastest / own < TARGET)


if __name__ == "__main__":
    sys.exit(main())
