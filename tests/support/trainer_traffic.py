"""What the tests of a trainer's routes share: adapters that PEFT has saved, and replies that are held half done."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from adapters import write_adapter
from checkpoints import hybrid_model
from stepping import request, text
from waiting import wait_until

FLAGS = ("--allow-weight-updates", "--threads", 1, "--kv-tokens", 8192, "--snapshots", 32)
PROMPT = text(1, 40)
TOKENS, SGLANG = "/inference/v1/generate", "/generate"
COMPLETIONS, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
APIS = (COMPLETIONS, CHAT, MESSAGES, RESPONSES, TOKENS, SGLANG)


def save_adapter(folder, seed, rank=4, **sizes):
    write_adapter(folder, hybrid_model(**sizes), seed, r=rank)
    return str(folder)


def body_for(route, tokens=6, **fields):
    """A seeded request that runs to its limit, with log-probabilities."""
    sampling, chat = {"seed": 3, "ignore_eos": True}, [{"role": "user", "content": "Hello"}]
    own = {
        COMPLETIONS: sampling | {"prompt": PROMPT, "max_tokens": tokens, "logprobs": 0},
        CHAT: sampling | {"messages": chat, "max_tokens": tokens, "logprobs": True},
        MESSAGES: sampling | {"messages": chat, "max_tokens": tokens, "logprobs": True},
        RESPONSES: sampling | {"input": chat, "max_output_tokens": tokens, "top_logprobs": 1},
        TOKENS: {"token_ids": PROMPT, "sampling_params": sampling | {"max_tokens": tokens, "logprobs": 0}},
        SGLANG: {"input_ids": PROMPT, "sampling_params": sampling | {"max_new_tokens": tokens}, "return_logprob": True},
    }
    return own[route] | fields


def scored_tokens(route, reply):
    """(id, log-probability) of each token of the first choice."""
    if route == SGLANG:
        return [(token, logprob) for logprob, token, _ in reply["meta_info"]["output_token_logprobs"]]
    choice = reply["choices"][0] if "choices" in reply else reply
    logprobs = choice["logprobs"]
    if route == COMPLETIONS:
        return list(zip(choice["token_ids"], logprobs["token_logprobs"], strict=True))
    entries = logprobs if isinstance(logprobs, list) else logprobs["content"]
    return [(token, entry["logprob"]) for token, entry in zip(choice["token_ids"], entries, strict=True)]


def sample(server, route=TOKENS, tokens=6, **fields):
    """The fingerprint that a reply names, and its bits."""
    reply = server.post(route, **body_for(route, tokens, return_token_ids=True, **fields))
    return reply.get("meta_info", reply)["system_fingerprint"], scored_tokens(route, reply)


@contextlib.contextmanager
def half_done(server, calls, choices=None):
    """Start `calls` in threads, and pause the engine once each has some tokens. Yields their futures."""
    engine = server.service.engine
    with ThreadPoolExecutor(len(calls)) as threads:
        engine.pause()
        try:
            futures = [threads.submit(call) for call in calls]
            wait_until(lambda: engine.stats().waiting == (choices or len(calls)) or any(map(_failed, futures)))
            # A request of our own slows the steps, so that no reply can end before the pause.
            steps = []
            brake = engine.submit([request([5], 1000)], lambda events: steps.append(time.sleep(0.05)))
            engine.resume()
            wait_until(lambda: len(steps) > 5)
            engine.pause()
            brake.cancel()
            yield futures
        finally:
            engine.resume()


def _failed(future):
    return future.done() and future.result()
