"""The dashboard at `/`, and the JSON at `/activity` that it polls.

The files in `page/` are joined into one static document. It holds no data, so it is served without the API key and
asks for the key itself. Its content security policy lets it run only its own script, load nothing, and connect only to
this server. `/activity` holds no text from a client or from the model, and no credential. The only
names in it are those of the model and its adapters, which their operator has chosen.
"""

import base64
import hashlib
import json
import time
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from samebits_engine import Stats

from .._generation.service import ModelService
from .._http.responses import Json, json_response
from .engine_metrics import PAGE_TOKENS, kind_of_store
from .monitor import RequestMonitor

_SCRIPTS = ("format.js", "advice.js", "words.js", "report.js", "requests.js", "overview.js", "main.js")
"""They become one module, in this order, so each can use what the earlier ones define."""


def dashboard_routes(service: ModelService, monitor: RequestMonitor) -> list[Route]:
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    html = _read("index.html").replace("<style></style>", f"<style>{style}</style>")
    html = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    sources = f"script-src {_hash_source(script)}; style-src {_hash_source(style)}; connect-src 'self'; img-src data:"

    async def page(request: Request) -> Response:
        return HTMLResponse(html, headers={"content-security-policy": f"default-src 'none'; {sources}"})

    async def activity(request: Request) -> Response:
        response = json_response(_describe(service) | monitor.activity.describe())
        response.headers["cache-control"] = "no-store"
        return response

    return [Route("/", page), Route("/activity", activity)]


def _read(name: str) -> str:
    return files(__package__).joinpath("page", name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _describe(service: ModelService) -> Json:
    stats = service.engine.stats()
    tiers = stats.tiers
    return {
        "model": service.name,
        "system_fingerprint": service.engine.fingerprint,
        "healthy": service.engine.healthy,
        "paused": service.engine.paused,
        "weight_updates": stats.weight_updates,
        "adapters": dict(service.engine.adapters),
        "time": time.time(),
        "running": stats.running,
        "waiting": stats.waiting,
        "preemptions": stats.preemptions,
        "preempted_tokens": stats.preempted_tokens,
        "generated_tokens": stats.generated_tokens,
        "computed_tokens": stats.computed_tokens,
        "prompt_tokens": stats.prompt_tokens,
        "reused_tokens": sum(stats.reused.values()),
        "pools": {
            "pages": {"used": stats.pages_used, "capacity": stats.pages_total},
            "snapshots": {"used": stats.snapshots_used, "capacity": stats.snapshots_total},
            "host": {"used": tiers.host_used, "capacity": tiers.host_capacity},
            # Only a store has a staging area. Its sizes are None unless it reports them.
            "storage": {"used": tiers.store_used, "capacity": tiers.store_capacity if tiers.staging_capacity else 0},
        },
        "store": {
            "error": tiers.store_error,
            "lost_blocks": tiers.lost_blocks,
            "unwritten_blocks": tiers.unwritten_blocks,
            "writes": dict(tiers.writes),
        },
        "settings": _settings(service, stats),
    }


def _settings(service: ModelService, stats: Stats) -> Json:
    """What the page's advice depends on. A value that a flag sets has the flag's name."""
    options = service.engine.options
    store = kind_of_store(options)
    return {
        "role": service.role,
        "context_limit": service.engine.context_limit,
        "recurrent": any(json.loads(service.engine.numerics["config.recurrent"])),
        "chat": service.template.source is not None,
        "page_tokens": PAGE_TOKENS,
        "prefix_cache": options.prefix_cache,
        "kv_tokens": stats.pages_total * PAGE_TOKENS,
        "snapshots": stats.snapshots_total,
        "max_running": options.max_running,
        "max_model_len": options.max_model_len,
        "fork_token": options.fork_token,
        "host_cache": stats.tiers.host_capacity,
        "store": store,
        "store_size": options.store_size or (stats.tiers.store_capacity if store == "folder" else None),
        "staging": stats.tiers.staging_capacity,
        "write_timeout": options.tiers.write_timeout,
        "prefetch_threshold": options.tiers.prefetch_threshold,
        "prefetch_rate": options.tiers.prefetch_rate,
        "prefetch_timeout": options.tiers.prefetch_timeout,
    }
