"""Checks requests against the model, before any of them is queued."""

from collections.abc import Collection, Sequence

from .._api.errors import PromptTooLongError, RequestError
from .._api.images import most_tokens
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
    if request.images:
        _check_images(request, config)
    if request.publish and (config.options.store is None or not config.reuses):
        raise RequestError("publish needs an engine with a store and with room for a snapshot")
    if sampling.top_logprobs > vocabulary:
        raise RequestError(f"top_logprobs is {sampling.top_logprobs}, but the vocabulary has {vocabulary} tokens")


def _check_images(request: Request, config: EngineConfig) -> None:
    if (vision := config.info.vision) is None:
        cause = "language_model_only is set" if config.options.language_model_only else "no vision tower is loaded"
        raise RequestError(f"the request has images, but {cause}")
    unit, most, free_from = vision.token_pixels, most_tokens(vision), 0
    for start, image in request.images.items():
        name, tokens = f"the image at position {start}", vision.tokens(image)
        if image.width % unit or image.height % unit or tokens > most:
            raise RequestError(
                f"{name} is {image.width} x {image.height}, but its sides must be multiples of {unit}, and it can "
                f"have at most {most} tokens: resize it to VisionInfo.size_for"
            )
        if start < free_from:
            raise RequestError(f"{name} overlaps the one before it, which ends at {free_from}")
        if request.prompt[start : (free_from := start + tokens)].count(vision.image_token) < tokens:
            raise RequestError(f"{name} needs token {vision.image_token} there {tokens} times in a row")


def _check_tokens(name: str, tokens: Collection[int], config: EngineConfig) -> None:
    if (highest := max(tokens, default=0)) >= config.info.vocabulary:
        raise RequestError(f"{name} holds token {highest}, but the vocabulary has {config.info.vocabulary} tokens")
