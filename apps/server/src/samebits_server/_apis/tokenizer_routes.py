"""The routes that only use the tokenizer and the chat template: vLLM's three, and Anthropic's token count."""

import functools
from collections.abc import Callable

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from samebits_chat_templates import Field, Prompt, from_request

from .._generation.sampling_params import read_max_tokens
from .._generation.service import PROMPT_TOKEN_BYTES, ModelService
from .._http.exchange import Exchanges
from .._http.responses import Json, json_response, lazy_list
from .._http.workers import retain
from .._limits import DETOKENIZED_TOKENS, check_limit
from .unsupported_fields import check_template_fields

_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


def tokenizer_routes(service: ModelService, exchanges: Exchanges) -> list[Route]:
    async def tokenizer_info(request: Request) -> Response:
        return json_response(_describe(service))

    posted = {"/v1/messages/count_tokens": _count_tokens, "/tokenize": _tokenize, "/detokenize": _detokenize}
    routes = [Route(path, _Endpoint(answer, service, exchanges), methods=["POST"]) for path, answer in posted.items()]
    return [*routes, Route("/tokenizer_info", tokenizer_info)]


@attrs.frozen
class _Endpoint:
    answer: Callable[[ModelService, Field], Json]
    service: ModelService
    exchanges: Exchanges

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.exchanges.open(scope, receive, send) as exchange:
            reply = await exchange.prepare(lambda body: self.answer(self.service, body))
            exchange.admit()
            await exchange.while_connected(exchange.send_json(reply))


def _count_tokens(service: ModelService, body: Field) -> Json:
    return {"input_tokens": len(_render(service, body, "messages").token_ids)}


def _tokenize(service: ModelService, body: Field) -> Json:
    spelled = body["return_token_strs"].flag()
    found: Json
    if (text := body["prompt"].optional_text()) is not None:
        found = {"tokens": service.encode([text], body)[0]}
    else:
        prompt = _render(service, body, body["api"].value)
        found = {"tokens": prompt.token_ids, "fork": prompt.fork, "anchors": prompt.anchors}
    retain(len(found["tokens"]) * PROMPT_TOKEN_BYTES)
    return found | {
        "tokens": lazy_list(int, found["tokens"]),
        "count": len(found["tokens"]),
        "max_model_len": service.engine.context_limit,
        "token_strs": lazy_list(service.tokenizer.piece, found["tokens"]) if spelled else None,
        "fingerprint": service.template_fingerprint,
    }


def _render(service: ModelService, body: Field, api: str | None) -> Prompt:
    check_template_fields(body, service.template)
    chat = service.read_chat(body, functools.partial(from_request, api=api))
    return service.render_request(chat, body, read_max_tokens(body, *_OUTPUT_LIMITS))[1]


def _detokenize(service: ModelService, body: Field) -> Json:
    if not body["tokens"].given:
        raise body["tokens"].mismatch("a list of integers")
    tokens = body["tokens"].integers()
    check_limit("the number of tokens", len(tokens), DETOKENIZED_TOKENS, param="tokens")
    service.sampling.check_tokens(body["tokens"], tokens)
    return {"prompt": service.decode([tokens], skip_special=body["skip_special_tokens"].flag())[0]}


def _describe(service: ModelService) -> Json:
    """The keys are those of `tokenizer_config.json`. The class is the one that loads any `tokenizer.json`."""
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
        **service.template.named_tokens,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": service.engine.context_limit,
        "chat_template": service.template.source,
    }
