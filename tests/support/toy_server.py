"""A mock OpenAI-compatible server whose model is a hash. It is deterministic and caches all it can, but for `quirks`.

A quirk that simulates a numerical fault changes the log-probability of the fourth token by one bit.
"""

import contextlib
import json
import math
import random
import socket
import threading
import time
import zlib
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTY_POSITION = 3


def predict(context, seed=None):
    token = 40 + zlib.crc32(repr((context[-64:], seed)).encode()) % 50
    return token, -1 - zlib.crc32(bytes(context)) / 2**32


def shared_length(one, other):
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class Toy:
    def __init__(self, quirks, pace):
        self.quirks, self.pace = quirks, pace
        self.bodies, self.running = [], []
        self.sequences, self.snapshots = defaultdict(list), defaultdict(list)
        self.turn = threading.Lock() if "serial" in quirks else contextlib.nullcontext()

    def salt(self, body):
        if "no cache" in self.quirks:
            return object()
        return None if "always warm" in self.quirks else body.get("cache_salt")

    def usage(self, prompt, cached, output):
        usage = {"prompt_tokens": len(prompt), "completion_tokens": output}
        if "no cached count" not in self.quirks:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return {} if "no usage" in self.quirks else {"usage": usage}

    def chunk(self, token, logprob):
        choice = {"text": chr(token)}
        if "chat shape" in self.quirks:
            choice["logprobs"] = {"content": [{"id": token, "token": chr(token), "logprob": logprob}]}
        elif "no logprobs" not in self.quirks:
            choice["logprobs"] = {"tokens": [chr(token)], "token_logprobs": [logprob]}
            choice["token_ids"] = None if "no ids" in self.quirks else [token]
        return {"choices": [choice]}

    def seed(self, body):
        if not body["temperature"] or "always greedy" in self.quirks:
            return None
        return random.random() if "ignores seed" in self.quirks else body["seed"]

    def complete(self, body):
        prompt, seed, known = body["prompt"], self.seed(body), self.sequences[self.salt(body)]
        matches = [(shared_length(prompt[:-1], tokens), start) for tokens, start in known]
        cached, output_start = max(matches, default=(0, 0))
        faults = {
            "drifts": len(self.bodies) % 2,
            "bad hit": cached > 0,
            "bad hit on output": cached > output_start,
            "bad beside a decoder": bool(self.running) and len(prompt) > 512,
        }
        if body.get("echo") and "no echo" not in self.quirks:
            yield self.chunk(prompt[0], None)
            for position in range(1, len(prompt)):
                logprob = predict(prompt[:position])[1]
                yield self.chunk(
                    prompt[position], math.nextafter(logprob, 0) if "bad scores" in self.quirks else logprob
                )
        context = list(prompt)
        for position in range(min(body["max_tokens"], 5) if "stops early" in self.quirks else body["max_tokens"]):
            time.sleep(self.pace)
            token, logprob = predict(context, seed)
            faults["bad in a batch"] = len(self.running) > 2
            if position == FAULTY_POSITION and any(faults.get(quirk) for quirk in self.quirks):
                logprob = math.nextafter(logprob, 0)
            context.append(token)
            yield self.chunk(token, logprob)
        known.append((prompt if "forgets output" in self.quirks else context, len(prompt)))
        named = {"system_fingerprint": str(len(self.bodies))} if "is trained" in self.quirks else {}
        named |= {"interrupted": "abort"} if "is interrupted" in self.quirks else {}
        yield {"choices": None} | named | self.usage(prompt, cached, len(context) - len(prompt))

    def chat(self, body):
        """A word is a token, and a prefix is reusable where an earlier prompt ended."""
        first, *others = messages = body["messages"]
        if "hoists" in self.quirks:
            messages = sorted(messages, key=lambda message: message["role"] != "system")
        if "drops system" in self.quirks:
            messages = [first, *(message for message in others if message["role"] != "system")]
        prompt = " ".join(message["content"] for message in messages).split()
        snapshots = self.snapshots[self.salt(body)]
        usable = snapshots[-1:] if "one snapshot" in self.quirks else snapshots
        hits = [len(old) for old in usable if old == (prompt if "only repeats" in self.quirks else prompt[: len(old)])]
        snapshots.append(prompt)
        return self.usage(prompt, max(hits, default=0), 1)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "toy"}]}))

    def do_POST(self):
        toy, body = self.server.toy, json.loads(self.rfile.read(int(self.headers["content-length"])))
        toy.bodies.append(body)
        if "messages" not in body:
            self.stream(toy, body)
        elif "refuses system" in toy.quirks and any(message["role"] == "system" for message in body["messages"][1:]):
            self.answer(500, "system comes first\x1b[2J")
        elif "dies in a chat" not in toy.quirks:
            self.answer(200, json.dumps(toy.chat(body)))

    def stream(self, toy, body):
        with toy.turn, contextlib.suppress(OSError):
            self.answer(200, "")
            try:
                for event in toy.complete(body):
                    if self not in toy.running:
                        toy.running.append(self)
                    self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            finally:
                toy.running.remove(self)
            # The lock is held until the client has read everything.
            self.connection.shutdown(socket.SHUT_WR)
            self.rfile.read()

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 32


@contextlib.contextmanager
def toy_server(*quirks, pace=0.0):
    """`pace` is the time per token, in seconds."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.toy = toy = Toy(set(quirks), pace)
        toy.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield toy
        finally:
            server.shutdown()
