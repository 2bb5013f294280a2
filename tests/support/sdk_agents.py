"""Agents in tool loops, which stream seeded replies through the `openai` and `anthropic` SDKs.

They share a system prompt and a tool. Each turn sends back the model's own text, with a scripted call and its result,
so one wrong token changes all later turns. The SDKs retry as they do by default. Beyond that, an agent repeats a
request only if its stream had begun, as agents do; any other failure is raised.
"""

import contextlib
import itertools
import json
import random
import string
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import attrs
import openai

_WORDS = "the a file test value line error function returns should call name when and of in is to with each new list"
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TOOL = {"name": "read", "description": "Read a file."}
_INPUT = {"path": "main.py"}
_SDK_RETRIES = openai.DEFAULT_MAX_RETRIES
_CUTS = 3
_STREAM_ERRORS = (openai.APIError, anthropic.APIError, ConnectionAbortedError)


@attrs.frozen
class Turn:
    tokens: list[tuple[str, float]]
    """The reply's tokens, each with its log-probability."""
    report: dict
    cut: list[list[tuple[str, float]]]
    """The tokens of each earlier attempt whose stream broke."""

    @property
    def reused(self):
        return sum(self.report["reused"].values())

    @property
    def prompt(self):
        return self.reused + sum(self.report["recomputed"].values())


def _prose(words, characters):
    return " ".join(words.choices(_WORDS.split(), k=characters))[:characters].strip()


class _Agent:
    """A subclass speaks one API: `_open` sends the history, `_read` takes an event apart, `_extend` adds a step."""

    def __init__(self, server, number, system, result_size, fields):
        self.turns = []
        self._server, self._system, self._result_size, self._fields = server, system, result_size, fields
        self._words = random.Random(number)
        self._history = [{"role": "user", "content": f"{number}: {_prose(self._words, result_size)}"}]

    def take_turn(self, max_tokens, opened):
        fields, cut = self._fields | {"seed": self._words.getrandbits(48)}, []
        while True:
            tokens, report = [], None
            with self._open(max_tokens, fields) as stream, contextlib.suppress(*_STREAM_ERRORS):
                opened()
                for event in stream:
                    entries, event_report = self._read(event.to_dict())
                    tokens += [(entry["token"], entry["logprob"]) for entry in entries]
                    report = event_report or report
                assert report, "a stream ended early without an error"
                break
            cut.append(tokens)
            assert len(cut) < _CUTS, "every stream broke"
        self.turns.append(Turn(tokens, report, cut))
        text = "".join(token for token, _ in tokens)
        self._extend(text, f"call_{len(self.turns)}", _prose(self._words, self._result_size))


class ChatAgent(_Agent):
    def _open(self, max_tokens, fields):
        return self._server.openai.with_options(max_retries=_SDK_RETRIES).chat.completions.create(
            model="any",
            messages=[{"role": "system", "content": self._system}, *self._history],
            tools=[{"type": "function", "function": _TOOL | {"parameters": _SCHEMA}}],
            max_completion_tokens=max_tokens,
            logprobs=True,
            stream=True,
            extra_body=fields,
        )

    def _read(self, event):
        return (event["choices"][0].get("logprobs") or {}).get("content", []), event.get("cache_report")

    def _extend(self, text, call_id, result):
        call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": json.dumps(_INPUT)}}
        self._history += [
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]


class ResponsesAgent(_Agent):
    def _open(self, max_tokens, fields):
        return self._server.openai.with_options(max_retries=_SDK_RETRIES).responses.create(
            model="any",
            instructions=self._system,
            input=self._history,
            tools=[{"type": "function", "parameters": _SCHEMA} | _TOOL],
            max_output_tokens=max_tokens,
            include=["message.output_text.logprobs"],
            stream=True,
            extra_body=fields,
        )

    def _read(self, event):
        if event["type"] == "response.failed":  # The SDK raises nothing for it.
            raise ConnectionAbortedError(event["response"]["error"])
        entries = event["logprobs"] if event["type"] == "response.output_text.delta" else []
        return entries, event.get("response", {}).get("cache_report")

    def _extend(self, text, call_id, result):
        self._history += [
            {"role": "assistant", "content": text},
            {"type": "function_call", "call_id": call_id, "name": "read", "arguments": json.dumps(_INPUT)},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]


class MessagesAgent(_Agent):
    """Its stream has all the log-probabilities at the end."""

    def _open(self, max_tokens, fields):
        return self._server.anthropic.with_options(max_retries=_SDK_RETRIES).messages.create(
            model="any",
            system=self._system,
            messages=self._history,
            tools=[_TOOL | {"input_schema": _SCHEMA}],
            max_tokens=max_tokens,
            stream=True,
            extra_body=fields | {"logprobs": True},
        )

    def _read(self, event):
        return event.get("logprobs", []), event.get("cache_report")

    def _extend(self, text, call_id, result):
        call = {"type": "tool_use", "id": call_id, "name": "read", "input": _INPUT}
        self._history += [
            {"role": "assistant", "content": [{"type": "text", "text": text}, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]


ALL_APIS = (ChatAgent, ResponsesAgent, MessagesAgent)


class Team:
    """Agents that take the APIs in turn. Sizes are in characters. Teams with equal arguments send equal requests."""

    def __init__(self, server, count, *, system_size, result_size, salt, apis=ALL_APIS):
        # Random weights would write broken UTF-8, which no client can send back as it was.
        letters = server.post("/tokenize", prompt=string.ascii_lowercase)["tokens"]
        fields = {"allowed_token_ids": letters, "enable_thinking": False, "ignore_eos": True, "cache_salt": salt}
        system = _prose(random.Random("system"), system_size)
        kinds = itertools.islice(itertools.cycle(apis), count)
        self.agents = [kind(server, number, system, result_size, fields) for number, kind in enumerate(kinds)]
        server.openai, server.anthropic  # noqa: B018 - Makes the clients before threads share them.

    def play(self, turns=1, *, max_tokens=24, at_once=None, meanwhile=None):
        """Each agent takes its turns at its own pace.

        `meanwhile` is called once every agent's stream has begun. Until it returns none is read, which would slow it.
        """
        places = threading.Semaphore(at_once or len(self.agents))
        begun, may_read = threading.Semaphore(0), threading.Event()

        def opened():
            begun.release()
            may_read.wait()

        def work(agent):
            try:
                for _ in range(turns):
                    with places:
                        agent.take_turn(max_tokens, opened)
                    time.sleep(0.001)  # Otherwise this thread would take its place again at once.
            finally:
                begun.release()

        with ThreadPoolExecutor(len(self.agents)) as pool:
            results = pool.map(work, self.agents)
            try:
                if meanwhile:
                    for _ in self.agents:
                        begun.acquire()
                    meanwhile()
            finally:
                may_read.set()
            list(results)
        return self

    @property
    def turns(self):
        return [turn for agent in self.agents for turn in agent.turns]

    @property
    def answers(self):
        return [turn.tokens for turn in self.turns]

    @property
    def reused(self):
        return sum(turn.reused for turn in self.turns)
