"""Detokenising and parsing replies of a megabyte, token by token, in shapes that are hard for a parser.

    python benchmarks/parsing.py [MODEL]

The growth is the time per token at 1 MB over that at a quarter of it. The stall is the longest that one token takes,
which is when a reply that had to be held back is resolved. It exits with 1 if the time is not linear.
"""

import argparse
import gc
import sys
import time
from pathlib import Path

from samebits_chat_templates import ChatTemplate, from_openai_chat

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from replies import LONG_REPLIES, LONG_REPLY_CHAT

BYTES = 1_000_000
MAX_GROWTH = 1.5
RUNS = 3


def measure(template, write, size):
    """The seconds per token and the longest push, each the best of the runs."""
    chat = from_openai_chat(LONG_REPLY_CHAT)
    prompt = template.render(chat)
    tokens = template.tokenizer.encode("</think>" + write(size * 1000 // len(write(1000))))
    runs = []
    for _ in range(RUNS):
        parser, times = template.token_parser(chat, prompt, ["\nObservation:"]), [time.perf_counter()]
        for token in tokens:
            parser.push(token)
            times.append(time.perf_counter())
        parser.finish()
        times.append(time.perf_counter())
        runs.append(((times[-1] - times[0]) / len(tokens), max(map(float.__sub__, times[1:], times))))
    return [min(column) for column in zip(*runs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3.5-0.8B", help="a hub name or a folder")
    template = ChatTemplate.load(parser.parse_args().model)
    gc.freeze()
    print("| Reply | µs a token | Growth | Stall |\n" + "| --- " * 4 + "|")
    growths = []
    for name, write in LONG_REPLIES.items():
        (short, _), (long, stall) = (measure(template, write, size) for size in (BYTES // 4, BYTES))
        growths.append(long / short)
        print(f"| {name} | {long * 1e6:.1f} | {growths[-1]:.2f} | {stall * 1e3:.0f} ms |", flush=True)
    return 0 if max(growths) <= MAX_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
