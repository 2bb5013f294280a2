"""`samebits chat`: a terminal chat that shows what each turn reused, and how fast it was.

Answers go to standard output and all else to standard error, so a pipe gets only the answers. A turn that fails or is
interrupted is forgotten, and the chat goes on.
"""

import argparse
import contextlib
import importlib
import io
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

import attrs

from .._errors import CommandError
from .._flag_types import count
from .api_client import ApiClient, RefusedError, add_connection_flags

_ROUTE = "/v1/chat/completions"
_HELP = "/clear starts a new chat, Ctrl-C stops a reply, and /exit or Ctrl-D leaves. End a line with \\ to continue it."
# What can move the cursor, start an escape sequence or reverse the text. Tabs and newlines stay.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("chat", help="chat with a server, and see what each turn reuses")
    parser.set_defaults(run=_run)
    flag = parser.add_argument
    flag("url", nargs="?", default="http://127.0.0.1:8000", metavar="URL", help="the server (default: %(default)s)")
    add_connection_flags(parser)
    flag("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    flag("--max-tokens", type=count, metavar="N", help="the longest reply (default: no limit)")
    flag("--temperature", type=_temperature, metavar="T", help="default: the server's")
    flag("--seed", type=int, metavar="N", help="repeat a chat exactly (default: random)")
    flag("--no-thinking", action="store_true", help="turn the model's reasoning off")


def _temperature(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def _run(arguments: argparse.Namespace) -> int:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    options = {name: vars(arguments)[name] for name in ("max_tokens", "temperature", "seed")}
    options["chat_template_kwargs"] = {"enable_thinking": False} if arguments.no_thinking else None
    given = {name: value for name, value in options.items() if value is not None}
    head = [{"role": "system", "content": arguments.system}] if arguments.system else []
    with ApiClient(arguments.url, arguments.model, arguments.api_key) as server:
        model = server.model
        if sys.stdin.isatty():
            _note(f"Chatting with {model}. {_HELP}")
        try:
            failures = _converse(server, head, given)
        except BrokenPipeError:  # The reader of the answers has left. Python's flush at exit must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
    return 1 if failures and not sys.stdin.isatty() else 0


def _converse(server: ApiClient, head: list[dict[str, str]], options: Mapping[str, Any]) -> int:
    """Return how many turns got no whole reply."""
    messages, failures = head, 0
    for text in _read_turns():
        if text.strip() == "/exit":
            break
        if text.strip() == "/clear":
            messages = head
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            messages = [*asked, _ask(server, asked, options)]
        except KeyboardInterrupt:
            failures += 1
            _note("[interrupted; this turn is forgotten]")
        except CommandError as error:
            failures += 1
            _note(f"[error: {error.reason if isinstance(error, RefusedError) else error}]")
    return failures


def _read_turns() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing and history.
    lines: list[str] = []
    while True:
        try:
            prompt = ("... " if lines else "> ") if interactive and sys.stdout.isatty() else ""
            line = input(prompt).removeprefix("\ufeff").removesuffix("\r")
        except EOFError:
            break
        except KeyboardInterrupt:
            if not interactive:
                raise
            lines.clear()
            _note("\n[Ctrl-D leaves]")
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, lines = "\n".join(lines), []
            if text.strip():
                yield text
    if (text := "\n".join(lines)).strip():
        yield text


def _ask(server: ApiClient, messages: list[dict[str, str]], options: Mapping[str, Any]) -> dict[str, str]:
    """Stream one reply, and return it with its reasoning, which the next prompt needs to keep this one's prefix."""
    reply = _Reply(time.perf_counter())
    try:
        with contextlib.closing(server.stream(_ROUTE, messages=messages, **options)) as events:
            for arrived, chunk in events:
                reply.add(arrived, chunk)
    finally:
        reply.end_line()
    if reply.finish_reason is None:
        raise CommandError("the reply ended before it was finished")
    _note(f"[{'; '.join(reply.describe())}]")
    reasoning = {"reasoning_content": "".join(reply.reasoning)} if reply.reasoning else {}
    return {"role": "assistant", "content": "".join(reply.answer), **reasoning}


@attrs.define
class _Reply:
    """Prints a reply as it arrives, and keeps its text and its figures."""

    sent_at: float
    reasoning: list[str] = attrs.field(factory=list)
    answer: list[str] = attrs.field(factory=list)
    finish_reason: str | None = None
    _arrivals: list[float] = attrs.field(factory=list)
    _summary: Mapping[str, Any] = attrs.field(factory=dict)
    _open_line: TextIO | None = None

    def add(self, arrived: float, chunk: Mapping[str, Any]) -> None:
        if chunk.get("usage"):
            self._summary = chunk
        for choice in chunk.get("choices") or []:
            self._arrivals.append(arrived)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            delta = choice.get("delta") or {}
            if text := delta.get("reasoning_content") or delta.get("reasoning"):
                self.reasoning.append(text)
                self._print(text, sys.stderr)
            if text := delta.get("content"):
                self.answer.append(text)
                self._print(text, sys.stdout)

    def end_line(self) -> None:
        if self._open_line is not None:
            print(file=self._open_line, flush=True)
            self._open_line = None

    def describe(self) -> Iterator[str]:
        usage = self._summary.get("usage") or {}
        if "prompt_tokens" in usage:
            yield from _describe_reuse(usage, self._summary.get("cache_report"))
        first, last = self._arrivals[0], self._arrivals[-1]
        yield f"first token in {first - self.sent_at:.2f} s"
        if output := usage.get("completion_tokens"):
            rate = f" at {(output - 1) / (last - first):.1f} tokens/s" if output > 1 and last > first else ""
            yield f"output {output}{rate}" + (", cut at the limit" if self.finish_reason == "length" else "")

    def _print(self, text: str, stream: TextIO) -> None:
        if self._open_line is not stream:
            self.end_line()
        self._open_line = stream
        _write(text, stream)


def _describe_reuse(usage: Mapping[str, Any], report: Mapping[str, Any] | None) -> Iterator[str]:
    """Other servers have no cache report, and at most a count."""
    prompt = f"prompt {usage['prompt_tokens']}"
    if not report:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        yield prompt if cached is None else f"{prompt}, reused {cached}"
        return
    yield f"{prompt} = reused {_breakdown(report['reused'])} + computed {_breakdown(report['recomputed'])}"
    if divergence := report.get("divergence"):
        causes = ", ".join(str(divergence[key]) for key in ("cause", "field") if divergence.get(key))
        yield f"diverges at token {divergence.get('position')} ({causes})"


def _breakdown(tokens: Mapping[str, int]) -> str:
    parts = [f"{name} {number}" for name, number in tokens.items() if number]
    return str(sum(tokens.values())) + (f" ({', '.join(parts)})" if parts else "")


def _note(text: str) -> None:
    _write(text + "\n", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    """Whatever is not an answer is dimmed, on a terminal."""
    text = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)
    dimmed = stream is sys.stderr and stream.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if dimmed else text, end="", file=stream, flush=True)
