"""The decode server's side of a handoff. It has its own thread and event loop, so the engine's thread never waits.

A prompt goes to the prefill server with the fewest tokens outstanding. If that one cannot be reached or has other
fingerprints, the next is tried. If one fails after it has started, the decode server does the prefill itself.
"""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Self

import attrs
import httpx

from samebits_engine import Handoff, HandoffError, Image, Published, Request

from .._errors import CommandError
from .._flag_types import server_url
from .protocol import MISMATCH_STATUS, PATH, mismatch, read_response, write_body

_log = logging.getLogger("samebits")

_Identity = Callable[[str | None, bool], Mapping[str, str]]
"""What this server is at the moment, for a request with this adapter, and with or without images."""
_FileOf = Callable[[Image], bytes | None]

_BACKOFF_SECONDS = 10.0
"""A server that has timed out is skipped for this long, so that not every prompt waits for it."""


@attrs.define
class _Peer:
    url: httpx.URL
    outstanding: int = 0
    retry_at: float = 0.0

    def __str__(self) -> str:
        return str(self.url.copy_with(userinfo=b""))


class _NotStartedError(HandoffError):
    """The prefill has not started, so another server may be tried."""


class PrefillClient:
    def __init__(self, urls: Sequence[str], api_key: str | None, timeout: float) -> None:
        self._peers = [_Peer(server_url(url, "--prefill-url", PATH)) for url in urls]
        self._identity: _Identity = lambda adapter, images: {}
        self._file_of: _FileOf = lambda image: None
        # No connection is kept, since a restarted server would fail the first prompt on each old one.
        self._http = httpx.AsyncClient(
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else None,
            timeout=timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="samebits-handoff", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def connect(self, identity: _Identity, file_of: _FileOf) -> None:
        """Raises `CommandError` for an incompatible server. One that is not up yet only causes a warning."""
        self._identity, self._file_of = identity, file_of
        for peer in self._peers:
            asyncio.run_coroutine_threadsafe(self._handshake(peer), self._loop).result()

    def __call__(self, request: Request) -> Future[Published]:
        return asyncio.run_coroutine_threadsafe(self._prefill(request), self._loop)

    async def _close(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._http.aclose()
        await self._loop.shutdown_asyncgens()

    async def _handshake(self, peer: _Peer) -> None:
        try:
            response = await self._http.get(peer.url)
        except httpx.HTTPError as error:
            _log.warning("%s cannot be reached, so prompts are computed here until it can: %r", peer, error)
            return
        match response.status_code, _json(response):
            case 200, {"identity": dict(theirs)}:
                if difference := mismatch(self._identity(None, False), theirs):
                    raise CommandError(f"{peer} cannot prefill for this server: {difference}")
                _log.info("%s has the same fingerprints, and prefills for this server", peer)
            case 401, _:
                raise CommandError(f"{peer} refuses this server's API key; give both the same --api-key")
            case status, _ if status >= 500:
                _log.warning("%s answers %d, so prompts are computed here until it is ready", peer, status)
            case _:
                raise CommandError(f"{peer} is not a prefill server; start it with --role prefill")

    async def _prefill(self, request: Request) -> Published:
        failure = HandoffError(Handoff.TIMEOUT, "every prefill server has timed out within the last seconds")
        for peer in sorted(self._peers, key=lambda peer: peer.outstanding):
            if time.monotonic() < peer.retry_at:
                continue
            peer.outstanding += len(request.prompt)
            try:
                return await self._ask(peer, request)
            except HandoffError as error:
                failure = HandoffError(error.outcome, f"{peer}: {error}")
                if not isinstance(error, _NotStartedError):
                    break
            finally:
                peer.outstanding -= len(request.prompt)
        raise failure

    async def _ask(self, peer: _Peer, request: Request) -> Published:
        identity = self._identity(request.adapter, bool(request.images))
        body = write_body(request, identity, self._file_of)
        headers = {"content-type": "application/json", "content-length": str(sum(map(len, body)))}
        try:
            response = await self._http.post(peer.url, content=_in_turn(body), headers=headers)
        except httpx.TimeoutException as error:
            peer.retry_at = time.monotonic() + _BACKOFF_SECONDS
            kind = _NotStartedError if isinstance(error, httpx.ConnectTimeout) else HandoffError
            raise kind(Handoff.TIMEOUT, f"it was silent for {self._http.timeout.read} s") from None
        except httpx.HTTPError as error:
            kind = _NotStartedError if isinstance(error, httpx.ConnectError) else HandoffError
            raise kind(Handoff.PREFILL_FAILED, repr(error)) from None
        if not response.is_success:
            outcome = Handoff.MISMATCH if response.status_code == MISMATCH_STATUS else Handoff.PREFILL_FAILED
            raise _NotStartedError(outcome, f"it answered {response.status_code}: {_error_message(response)!r}")
        return read_response(_json(response))


async def _in_turn(pieces: Sequence[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece


def _error_message(response: httpx.Response) -> str:
    """A prefill server's own message is kept whole, since it lists every difference. A proxy's error page is cut."""
    match _json(response):
        case {"error": {"message": str(message)}}:
            return message
    return response.text[:1000]


def _json(response: httpx.Response) -> object:
    try:
        return response.json()
    except ValueError:
        return None
