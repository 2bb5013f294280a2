"""What a fleet of Qwen3.5-35B-A3B replicas asks of its store, and what gives way first. Prints docs/sizing.md's tables.

    python benchmarks/sizing.py [--turn-rate 1] [--retention 600] [--replicas 100 1000] ...

It needs valkey-server or redis-server, and no weights. Three things are measured, all on a real store:

1. Sizes. A model with 35B-A3B's layers and heads, but a narrow residual stream, stores a prompt. Its blocks have the
   real model's sizes.
2. Counts. An agent's tool loop runs on servers with a tiny model. The numbers of blocks and commands depend on the
   tokens alone.
3. Costs. The store's client writes, reads and looks up blocks of the real sizes. The figures are CPU seconds of the
   store's process and of the client's, over loopback. So is a replica's time to render a turn.

The rest is multiplication, from the assumptions that the options state. Nothing runs on a GPU.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import attrs
import psutil
import transformers

from samebits_engine import Engine, EngineOptions, Request, Sampling
from samebits_hicache import open_store

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from checkpoints import hybrid_model, write_checkpoint
from published_shapes import SHAPES
from redis_servers import Redis
from servers import serve, serve_in_process
from smallest_hybrid import SMALLEST
from waiting import wait_until

ROOT = Path(__file__).parents[1]
VOCABULARY = 8192
PAGES_IN_A_BATCH = 25
"""The tiers move up to 8 MiB in a call."""
MANY_KEYS = 50_000
"""More than a replica with --store-size compares with its index in one check."""
STORE_FLAGS = ("--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru")
STORE_THREADS = ("samebits-read", "samebits-write", "samebits-check")
"""Each holds at most one connection to a store process."""
BLOCKS = "samebits:" + "?" * 64
TOOL = {"type": "function", "function": {"name": "run", "parameters": {"type": "object", "properties": {}}}}


@attrs.frozen
class Blocks:
    """A figure for each kind of block."""

    page: float
    snapshot: float

    def total(self, each):
        return self.page * each.page + self.snapshot * each.snapshot


@attrs.frozen
class Traffic:
    """The means for a turn."""

    written: Blocks
    read: Blocks
    lookups: float
    """EXISTS and TOUCH, each of one key."""


@attrs.frozen
class Costs:
    """CPU seconds of one process."""

    write: Blocks
    read: Blocks
    lookup: float
    check: float
    """The check that every replica makes each second."""

    def of(self, turn):
        return turn.written.total(self.write) + turn.read.total(self.read) + turn.lookups * self.lookup


def stored_sizes(redis):
    """Pages are the more numerous."""
    sizes = collections.Counter(redis.client.strlen(key) for key in redis.client.scan_iter(BLOCKS))
    return Blocks(*(size for size, _ in sizes.most_common()))


def block_sizes(folder, shape):
    """The bytes of the blocks that an engine really stores."""
    heads = {name: size for name, size in shape.items() if name.endswith(("_heads", "head_dim"))}
    layers, interval = shape["num_hidden_layers"], shape["full_attention_interval"]
    kinds = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(layers)]
    rope = shape["rope_parameters"]
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": layers, "layer_types": kinds}
    model = write_checkpoint(folder / "narrow", hybrid_model(**heads, **narrow, rope_parameters=rope))
    with Redis(folder / "sizes") as redis:
        options = EngineOptions(device="cpu", store=redis.url, kv_tokens=256, snapshots=2, max_running=1, threads=1)
        with Engine(model, options) as engine:
            engine.generate([Request([1] * 100, Sampling(max_tokens=1))])
        return stored_sizes(redis)


def tiny_checkpoint(folder, **settings):
    return write_checkpoint(folder, hybrid_model(**SMALLEST | settings, max_position_embeddings=2**18))


def letters(tokens):
    """The tiny model's tokenizer has a token for each byte."""
    return "".join(random.choices("abcdefgh ", k=tokens - 1)) + "."


