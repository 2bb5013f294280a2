"""Checks the API key on every route, new ones included, except /health and the dashboard's static page."""

import secrets
from collections.abc import Awaitable, Callable

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .._errors import ApiError

_OPEN = ("/health", "/")


@attrs.frozen
class AuthenticationMiddleware:
    app: ASGIApp
    key: str = attrs.field(repr=False)
    refuse: Callable[[Request, Exception], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and scope["path"] not in _OPEN and not self._has_key(Request(scope)):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            app = await self.refuse(Request(scope), ApiError(message, status=401, code="invalid_api_key"))
            app.headers["www-authenticate"] = "Bearer"
        await app(scope, receive, send)

    def _has_key(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = [request.headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        return any(secrets.compare_digest(key.encode("latin-1"), self.key.encode()) for key in offered)
