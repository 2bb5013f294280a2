"""The dashboard at `/`, and the JSON at `/activity` that it polls.

The page is one static file that holds no data, so it is served without the API key and asks for the key itself.
Its content security policy lets it load nothing, and connect only to this server.
"""

import time
from collections.abc import Sequence
from importlib.resources import files

import attrs
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from .._generation.service import ModelService
from .._http.responses import Json, json_response
from .monitor import RequestMonitor, RequestRecord

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"


def dashboard_routes(service: ModelService, monitor: RequestMonitor) -> list[Route]:
    html = files(__package__).joinpath("dashboard.html").read_bytes()

    async def page(request: Request) -> Response:
        return HTMLResponse(html, headers={"content-security-policy": _POLICY})

    async def activity(request: Request) -> Response:
        response = json_response(_describe(service, monitor.recent))
        response.headers["cache-control"] = "no-store"
        return response

    return [Route("/", page), Route("/activity", activity)]


def _describe(service: ModelService, recent: Sequence[RequestRecord]) -> Json:
    """It holds no text from a client or from the model."""
    stats = service.engine.stats()
    tiers = stats.tiers
    return {
        "model": service.name,
        "system_fingerprint": service.engine.fingerprint,
        "healthy": service.engine.healthy,
        "time": time.time(),
        "running": stats.running,
        "waiting": stats.waiting,
        "generated_tokens": stats.generated_tokens,
        "computed_tokens": stats.computed_tokens,
        "prompt_tokens": stats.prompt_tokens,
        "reused_tokens": sum(stats.reused.values()),
        "pools": {
            "pages": {"used": stats.pages_used, "capacity": stats.pages_total},
            "snapshots": {"used": stats.snapshots_used, "capacity": stats.snapshots_total},
            "host": {"used": tiers.host_used, "capacity": tiers.host_capacity},
            # Only a store has a staging area. Its sizes are None until it has reported them.
            "storage": {"used": tiers.store_used, "capacity": tiers.store_capacity if tiers.staging_capacity else 0},
        },
        "requests": [attrs.asdict(record) for record in reversed(recent)],
    }
