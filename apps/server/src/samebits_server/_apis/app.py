"""The routes and their middleware.

Whatever parses, renders or blocks on the engine runs in a worker thread. Routes that only report need none, so they
never wait.
"""

import time
from collections.abc import Sequence

import attrs
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from .. import _disaggregation
from .._generation.open_replies import OpenReplies
from .._generation.service import ModelService
from .._http.auth import AuthenticationMiddleware
from .._http.exchange import Exchanges
from .._http.origins import OriginMiddleware
from .._http.queue_limit import Budget, QueueLimitMiddleware
from .._http.responses import Json, json_response
from .._limits import QUEUE
from .._observability.dashboard import dashboard_routes
from .._observability.monitor import RequestMonitor
from .anthropic_messages import MessagesHandler
from .control_routes import control_routes
from .endpoint import GenerationEndpoint
from .error_responses import CLIENT_ERRORS, as_api_error, error_response
from .handler import ApiHandler
from .ignored_fields import IgnoredFieldLog
from .info_routes import info_routes
from .openai_chat import ChatCompletionsHandler
from .openai_completions import CompletionsHandler
from .openai_responses import ResponsesHandler
from .render_routes import render_routes
from .sglang_generate import SglangGenerateHandler
from .token_generate import TokenGenerateHandler
from .tokenizer_routes import tokenizer_routes

_TEXT_HANDLERS: dict[str, type[ApiHandler]] = {
    "/v1/completions": CompletionsHandler,
    "/v1/chat/completions": ChatCompletionsHandler,
    "/v1/messages": MessagesHandler,
    "/v1/responses": ResponsesHandler,
}
_HANDLERS = _TEXT_HANDLERS | {"/inference/v1/generate": TokenGenerateHandler, "/generate": SglangGenerateHandler}


def create_app(
    service: ModelService,
    *,
    api_key: str | None = None,
    max_queued: int = QUEUE,
    allowed_origins: Sequence[str] = (),
    ping_seconds: float = 10.0,
) -> ASGIApp:
    monitor, ignored = RequestMonitor(service), IgnoredFieldLog()
    endpoints = _Endpoints(service, monitor, loaded_at=int(time.time()))
    exchanges, replies = Exchanges(service.request_memory), OpenReplies()
    shared = service, exchanges, replies, monitor, ignored, ping_seconds
    controls = control_routes(service, replies)
    routes = [
        *(Route(path, GenerationEndpoint(handler, *shared), methods=["POST"]) for path, handler in _HANDLERS.items()),
        *controls,
        *info_routes(service, monitor.load),
        *render_routes(_TEXT_HANDLERS, service, exchanges),
        *tokenizer_routes(service, exchanges),
        Route("/v1/models", endpoints.models),
        Route("/v1/models/{name:path}", endpoints.model),
        *(Route(path, endpoints.health) for path in ("/health", "/health_generate", "/liveness")),
        Route("/metrics", endpoints.metrics),
        *dashboard_routes(service, monitor),
    ]
    authentication = [Middleware(AuthenticationMiddleware, api_key, endpoints.refuse)] if api_key else []
    if service.role == "prefill":
        prefill = _disaggregation.PrefillRoute(service, exchanges, monitor)
        routes.append(Route(_disaggregation.PATH, prefill, methods=["GET", "POST"]))
    queue_limit = Middleware(
        QueueLimitMiddleware, Budget(max_queued), endpoints.refuse, {each.path for each in controls}
    )
    app = Starlette(
        routes=routes,
        middleware=[*authentication, queue_limit],
        exception_handlers=dict.fromkeys((*CLIENT_ERRORS, Exception), endpoints.refuse),
    )
    # Around the whole application, so that a page can read the replies to internal errors too.
    return OriginMiddleware(app, allowed_origins, endpoints.refuse, keyed=bool(api_key))


@attrs.frozen
class _Endpoints:
    """The list of models, health, metrics and refusals."""

    service: ModelService
    monitor: RequestMonitor
    loaded_at: int

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [*self._models().values()]})

    async def model(self, request: Request) -> Response:
        name, models = request.path_params["name"], self._models()
        self.service.live.adapter_for(name, self.service.names)  # Refuses one that was unloaded.
        return json_response(models.get(name, models[self.service.name]))

    async def health(self, request: Request) -> Response:
        healthy = self.service.engine.healthy
        return json_response({"status": "ok" if healthy else "unhealthy"}, 200 if healthy else 503)

    async def metrics(self, request: Request) -> Response:
        return Response(self.monitor.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, cause: Exception) -> Response:
        path, error = request.scope["path"], as_api_error(cause)
        self.monitor.refused(path, error)
        response = error_response(path, error)
        if isinstance(cause, HTTPException):
            response.headers.update(cause.headers or {})
        return response

    def _models(self) -> dict[str, Json]:
        service = self.service
        models = {name: self._model(name, service.engine.fingerprint) for name in service.names}
        for name, fingerprint in service.engine.adapters.items():
            models[name] = self._model(name, fingerprint) | {"parent": service.name}
        return models

    def _model(self, name: str, fingerprint: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self.loaded_at,
            "owned_by": "samebits",
            "max_model_len": self.service.engine.context_limit,
            "system_fingerprint": fingerprint,
        }
