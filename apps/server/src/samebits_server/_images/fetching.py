"""Downloads images, over HTTP or HTTPS and only from the hosts that the operator has allowed.

Every redirect is checked like the URL itself. No proxy is used, and nothing is kept between requests: a URL can give
another image tomorrow. Errors name a host but no URL, which may hold a password or a signature.
"""

import asyncio
from collections.abc import Collection, Sequence

import httpx

from samebits_chat_templates import ChatError, ImagePart

from .. import __version__
from .._http.memory import Holding
from .._limits import FETCH_REDIRECTS, FETCH_SECONDS, FETCHED_BYTES
from .sources import check_size

_CONNECTIONS = 8
# A compressed reply could unpack to far more than its limit, and images are compressed already.
_HEADERS = {"accept-encoding": "identity", "user-agent": f"samebits/{__version__}"}


class Fetcher:
    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = frozenset(hosts)
        self._tls = httpx.create_ssl_context()  # Once, since loading the certificates would stall the event loop.

    async def fetch(self, parts: Sequence[ImagePart], memory: Holding) -> dict[str, bytes]:
        """The file at each URL. Nothing is asked for unless all are allowed."""
        first_uses = {part.data: part for part in reversed(parts)}
        urls = {part: self._allowed(part.data.strip(), part) for part in reversed(first_uses.values())}
        deadline, budget = asyncio.get_running_loop().time() + FETCH_SECONDS, _Budget(memory)
        limits = httpx.Limits(max_connections=_CONNECTIONS)
        client = httpx.AsyncClient(headers=_HEADERS, verify=self._tls, limits=limits, timeout=None, trust_env=False)
        try:
            async with client, asyncio.TaskGroup() as tasks:
                files = {
                    part.data: tasks.create_task(self._fetch_one(client, url, part, deadline, budget))
                    for part, url in urls.items()
                }
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return {url: file.result() for url, file in files.items()}

    def allows(self, part: ImagePart) -> bool:
        try:
            self._allowed(part.data.strip(), part)
        except ChatError:
            return False
        return True

    def _allowed(self, text: str | httpx.URL, part: ImagePart) -> httpx.URL:
        try:
            url = httpx.URL(text)
        except (httpx.InvalidURL, ValueError):
            raise _not_fetched("its URL is not valid", part) from None
        if url.scheme not in ("http", "https") or (url.port or 0) not in range(2**16):
            raise _not_fetched("its URL is not one of http or https", part)
        if (host := url.raw_host.decode()) not in self._hosts:
            raise _not_fetched(f"--allowed-media-domains does not name the host {host!a}", part)
        return url

    async def _fetch_one(
        self, client: httpx.AsyncClient, url: httpx.URL, part: ImagePart, deadline: float, budget: "_Budget"
    ) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                for _ in range(FETCH_REDIRECTS + 1):
                    async with client.stream("GET", url) as response:
                        if response.next_request is None:
                            return await _read(response, part, budget)
                        url = self._allowed(response.next_request.url, part)
        except TimeoutError:
            raise _not_fetched(f"the request's images took more than {FETCH_SECONDS:g} s", part) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise _not_fetched(f"the connection failed ({type(error).__name__}: {error})", part) from None
        raise _not_fetched(f"it was redirected more than {FETCH_REDIRECTS} times", part)


class _Budget:
    """What all downloads of one request may take."""

    def __init__(self, memory: Holding) -> None:
        self._memory, self._size = memory, 0

    def take(self, size: int, part: ImagePart) -> None:
        self._size += size
        if self._size > FETCHED_BYTES:
            raise _not_fetched(f"the request's images are larger than {FETCHED_BYTES} bytes together", part)
        self._memory.grow(size, large=True)


async def _read(response: httpx.Response, part: ImagePart, budget: _Budget) -> bytes:
    if not response.is_success:
        raise _not_fetched(f"its host answered {response.status_code}", part)
    check_size(int(response.headers.get("content-length", 0)), part)
    file = bytearray()
    async for chunk in response.aiter_raw():
        check_size(len(file) + len(chunk), part)
        budget.take(len(chunk), part)
        file += chunk
    return bytes(file)


def _not_fetched(cause: str, part: ImagePart) -> ChatError:
    return ChatError(f"the image was not fetched: {cause}", part.source)
