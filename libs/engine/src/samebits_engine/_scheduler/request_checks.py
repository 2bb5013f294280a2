"""Checks requests against the model, before any of them is queued."""

from collections.abc import Collection, Sequence

from .._api.errors import PromptTooLongError, RequestError
from .._api.requests import Request
from .._config import EngineConfig
from .token_masks import TokenMasks


def check_requests(requests: Sequence[Request], config: EngineConfig) -> list[TokenMasks]:
    """The token masks of each request. Raises `RequestError` if the model cannot serve one of them."""
    if not isinstance(requests, Sequence) or not all(isinstance(request, Request) for request in requests):
        raise RequestError("requests must be a list of Request objects")
    for request in requests:
        _check(request, config)
    samplings = {id(request.sampling): request.sampling for request in requests}
    # Samplings share their large collections, so each of those is read once.
    for name in ("logit_bias", "stop_token_ids"):
        for tokens in {id(getattr(each, name)): getattr(each, name) for each in samplings.values()}.values():
            _check_tokens(name, tokens, config)
    alike = {TokenMasks.key(sampling): sampling for sampling in samplings.values()}
    built = {key: TokenMasks(sampling, config.info) for key, sampling in alike.items()}
    masks = {key: built[TokenMasks.key(sampling)].shared_with(sampling) for key, sampling in samplings.items()}
    return [masks[id(request.sampling)] for request in requests]


def _check(request: Request, config: EngineConfig) -> None:
    sampling, vocabulary = request.sampling, config.info.vocabulary
    if len(request.prompt) + (sampling.max_tokens != 0) > config.context_limit:
        raise PromptTooLongError(len(request.prompt), config.context_limit)
    _check_tokens("the prompt", request.prompt, config)
    if request.publish and (config.options.store is None or not config.reuses):
        raise RequestError("publish needs an engine with a store and with room for a snapshot")
    if sampling.top_logprobs > vocabulary:
        raise RequestError(f"top_logprobs is {sampling.top_logprobs}, but the vocabulary has {vocabulary} tokens")


def _check_tokens(name: str, tokens: Collection[int], config: EngineConfig) -> None:
    if (highest := max(tokens, default=0)) >= config.info.vocabulary:
        raise RequestError(f"{name} holds token {highest}, but the vocabulary has {config.info.vocabulary} tokens")