def chats(options, text=letters, reasoning=lambda tokens: "a" * tokens):
    """The messages of each turn of a tool loop. Every reply is reasoning, and then a call."""
    messages = [{"role": "system", "content": text(options.system_tokens)}]
    messages.append({"role": "user", "content": text(options.input_tokens)})
    for turn in range(options.turns):
        yield list(messages)
        call = {"id": f"call_{turn}", "type": "function", "function": {"name": "run", "arguments": "{}"}}
        reply = {"role": "assistant", "reasoning_content": reasoning(options.output_tokens), "tool_calls": [call]}
        messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": text(options.input_tokens)}]


@contextlib.contextmanager
def counting(redis, server, turns):
    """Yields a list that receives the traffic of these turns, once the server has written all that it has."""

    def counts():
        calls = {name[len("cmdstat_") :]: each["calls"] for name, each in redis.client.info("commandstats").items()}
        moved = {name: getattr(server.service.engine.stats().tiers, name) for name in ("written_bytes", "read_bytes")}
        return collections.Counter(calls | moved)

    def blocks(calls, size):
        snapshots = (size - calls * sizes.page) / (sizes.snapshot - sizes.page)
        assert snapshots.is_integer(), "a block was sent and not stored"
        return Blocks((calls - snapshots) / turns, snapshots / turns)

    before, result = counts(), []
    yield result
    assert server.post("/flush_cache").get("writes_lost") is None
    used = counts() - before
    sizes = stored_sizes(redis)
    written, read = blocks(used["set"], used["written_bytes"]), blocks(used["get"], used["read_bytes"])
    result.append(Traffic(written, read, (used["exists"] + used["touch"]) / turns))


def ask(server, messages, letter, output_tokens):
    body = {"messages": messages, "tools": [TOOL], "max_tokens": output_tokens, "logit_bias": {letter: 100}}
    reply = server.post("/v1/chat/completions", **body)
    engine = server.service.engine
    wait_until(lambda: not engine.stats().tiers.staging_used)
    return reply["usage"]["prompt_tokens"]


def count_traffic(folder, options):
    """For a turn on the replica that holds its chat, and for one on a replica that holds only the system prompt."""
    model = tiny_checkpoint(folder / "tiny", vocab_size=300)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    # The generation prompt then has Qwen's length, which decides how often the fork and the prompt's end share a page.
    tokenizer.add_tokens(["assistant"])
    tokenizer.save_pretrained(model)
    (letter,) = tokenizer.encode("a")
    turns = list(chats(options))
    first = [turns[0][0], {"role": "user", "content": "Hello."}]
    middle = len(turns) // 2
    moved = [*turns[middle][:-1], turns[middle][-1] | {"content": letters(options.input_tokens)}]
    with Redis(folder / "counts") as redis:
        flags = ["--store", redis.url, "--threads", 1, "--kv-tokens", 2**18]
        with serve(model, *flags) as server:
            ask(server, first, letter, 1)
            server.post("/flush_cache")
            ask(server, first, letter, 1)
            with counting(redis, server, len(turns)) as held:
                prompts = [ask(server, messages, letter, options.output_tokens) for messages in turns]
        with serve(model, *flags) as server:
            ask(server, first, letter, 1)
            with counting(redis, server, 1) as elsewhere:
                ask(server, moved, letter, options.output_tokens)
            connections = sum(thread.name in STORE_THREADS for thread in threading.enumerate())
    return held[0], elsewhere[0], connections, sum(prompts) / len(prompts)


def cpu_seconds(redis):
    cpu = redis.client.info("cpu")
    return cpu["used_cpu_sys"] + cpu["used_cpu_user"], time.process_time()


