"""What prompt lookup gains on a copy-and-edit task, and what it costs where no draft is accepted.

    python benchmarks/speculation.py [MODEL]

Two engines, one with `speculate="ngram"`, take turns at each task. Times run from the first token to the last.
Exits with 1 if a target is missed.
"""

import argparse
import queue
import random
import statistics
import time

from samebits_chat_templates import ChatTemplate
from samebits_engine import Engine, EngineOptions, Finished, Generated, Request, Sampling, fetch_checkpoint

TARGETS = {"copy and edit": 1.5, "prose": 1 / 1.05, "wrong drafts": 1 / 1.05}
CODE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, price, count = line.strip().split(",")
            orders.append({"name": name, "price": float(price), "count": int(count)})
    return orders


def total_price(orders, discount):
    total = 0
    for order in orders:
        total += order["price"] * order["count"]
    return total * (1 - discount)


def print_report(orders):
    for order in sorted(orders, key=lambda order: order["name"]):
        print(order["name"], order["count"], order["price"])
    print("Total:", total_price(orders, 0.1))
"""


def chat(question, opening=""):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"


def tasks(tokenizer):
    edit = chat(f"```python\n{CODE}```\nRewrite all of this code, with `orders` renamed to `items`.", "```python\n")
    edit += "def load_items(path):\n    items = []\n"
    greedy = {"temperature": 0, "max_tokens": 160}
    yield "copy and edit", Request(tokenizer.encode(edit), Sampling(**greedy))
    yield "prose", Request(tokenizer.encode(chat("Why is the sky blue?")), Sampling(seed=1, max_tokens=160))

    # The worst case: 24 tokens are sampled evenly, and each pair of them is in the prompt, followed by some other.
    sampled, chance = range(1000, 1024), random.Random(0)
    prompt = [token for a in sampled for b in sampled for token in (a, b, chance.randrange(2000, 3000))]
    evenly = Sampling(
        max_tokens=160, seed=1, temperature=1000, top_k=len(sampled), logit_bias=dict.fromkeys(sampled, 100)
    )
    yield "wrong drafts", Request(prompt, evenly)


def decode(engine, request):
    """The tokens, and the seconds from the first to the last."""
    inbox, tokens, times = queue.SimpleQueue(), [], []
    engine.submit([request], lambda events: inbox.put((time.perf_counter(), events)))
    while True:
        now, events = inbox.get()
        tokens += [event.token for event in events if isinstance(event, Generated)]
        times += [now] * (len(tokens) - len(times))
        if isinstance(events[-1], Finished):
            return tokens, times[-1] - times[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-tokens", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    folder, pools = fetch_checkpoint(arguments.model), {"kv_tokens": 4096, "max_running": 1}
    tokenizer, missed = ChatTemplate.load(folder).tokenizer, []
    with (
        Engine(folder, EngineOptions(**pools)) as plain,
        Engine(folder, EngineOptions(speculate="ngram", draft_tokens=arguments.draft_tokens, **pools)) as drafting,
    ):
        print(
            f"{'task':20}{'tokens':>7}{'drafted':>9}{'accepted':>10}{'plain tok/s':>13}{'ngram tok/s':>13}{'ratio':>7}"
        )
        for name, request in tasks(tokenizer):
            before = drafting.stats()
            rounds = [(decode(plain, request), decode(drafting, request)) for _ in range(arguments.rounds)]
            (tokens, _), after = rounds[0][0], drafting.stats()
            if any(each != tokens for both in rounds for each, _ in both):
                raise SystemExit(f"{name}: the answers differ")
            slow, fast = (statistics.median(both[side][1] for both in rounds) for side in range(2))
            drafted = (after.draft_tokens - before.draft_tokens) // arguments.rounds
            accepted = (after.draft_tokens_accepted - before.draft_tokens_accepted) // arguments.rounds
            rates = "".join(f"{(len(tokens) - 1) / seconds:13.1f}" for seconds in (slow, fast))
            print(f"{name:20}{len(tokens):7}{drafted:9}{accepted:10}{rates}{slow / fast:7.2f}")
            missed += [name] * (slow / fast < TARGETS[name])
    if missed:
        raise SystemExit(f"below the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
