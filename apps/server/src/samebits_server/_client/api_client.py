"""A client for any OpenAI-compatible server, for the commands that talk to, measure or audit one."""

import argparse
import json
import os
import time
from collections.abc import Generator, Iterator
from typing import Any, Self

from .._errors import CommandError
from .._flag_types import server_url

_REPLY_SECONDS, _CONNECT_SECONDS = 3600, 10


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server, such as http://127.0.0.1:8000")
    add_connection_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="the model's name (default: the first that the server lists)")
    parser.add_argument(
        "--api-key", metavar="KEY", default=os.environ.get("SAMEBITS_API_KEY"), help="default: $SAMEBITS_API_KEY"
    )


class RefusedError(CommandError):
    """The server answered, but with an error."""

    def __init__(self, message: str, body: str = "") -> None:
        super().__init__(message)
        self._body = body

    @property
    def reason(self) -> str:
        """The server's own message, if its answer has OpenAI's error shape."""
        try:
            return str(json.loads(self._body)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return str(self)


class ApiClient:
    """Safe to share between threads. Every failure is a `CommandError` that names the route and the cause."""

    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        import httpx  # Slow to import, and `samebits serve` imports this module for its flags.

        # No connection is kept: the server may be restarted between two requests.
        self._client = httpx.Client(
            base_url=server_url(url, "the server's address"),
            headers={b"Authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {},
            timeout=httpx.Timeout(_REPLY_SECONDS, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._model = model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    @property
    def model(self) -> str:
        self._model = self._model or self.first_model()
        return self._model

    def first_model(self) -> str:
        match self._parse("/v1/models", "".join(self._lines("GET", "/v1/models"))):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        raise RefusedError("/v1/models lists no model; name one with --model")

    def post(self, path: str, **body: Any) -> dict[str, Any]:
        return self._parse(path, "".join(self._lines("POST", path, {"model": self.model} | body)))

    def stream(self, path: str, **body: Any) -> Generator[tuple[float, dict[str, Any]], None, None]:
        """Yields each event with its arrival time. Closing the iterator disconnects."""
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}} | body
        for line in self._lines("POST", path, body):
            if line.startswith("data:") and (data := line.removeprefix("data:").strip()) != "[DONE]":
                yield time.perf_counter(), self._parse(path, data)

    def _lines(self, method: str, path: str, body: dict[str, Any] | None = None) -> Iterator[str]:
        import httpx

        try:
            with self._client.stream(method, path, json=body) as response:
                if not response.is_success:
                    response.read()
                    raise RefusedError(
                        f"{path} answered {response.status_code}: {response.text[:300]!r}", response.text
                    )
                # Not iter_lines, which also ends a line at separators that JSON strings may hold, such as U+2028.
                rest = ""
                for text in response.iter_text():
                    *lines, rest = (rest + text).split("\n")
                    yield from lines
                yield rest
        except httpx.HTTPError as error:
            raise CommandError(f"{path} could not be reached: {error}") from error

    @staticmethod
    def _parse(path: str, text: str) -> dict[str, Any]:
        try:
            content = json.loads(text)
        except ValueError:
            content = None
        if not isinstance(content, dict) or content.get("error"):
            raise RefusedError(f"{path} answered {text[:300]!r}", text)
        return content
