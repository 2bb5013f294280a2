"""vLLM's render routes: a request of a generating API, turned into the request for /inference/v1/generate.

Routers read its token ids to find the replica that has the prefix. The API's own handler parses the request, so the ids
and the refusals are those of generation. Nothing reaches the engine, and the history of chats is only read.

The result never asks for less than the request did in silence. /inference/v1/generate refuses what it cannot do: the
`features` of a prompt with images, and the `chat_constraints` of a chat that has a grammar or a thinking budget.
"""

from collections.abc import Mapping

import attrs
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from samebits_chat_templates import Field
from samebits_engine import Request

from .._generation.constraints import read_output_format
from .._generation.sampling_params import seed_field
from .._generation.service import ModelService
from .._http.exchange import Exchange, Exchanges
from .._http.responses import Encoded, Json, json_response, lazy_list, to_json
from .._http.workers import retain
from .._limits import ECHOED_BYTES, check_limit
from .handler import ApiHandler

_COPIED_PARAMETERS = (
    *("n", "temperature", "top_p", "top_k", "min_p", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def render_routes(handlers: Mapping[str, type[ApiHandler]], service: ModelService, exchanges: Exchanges) -> list[Route]:
    """`handlers` has the handler of each generating route that is to get a render route."""

    async def fingerprint(request: HttpRequest) -> Response:
        return json_response({"render_fingerprint": service.render_fingerprint, "manifest": service.render_settings})

    routes = [
        Route(f"{path}/render", _RenderEndpoint(handler, service, exchanges), methods=["POST"])
        for path, handler in handlers.items()
    ]
    return [*routes, Route("/inference/v1/render_fingerprint", fingerprint)]


@attrs.frozen
class _RenderEndpoint:
    handler_type: type[ApiHandler]
    service: ModelService
    exchanges: Exchanges

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.exchanges.open(scope, receive, send) as exchange:
            reply = await exchange.prepare(lambda body: self._render(body, exchange))
            exchange.admit()
            await exchange.while_connected(exchange.send_json(reply))

    def _render(self, body: Field, exchange: Exchange) -> object:
        """A chat gives one request, and completions a list with one for each prompt."""
        handler = self.handler_type(self.service, body)
        handler.check_reply_size(exchange.memory)
        requests, is_chat = handler.request.engine_requests, handler.request.conversation is not None
        shared, seeded = _shared_parameters(handler, body), seed_field(body).given
        size = sum(len(value.text) for value in shared.values())
        check_limit("the size of the parameters of all prompts, in bytes,", size * len(requests), ECHOED_BYTES)
        retain(size)
        fields: Json = {"model": handler.model, "stream": handler.streamed, "return_token_ids": handler.wants_token_ids}
        if is_chat and requests[0].constraint is not None:
            fields["chat_constraints"] = True

        def rendered(index: int) -> Json:
            request = requests[index]
            return fields | {
                "request_id": handler.id if len(requests) == 1 else f"{handler.id}-{index}",
                "token_ids": lazy_list(int, request.prompt),
                "features": self._features(request),
                "sampling_params": shared | self._own_parameters(request, seeded=seeded),
                "cache_salt": request.cache_salt or None,
                "priority": request.priority,
            }

        return rendered(0) if is_chat else lazy_list(rendered, range(len(requests)), batch=1)

    def _own_parameters(self, request: Request, *, seeded: bool) -> Json:
        """A seed that the server drew is left out, so that sending the result twice samples twice."""
        sampling, room = request.sampling, self.service.engine.context_limit - len(request.prompt)
        return {
            "max_tokens": room if sampling.max_tokens is None else min(sampling.max_tokens, room),
            "min_tokens": min(sampling.min_tokens, room),
            "seed": sampling.seed if seeded else None,
        }

    def _features(self, request: Request) -> Json | None:
        """All images have the same placeholders, so this tells a router that the ids do not identify the prompt."""
        if not request.images or (vision := self.service.engine.vision) is None:
            return None
        places = [{"offset": position, "length": vision.tokens(image)} for position, image in request.images.items()]
        hashes = [image.digest.hex() for image in request.images.values()]
        return {"mm_hashes": {"image": hashes}, "mm_placeholders": {"image": places}}


def _shared_parameters(handler: ApiHandler, body: Field) -> dict[str, Encoded]:
    """They can be large, so they are encoded once, and in the worker thread."""
    request, sampling = handler.request, handler.request.sampling
    prompt_logprobs = handler.logprobs.prompt_alternatives
    if prompt_logprobs is None and request.engine_requests[0].score_prompt:  # `echo` with `logprobs`.
        prompt_logprobs = handler.logprobs.alternatives
    parameters = {name: getattr(sampling, name) for name in _COPIED_PARAMETERS} | {
        "logit_bias": dict(sampling.logit_bias) or None,
        "allowed_token_ids": sampling.allowed_token_ids and sorted(sampling.allowed_token_ids),
        "bad_words": body["bad_words"].texts(),
        "structured_outputs": None if request.conversation else _structured_outputs(body),
        "stop": request.stop,
        "stop_token_ids": sorted(sampling.stop_token_ids),
        "include_stop_str_in_output": request.include_stop,
        "skip_special_tokens": request.skip_special,
        "logprobs": handler.logprobs.alternatives if handler.wants_logprobs else None,
        "prompt_logprobs": prompt_logprobs,
    }
    return {name: Encoded(to_json(value)) for name, value in parameters.items()}


def _structured_outputs(body: Field) -> Json | None:
    """Every spelling of an output format becomes this one."""
    if (output := read_output_format(body, None)) is None:
        return None
    patterns = body["guided_whitespace_pattern"], body["structured_outputs"]["whitespace_pattern"]
    return {
        output.kind: output.value,
        "whitespace_pattern": next((each.value for each in patterns if each.given), None),
    }
