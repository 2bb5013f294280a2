"""Rendering and tokenising long chats, beside `transformers`.

    python benchmarks/templates.py [MODEL]

Ours converts the request, renders, tokenises and finds the anchors; theirs is `apply_chat_template`. The two take
turns, and each time is the best of seven. The stall is the longest that another Python thread waited meanwhile.
It exits with 1 if a target is missed.
"""

import argparse
import gc
import inspect
import sys
import threading
import time

import transformers

from samebits_chat_templates import ChatTemplate, from_openai_chat

TOKENS = 100_000
MAX_RATIO = 1.2
MAX_GROWTH = 1.3  # Time per token at four times the length.
MAX_STALL_SECONDS = 0.05
RUNS = 7

SOURCE = inspect.getsource(argparse) + inspect.getsource(inspect)
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{index}", "description": "Does a job. " * 20, "parameters": SCHEMA},
    }
    for index in range(20)
]


def passage(index, length):
    """Python source, numbered so that no two passages are alike."""
    start = index * length % (len(SOURCE) - length)
    return f"{index}: {SOURCE[start : start + length]}"


def tool_loop(steps):
    messages = [{"role": "system", "content": passage(0, 8000)}, {"role": "user", "content": "Mend the build."}]
    for step in range(steps):
        call = {
            "id": str(step),
            "type": "function",
            "function": {"name": "tool_0", "arguments": {"path": f"{step}.py"}},
        }
        messages.append(
            {"role": "assistant", "content": "", "reasoning_content": passage(step, 200), "tool_calls": [call]}
        )
        messages.append({"role": "tool", "tool_call_id": str(step), "content": passage(step, 2000)})
    return {"messages": messages, "tools": TOOLS}


def short_messages(pairs):
    roles = ["user", "assistant"] * pairs + ["user"]
    return {"messages": [{"role": role, "content": passage(index, 80)} for index, role in enumerate(roles)]}


def one_document(pages):
    return {"messages": [{"role": "user", "content": "".join(passage(page, 2000) for page in range(pages))}]}


def sized(make, template, tokens):
    small, large = (len(render(template, make(count))) for count in (50, 150))
    return make(50 + round((tokens - small) * 100 / (large - small)))


def render(template, request):
    return template.render(from_openai_chat(request)).token_ids


def best_times(*jobs):
    def seconds(job):
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    rounds = [[seconds(job) for job in jobs] for _ in range(RUNS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def longest_stall(job):
    worker = threading.Thread(target=job)
    longest, before = 0.0, time.perf_counter()
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        now = time.perf_counter()
        longest, before = max(longest, now - before), now
    return longest


def compare(make, template, oracle):
    request, longer = sized(make, template, TOKENS), sized(make, template, 4 * TOKENS)

    def theirs():
        messages, tools = request["messages"], request.get("tools")
        return oracle.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=False)

    token_ids = render(template, request)
    assert token_ids == theirs(), "the two must give the same tokens"
    ours, reference, ours_longer = best_times(
        lambda: render(template, request), theirs, lambda: render(template, longer)
    )
    growth = (ours_longer / len(render(template, longer))) / (ours / len(token_ids))
    stall = max(longest_stall(lambda: render(template, request)) for _ in range(RUNS))
    chat = f"{make.__name__.replace('_', ' ')} | {len(request['messages']):,} | {len(token_ids):,}"
    times = f"{ours * 1e3:.0f} ms | {reference * 1e3:.0f} ms | {ours / reference:.2f}"
    print(f"| {chat} | {times} | {growth:.2f} | {stall * 1e3:.0f} ms |")
    return ours / reference <= MAX_RATIO and growth <= MAX_GROWTH and stall <= MAX_STALL_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3.5-0.8B", help="a hub name or a folder")
    model = parser.parse_args().model
    template, oracle = ChatTemplate.load(model), transformers.AutoTokenizer.from_pretrained(model)
    gc.freeze()  # As a server should: a full collection of torch's objects holds the GIL for longer than any request.
    print("| Chat | Messages | Tokens | samebits | transformers | Ratio | Growth | Stall |\n" + "| --- " * 8 + "|")
    met = [compare(make, template, oracle) for make in (tool_loop, short_messages, one_document)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
