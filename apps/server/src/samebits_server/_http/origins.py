"""Decides which web pages may use the server, by the `Origin` header that browsers add to their requests.

A browser sends a page's simple POST to any address without asking, so withholding CORS headers would not stop it:
a foreign origin has to be refused. A request with no `Origin` is no page's POST, and passes.

An origin is not trusted for matching the `Host` header, unless it is an IP address. With DNS rebinding, a page's own
name comes to point at this server, and the two then match.
"""

import ipaddress
import re
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .._errors import ApiError


class OriginMiddleware:
    """Gives CORS to loopback and `allowed` origins, in which `*` stands for any text."""

    def __init__(
        self,
        app: ASGIApp,
        allowed: Sequence[str],
        refuse: Callable[[Request, Exception], Awaitable[Response]],
        *,
        keyed: bool,
    ) -> None:
        self._app, self._refuse, self._keyed = app, refuse, keyed
        self._allowed = [re.compile(".*".join(map(re.escape, origin.split("*")))) for origin in allowed]
        self._with_cors = CORSMiddleware(
            app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"], expose_headers=["retry-after"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = await self._choose(Request(scope)) if scope["type"] == "http" else self._app
        await app(scope, receive, send)

    async def _choose(self, request: Request) -> ASGIApp:
        if (origin := request.headers.get("origin")) is None:
            return self._app
        origin = origin.lower()
        if _is_local(origin, request.headers.get("host", "")) or any(rule.fullmatch(origin) for rule in self._allowed):
            return self._with_cors
        if self._keyed and request.method != "OPTIONS":
            return self._app  # Extensions and desktop apps send an origin but need no CORS, and the key decides.
        message = f"pages from {origin[:100]!a} may not use this server; name the origin in --allowed-origins"
        return await self._refuse(request, ApiError(message, status=403, code="origin_not_allowed"))


def refuse_browsers(request: Request) -> None:
    """For a GET that changes something. Any page can send one with no `Origin`, as the address of an image."""
    headers = request.headers
    if "origin" not in headers and ("sec-fetch-site" in headers or "Mozilla/" in headers.get("user-agent", "")):
        raise ApiError("a browser must call this route with POST", status=403, code="origin_not_allowed")


def _is_local(origin: str, host: str) -> bool:
    """Whether the page comes from the browser's own machine, or from the IP address and port that it calls."""
    try:
        parts = urlsplit(origin)
        name = parts.hostname or ""
        if name == "localhost" or name.endswith(".localhost"):
            return True
        return ipaddress.ip_address(name).is_loopback or parts.netloc == host.lower()
    except ValueError:
        return False
