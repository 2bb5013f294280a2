"""The routes with which a trainer pauses the server and changes what it serves: vLLM's, prime-rl's and SGLang's.

Whoever can call them can stop every reply and have the server read its files, so they need `--allow-weight-updates`.
Only emptying the cache does not. What the engine refuses has changed nothing, and gets a 400.
"""

import functools
from collections.abc import Awaitable, Callable
from typing import Literal, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from samebits_chat_templates import Field
from samebits_engine import CheckpointError, RequestError

from .._errors import UPDATES_DISABLED, ApiError
from .._generation.open_replies import OpenReplies
from .._generation.service import ModelService
from .._http.control import Lane, read_small_body
from .._http.origins import refuse_browsers
from .._http.responses import Json, json_response
from .._limits import NAME_CHARACTERS, WAITING_PAUSES, check_limit

T = TypeVar("T")
_Answer = Callable[[Request], Awaitable[Json]]
_Mode = Literal["abort", "wait", "keep"]

_MODES: tuple[_Mode, ...] = ("abort", "wait", "keep")
_SGLANG_MODES: dict[str, _Mode] = {"abort": "abort", "retract": "keep", "in_place": "keep"}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TRANSFER_ROUTES = (
    *("/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update", "/init_broadcaster"),
    *("/init_weights_update_group", "/update_weights_from_distributed", "/update_weights_from_tensor"),
)
_NO_TRANSFER = (
    "weights cannot be sent over NCCL or in shared memory; save them to a folder and POST /update_weights with "
    "weight_dir, or save an adapter and POST /v1/load_lora_adapter"
)


def control_routes(service: ModelService, replies: OpenReplies) -> list[Route]:
    controls = _Controls(service, replies)
    guarded: dict[str, _Answer] = {
        "/pause": controls.pause,
        "/resume": controls.resume,
        "/abort_requests": controls.abort_requests,
        "/update_weights": controls.update_weights,
        "/update_weight_version": controls.update_weight_version,
        "/v1/load_lora_adapter": controls.load_adapter,
        "/v1/unload_lora_adapter": controls.unload_adapter,
        "/load_lora_adapter": functools.partial(controls.load_adapter, replace=True),  # As prime-rl expects.
        "/unload_lora_adapter": controls.unload_adapter,
        "/pause_generation": controls.pause_generation,
        "/continue_generation": controls.resume,
        "/abort_request": controls.abort_request,
        "/update_weights_from_disk": controls.update_weights_from_disk,
        **dict.fromkeys(_TRANSFER_ROUTES, _refuse_transfer),
    }
    allowed = service.allow_weight_updates
    return [
        *(_route(path, answer if allowed else _refuse_disabled) for path, answer in guarded.items()),
        _route("/reset_prefix_cache", controls.reset_prefix_cache),
        _route("/flush_cache", controls.flush_cache, "GET"),
    ]


def _route(path: str, answer: _Answer, *other_methods: str) -> Route:
    async def endpoint(request: Request) -> Response:
        return json_response(await answer(request))

    route = Route(path, endpoint)
    route.methods = {"POST", *other_methods}  # Starlette would add HEAD to GET, and HEAD must change nothing.
    return route


async def _refuse_disabled(request: Request) -> Json:
    message = "this route pauses the server or changes what it serves; start the server with --allow-weight-updates"
    raise ApiError(message, status=403, code=UPDATES_DISABLED)


async def _refuse_transfer(request: Request) -> Json:
    raise ApiError(_NO_TRANSFER)