def measure_costs(folder, sizes, *, indexed):
    """The store's costs, the client's, and the store's memory for each block. The store is full, and so evicts."""
    size = 2**29 if indexed else None
    with Redis(folder / "costs", *STORE_FLAGS) as redis, contextlib.closing(open_store(redis.url, size)) as store:

        def cost(work, count):
            before = cpu_seconds(redis)
            work()
            return [(after - start) / count for start, after in zip(before, cpu_seconds(redis), strict=True)]

        def move(size, batch):
            def write(batches):
                for keys in batches:
                    store.write(keys, values)

            def read():
                for keys in itertools.islice(itertools.cycle(batches[-2:]), len(batches)):
                    assert store.read(keys, values) == [size] * batch

            values = [memoryview(bytearray(os.urandom(size))) for _ in range(batch)]
            batches = [[os.urandom(32) for _ in values] for _ in range(3 * 2**30 // (size * batch))]
            redis.client.flushall()
            write(batches[:1])
            memory = redis.client.memory_usage(next(redis.client.scan_iter(BLOCKS)))
            write(batches[1 : len(batches) // 2])
            del batches[: len(batches) // 2]
            count = len(batches) * batch
            return cost(lambda: write(batches), count), cost(read, count), memory

        snapshot, page = move(sizes.snapshot, 1), move(sizes.page, PAGES_IN_A_BATCH)
        keys = [bytes.fromhex(name.decode().partition(":")[2]) for name in redis.client.scan_iter(BLOCKS)]
        lookup = cost(lambda: [store.touch(keys) for _ in range(20)], 20 * len(keys))
        store.write([os.urandom(32) for _ in range(MANY_KEYS)], [memoryview(b"1")] * MANY_KEYS)
        check = cost(lambda: [(store.measure(), store.contains(keys[:8])) for _ in range(50)], 50)
    store_costs, client_costs = (
        Costs(Blocks(page[0][who], snapshot[0][who]), Blocks(page[1][who], snapshot[1][who]), lookup[who], check[who])
        for who in range(2)
    )
    return store_costs, client_costs, Blocks(page[2], snapshot[2])


def render_seconds(folder, options):
    """A replica's CPU time for the router's question about one turn, which it asks of every replica.

    The text is this project's code, and the tokenizer a BPE that is trained on it.
    """
    model = tiny_checkpoint(folder / "render", vocab_size=VOCABULARY)
    code = [path.read_text() for path in sorted(ROOT.glob("libs/engine/src/**/*.py"))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model).train_new_from_iterator(
        code, VOCABULARY - 16, show_progress=False
    )
    tokenizer.save_pretrained(model)
    ids = itertools.cycle(tokenizer.encode("".join(code)))

    def text(tokens):
        return tokenizer.decode(list(itertools.islice(ids, tokens)))

    turns = list(chats(options, text, text))
    with serve_in_process(folder / "log", model, "--threads", 1, "--kv-tokens", 2**18, "--snapshots", 4) as server:
        server.post("/v1/chat/completions/render", messages=turns[0], tools=[TOOL])
        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times()[:2])
        for messages in turns:
            server.post("/v1/chat/completions/render", messages=messages, tools=[TOOL])
        return (sum(process.cpu_times()[:2]) - before) / len(turns)


def mean_turn(held, elsewhere, moved):
    """Either kind of turn adds the same blocks to its chat."""
    read = Blocks(moved * elsewhere.read.page, moved * elsewhere.read.snapshot)
    return Traffic(held.written, read, (1 - moved) * held.lookups + moved * elsewhere.lookups)


def table(*rows):
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    print(lines[0], "| --- " * len(rows[0]) + "|", *lines[1:], "", sep="\n")


def rounded(number):
    """To two digits."""
    return f"{float(f'{number:.2g}'):,.10g}"


def report(options, sizes, memory, held, elsewhere, connections, store, client, render):
    def both(name, figures, scale=1):
        return [name, rounded(figures.page * scale), rounded(figures.snapshot * scale)]

    table(
        ["", "Page", "Snapshot"],
        ["Bytes", f"{sizes.page:,}", f"{sizes.snapshot:,}"],
        ["Bytes of the store's memory", f"{memory.page:,}", f"{memory.snapshot:,}"],
        both("Written in a turn", held.written),
        both("Read in a turn that is not cached", elsewhere.read),
        both("The store's CPU for a write, ms", store.write, 1e3),
        both("The store's CPU for a read, ms", store.read, 1e3),
        both("The replica's CPU for a write, ms", client.write, 1e3),
        both("The replica's CPU for a read, ms", client.read, 1e3),
    )
    turn, rate = mean_turn(held, elsewhere, options.read_share), options.turn_rate
    written, read = turn.written.total(sizes), turn.read.total(sizes)
    commands = turn.lookups + sum(attrs.astuple(turn.written) + attrs.astuple(turn.read))
    kept, cores = rate * options.retention * turn.written.total(memory), rate * store.of(turn) + store.check
    print(f"A turn writes {written / 1e6:.0f} MB, {turn.written.snapshot * sizes.snapshot / written:.0%} in snapshots.")
    print(f"It looks up {turn.lookups:,.0f} keys, at {store.lookup * 1e6:.1f} and {client.lookup * 1e6:.1f} us each.")
    print(f"It takes {store.of(turn) * 1e3:.0f} ms of the store's CPU and {client.of(turn) * 1e3:.0f} of the client's.")
    print(f"A replica's check takes {store.check * 1e3:.2f} ms of the store's CPU each second.")
    print(f"A store's core writes {sizes.snapshot / store.write.snapshot / 1e9:.1f} GB/s.")
    print(f"A render takes {render * 1e3:.0f} ms.\n")

    each_replica = {
        "Written, GB/s": rate * written / 1e9,
        "Read, GB/s": rate * read / 1e9,
        "Commands a second": rate * commands,
        f"Memory for {options.retention / 60:g} minutes, TB": kept / 1e12,
        "Busy cores of the store": cores,
        "Connections to each store process": connections,
    }
    table(
        ["Replicas", *(f"{count:,}" for count in [1, *options.replicas])],
        *([name, *(rounded(each * count) for count in [1, *options.replicas])] for name, each in each_replica.items()),
    )
    limits = {
        f"{options.store_memory:g} GB of memory": options.store_memory * 1e9 / kept,
        "One store process's core": 1 / cores,
        f"A link of {options.link:g} Gbit/s": options.link * 1e9 / 8 / (rate * max(written, read)),
        "One core of each replica, for the router's renders": 1 / (rate * render),
        "Valkey's default of 10,000 connections": 10_000 / connections,
    }
    table(["Limit", "Replicas"], *([name, rounded(limits[name])] for name in sorted(limits, key=limits.get)))


def positive(text):
    if not (number := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return number


def share(text):
    if not 0 <= (number := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, not {text}")
    return number


def parser():
    result = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def option(name, default, meaning, **settings):
        settings = {"type": type(default)} | settings
        result.add_argument(name, default=default, help=f"{meaning} (default: %(default)s)", **settings)

    option("--shape", "35B-A3B", "of Qwen3.5", choices=["0.8B", "9B", "27B", "35B-A3B"])
    option("--replicas", [100, 1000], "sizes of fleets", type=int, nargs="+")
    option("--turn-rate", 1, "turns that a replica serves each second", type=positive)
    option("--read-share", 0.1, "share of the turns whose chat is not cached on their replica", type=share)
    option("--retention", 600, "seconds that a block should stay in the store", type=positive)
    option("--store-memory", 512, "GB in one store machine", type=positive)
    option("--link", 100, "Gbit/s of one store machine", type=positive)
    option("--turns", 40, "turns in a chat")
    option("--system-tokens", 10_000, "tokens that all chats share")
    option("--input-tokens", 700, "tokens in a tool's result")
    option("--output-tokens", 300, "tokens in a reply")
    result.add_argument("--indexed", action="store_true", help="give the replicas a --store-size")
    return result


def main():
    random.seed(0)
    transformers.logging.disable_progress_bar()
    options = parser().parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = block_sizes(folder, SHAPES[options.shape])
        held, elsewhere, connections, prompt = count_traffic(folder, options)
        print(f"The mean prompt has {prompt:,.0f} tokens.\n")
        store, client, memory = measure_costs(folder, sizes, indexed=options.indexed)
        render = render_seconds(folder, options)
    report(options, sizes, memory, held, elsewhere, connections, store, client, render)


if __name__ == "__main__":
    main()
