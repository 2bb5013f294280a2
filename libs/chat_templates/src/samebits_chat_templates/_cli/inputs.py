"""Request files: one JSON request, a JSON list of them, or one after another as in JSON Lines.

A list of messages alone is one request. Every error names the file and the line.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from .._chat import Chat
from .._errors import ChatError
from .._requests.detection import detect_api, from_request
from .._template import ChatTemplate, Prompt

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Concatenated files may each start with a byte order mark.


class CommandError(Exception):
    """The command cannot do its work; the message says why."""


@attrs.frozen
class Request:
    name: str
    body: Mapping[str, Any]
    api: str
    chat: Chat

    @classmethod
    def of(cls, name: str, body: Any, api: str | None = None) -> "Request":
        try:
            api = api or detect_api(body)
            return cls(name, body, api, from_request(body, api))
        except ChatError as error:
            raise CommandError(f"{name}: {error}") from error

    def rendered(self, template: ChatTemplate) -> Prompt:
        try:
            return template.render(self.chat)
        except ChatError as error:
            raise CommandError(f"{self.name}: {error}") from error


def read_requests(path: str, api: str | None) -> list[Request]:
    requests = []
    for line, value in _values(path):
        if not isinstance(value, list):
            requests.append(Request.of(f"{path}:{line}", value, api))
        elif value and isinstance(value[0], dict) and "role" in value[0]:
            requests.append(Request.of(f"{path}:{line}", {"messages": value}, api))
        else:
            requests += [Request.of(f"{path}:{line}[{index}]", body, api) for index, body in enumerate(value)]
    if not requests:
        raise CommandError(f"{path} holds no request")
    return requests


def _values(path: str) -> Iterator[tuple[int, Any]]:
    text = _read(path)
    decoder = json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while first := _NOT_SPACE.search(text, end):
        line, counted = line + text.count("\n", counted, first.start()), first.start()
        try:
            value, end = decoder.raw_decode(text, first.start())
        except json.JSONDecodeError as error:
            raise CommandError(f"{path}:{error.lineno}:{error.colno}: not valid JSON: {error.msg}") from error
        except (ValueError, RecursionError) as error:
            raise CommandError(f"{path}:{line}: cannot read this JSON: {error}") from error
        yield line, value


def _read(path: str) -> str:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not Unicode text; save it as UTF-8 ({error})") from error
