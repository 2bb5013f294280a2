"""Loads the model that the flags of `samebits serve` describe. Errors that a user can fix become `CommandError`."""

import argparse
import contextlib
import functools
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

from samebits_chat_templates import ChatTemplate, LoadError, RenderOptions
from samebits_engine import (
    CheckpointError,
    CheckpointUnavailableError,
    Engine,
    EngineOptions,
    RankError,
    SelfTestError,
    TierOptions,
    fetch_checkpoint,
    follow_leader,
)

from .._disaggregation import identity_of
from .._errors import ApiError, CommandError
from .._generation.constraints import TokenIndex
from .._generation.sampling_params import SamplingReader
from .._generation.service import ModelService
from .._images import ImageOptions
from .flags import DEFAULT_MODEL, FALLBACK_MODEL
from .generation_config import sampling_defaults

_log = logging.getLogger("samebits")


@contextlib.contextmanager
def load_service(arguments: argparse.Namespace) -> Iterator[ModelService]:
    with contextlib.ExitStack() as stack:
        try:
            service = _load(arguments, stack)
        except (CheckpointError, LoadError, RankError, SelfTestError, ValueError) as error:
            raise CommandError(str(error)) from None
        yield service


def _load(arguments: argparse.Namespace, stack: contextlib.ExitStack) -> ModelService:
    tiers = TierOptions(**_given(arguments, TierOptions))
    # The engine is given the folder that `_fetch` downloads, and a folder has no revision.
    options = attrs.evolve(EngineOptions(tiers=tiers, **_given(arguments, EngineOptions)), revision=None)
    prefiller = None
    if arguments.prefill_url:
        from .._disaggregation.client import PrefillClient  # Only it needs httpx, which is slow to import.

        prefiller = PrefillClient(arguments.prefill_url, arguments.api_key, arguments.prefill_timeout)
        stack.enter_context(prefiller)  # Before the engine, so that it is closed after it.
    needs_mmproj = not options.language_model_only and options.mmproj is None
    name, folder = _fetch(arguments.model, arguments.revision, mmproj=needs_mmproj)
    _log.info("Loading %s", name)
    render_options = RenderOptions(**_given(arguments, RenderOptions))
    # Before the engine, so that a bad template or tokenizer is reported without waiting for the weights to load.
    template = ChatTemplate.load(folder, template=arguments.template, options=render_options)
    names = arguments.served_model_name or [name]
    defaults = sampling_defaults(folder, arguments.generation_config)
    # Indexing holds the GIL, so it must end before any stream starts. Most of loading the weights leaves the GIL free.
    with ThreadPoolExecutor(1) as background:
        index = background.submit(TokenIndex, template)
        engine = stack.enter_context(Engine(folder, options))
    max_logprobs = engine.vocabulary if arguments.max_logprobs == -1 else arguments.max_logprobs
    sampling = SamplingReader(engine.vocabulary, defaults, max_logprobs, arguments.logprobs_mode)
    service = ModelService(
        names,
        engine,
        template,
        sampling,
        role=arguments.role,
        index=index.result(),
        request_memory=arguments.request_memory,
        max_reply_tokens=arguments.max_reply_tokens,
        allow_weight_updates=arguments.allow_weight_updates,
        image_options=ImageOptions(**_given(arguments, ImageOptions)),
    )
    for adapter, path in arguments.lora_modules:
        try:
            service.live.load_adapter(adapter, path)
        except (ApiError, CheckpointError, ValueError) as error:
            raise CommandError(f"--lora-modules {adapter}: {error}") from None
    if prefiller is not None:
        service.engine.use_prefiller(prefiller, arguments.prefill_threshold)
        prefiller.connect(functools.partial(identity_of, service), service.images.file_of)
    return service


def follow_service(arguments: argparse.Namespace) -> None:
    model, revision = arguments.model, arguments.revision
    if model is None:
        model, revision = _DefaultModel(revision), None
    try:
        follow_leader(model, revision=revision, rank_timeout=arguments.rank_timeout)
    except (CheckpointError, RankError, ValueError) as error:
        raise CommandError(str(error)) from None


@attrs.frozen
class _DefaultModel:
    """A path that is downloaded when it is first used. A follower joins rank 0 meanwhile, which would not wait long."""

    revision: str | None

    @functools.cached_property
    def _folder(self) -> Path:
        return _fetch(None, self.revision)[1]

    def __fspath__(self) -> str:
        return str(self._folder)


def _fetch(model: str | None, revision: str | None, *, mmproj: bool = False) -> tuple[str, Path]:
    """The model's name and folder. Only the default model falls back to another, and not if a revision pins it."""
    if model is not None or revision is not None:
        name = DEFAULT_MODEL if model is None else model
        return name, fetch_checkpoint(name, revision=revision, mmproj=mmproj)
    try:
        return DEFAULT_MODEL, fetch_checkpoint(DEFAULT_MODEL)
    except CheckpointUnavailableError as error:
        _log.warning("The default model is not available: %s", error)
        _log.warning("Serving %s instead, which is small and not a hybrid. Give a MODEL to choose.", FALLBACK_MODEL)
        return FALLBACK_MODEL, fetch_checkpoint(FALLBACK_MODEL)


def _given(arguments: argparse.Namespace, options: type[attrs.AttrsInstance]) -> dict[str, Any]:
    """The flags that were given and are named after a field of `options`."""
    fields = attrs.fields_dict(options)
    return {name: value for name, value in vars(arguments).items() if name in fields and value is not None}