class _Controls:
    """Replies have vLLM's `status` and SGLang's `success`."""

    def __init__(self, service: ModelService, replies: OpenReplies) -> None:
        self._service, self._engine, self._live, self._replies = service, service.engine, service.live, replies
        self._loads, self._flushes, self._resumes = Lane("loads"), Lane("flushes"), Lane("calls to resume")
        # A pause that waits for long replies must not hold up one that aborts them.
        self._pauses = Lane("pauses")
        self._waits = Lane("pauses", threads=WAITING_PAUSES, limit=WAITING_PAUSES)

    async def pause(self, request: Request) -> Json:
        query = Field(dict(request.query_params))
        mode = query["mode"].choice(_MODES) if query["mode"].given else "abort"
        waits, clears = _read_boolean(query["wait_for_inflight_requests"]), _read_boolean(query["clear_cache"])
        reply = await self._pause("wait" if waits else mode)
        if clears:
            await self._run(self._flushes, self._flush)
        return reply

    async def pause_generation(self, request: Request) -> Json:
        mode = (await read_small_body(request))["mode"]
        return await self._pause(_SGLANG_MODES[mode.choice([*_SGLANG_MODES])] if mode.given else "abort")

    async def resume(self, request: Request) -> Json:
        await self._run(self._resumes, self._engine.resume)
        return _done("resumed")

    async def abort_requests(self, request: Request) -> Json:
        ids = (await read_small_body(request))["request_ids"].texts()
        return _done("aborted", aborted=self._replies.abort(ids or None))

    async def abort_request(self, request: Request) -> Json:
        body = await read_small_body(request)
        return _done("aborted", aborted=self._replies.abort(None if body["abort_all"].flag() else [body["rid"].name()]))

    async def update_weights(self, request: Request) -> Json:
        body = await read_small_body(request)
        if body["update_info"].given:
            raise ApiError(_NO_TRANSFER)
        return await self._update(body["weight_dir"].name(), _read_version(body["weight_version"]))

    async def update_weights_from_disk(self, request: Request) -> Json:
        body = await read_small_body(request)
        path, version = body["model_path"].name(), _read_version(body["weight_version"])
        if body["load_format"].given:
            body["load_format"].choice(("auto", "safetensors", "gguf"))
        if body["abort_all_requests"].flag():
            self._replies.abort(None)
        return await self._update(path, version) | {"message": "the weights were updated", "num_paused_requests": 0}

    async def update_weight_version(self, request: Request) -> Json:
        field = (await read_small_body(request))["new_version"]
        version = _read_version(field) or field.name()
        await self._run(self._loads, lambda: self._live.set_version(version))
        return _done(new_version=version)

    async def load_adapter(self, request: Request, *, replace: bool = False) -> Json:
        body = await read_small_body(request)
        name, path = body["lora_name"].name(), body["lora_path"].name()
        load = functools.partial(self._live.load_adapter, name, path, replace=body["load_inplace"].flag() or replace)
        return _done(system_fingerprint=await self._run(self._loads, load))

    async def unload_adapter(self, request: Request) -> Json:
        name = (await read_small_body(request))["lora_name"].name()
        await self._run(self._loads, lambda: self._live.unload_adapter(name))
        return _done()

    async def reset_prefix_cache(self, request: Request) -> Json:
        return await self._run(self._flushes, self._flush) | {"success": True}

    async def flush_cache(self, request: Request) -> Json:
        if request.method == "GET":
            refuse_browsers(request)
        return await self._run(self._flushes, self._flush)

    async def _pause(self, mode: _Mode) -> Json:
        await self._run(self._waits if mode == "wait" else self._pauses, lambda: self._engine.pause(mode))
        return _done("paused")

    async def _update(self, path: str, version: str | None) -> Json:
        return _done(system_fingerprint=await self._run(self._loads, lambda: self._live.update_weights(path, version)))

    def _flush(self) -> Json:
        self._service.history.clear()
        self._service.segments.clear()
        self._service.images.cache.clear()
        outcome = self._engine.flush_cache()
        return {"status": "flushed"} | ({} if outcome == "stored" else {"writes_lost": outcome})

    async def _run(self, lane: Lane, operation: Callable[[], T]) -> T:
        try:
            return await lane.run(operation)
        except RequestError:
            raise
        except (CheckpointError, ValueError) as error:
            raise ApiError(f"nothing was changed: {error}") from None
        except RuntimeError as error:
            raise ApiError(str(error), status=503) from None


def _done(status: str = "ok", **fields: object) -> Json:
    return {"status": status, "success": True} | fields


def _read_boolean(field: Field) -> bool:
    """Of a query, where every value is text."""
    if (value := _BOOLEANS.get((field.optional_text() or "false").lower())) is None:
        raise field.mismatch("true or false")
    return value


def _read_version(field: Field) -> str | None:
    version = field.optional_text()
    check_limit(f"the length of {field.path}", len(version or ""), NAME_CHARACTERS, param=field.path)
    return version
