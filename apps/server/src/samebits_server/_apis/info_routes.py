"""The routes with which trainers and routers ask what they are talking to, and how busy it is. None changes anything.

The keys are those of vLLM and SGLang, and the values are true of this server. Above all the version is its own, so a
client that compares it with a version of vLLM takes this for a server without the newest features.
"""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .. import __version__
from .._generation.service import ModelService
from .._http.responses import Json, json_response
from .._observability.load import Load

_IDENTITY = {"server": "samebits", "version": __version__}


def info_routes(service: ModelService, load: Load) -> list[Route]:
    def route(path: str, describe: Callable[[ModelService], Json]) -> Route:
        async def endpoint(request: Request) -> Response:
            return json_response(describe(service))

        return Route(path, endpoint)

    return [
        route("/version", lambda _: _IDENTITY),
        route("/is_paused", lambda service: {"is_paused": service.engine.paused}),
        route("/get_world_size", lambda service: {"world_size": service.engine.options.ranks}),
        route("/load", lambda _: {"server_load": load.requests}),
        route("/get_load", lambda service: {"load": sum(_choices(service, load).values())}),
        route("/v1/loads", lambda service: {"loads": [{"dp_rank": 0} | _choices(service, load)]}),
        *(route(path, _server_info) for path in ("/server_info", "/get_server_info")),
        *(route(path, _weights) for path in ("/get_weight_version", "/weight_info", "/model_info", "/get_model_info")),
    ]


def _weights(service: ModelService) -> Json:
    fingerprint = service.engine.fingerprint
    return {
        "model_path": service.name,
        "is_generation": True,
        "has_image_understanding": service.engine.vision is not None,
        "weight_version": service.live.version_of(fingerprint),
        "system_fingerprint": fingerprint,
    }


def _choices(service: ModelService, load: Load) -> dict[str, int]:
    stats = service.engine.stats()
    return {"num_running_reqs": stats.running, "num_waiting_reqs": load.waiting(stats)}


def _server_info(service: ModelService) -> Json:
    engine, options = service.engine, service.engine.options
    vllm = {
        "model_config": {
            "model": service.name,
            "dtype": "torch.bfloat16",  # Of the products with float weights, whatever the checkpoint holds.
            "max_model_len": engine.context_limit,
            "max_logprobs": service.sampling.max_logprobs,
            "logprobs_mode": service.sampling.logprobs_mode,
            "return_sampling_mask": False,
        },
        "lora_config": {"max_loras": options.max_loras, "max_lora_rank": options.max_lora_rank},
        "parallel_config": {
            "data_parallel_size": 1,
            "tensor_parallel_size": options.tensor_parallel,
            "pipeline_parallel_size": options.pipeline_parallel,
            "decode_context_parallel_size": options.decode_context_parallel,
            "world_size": options.ranks,
        },
        "weight_transfer_config": None,
    }
    sglang = {
        "served_model_name": service.name,
        "context_length": engine.context_limit,
        "tp_size": options.tensor_parallel,
        "pp_size": options.pipeline_parallel,
        "dp_size": 1,
        "enable_memory_saver": False,
    }
    own = {"allow_weight_updates": service.allow_weight_updates, "vllm_config": vllm}
    return _IDENTITY | _weights(service) | sglang | own
