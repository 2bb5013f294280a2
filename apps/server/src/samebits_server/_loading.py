"""From the flags of `samebits serve` to a loaded model. What a user can mend becomes a `CommandError`."""

import argparse
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from samebits_chat_templates import ChatTemplate, LoadError, RenderOptions
from samebits_engine import CheckpointError, CheckpointUnavailableError, Engine, EngineOptions, fetch_checkpoint

from ._errors import CommandError
from ._serve import DEFAULT_MODEL, FALLBACK_MODEL
from ._service import Service

_log = logging.getLogger("samebits")


@contextlib.contextmanager
def load_service(arguments: argparse.Namespace) -> Iterator[Service]:
    try:
        options = EngineOptions(**_given(arguments, EngineOptions))
        name, folder = _fetch(arguments.model)
        _log.info("Loading %s", name)
        render_options = RenderOptions(**_given(arguments, RenderOptions))
        template = ChatTemplate.load(folder, template=arguments.template, options=render_options)
        engine = Engine(folder, options)
    except (CheckpointError, LoadError, ValueError) as error:
        raise CommandError(str(error)) from None
    with engine:
        yield Service(name, engine, template)


def _fetch(model: str | None) -> tuple[str, Path]:
    if model is not None:
        return model, fetch_checkpoint(model)
    try:
        return DEFAULT_MODEL, fetch_checkpoint(DEFAULT_MODEL)
    except CheckpointUnavailableError as error:
        _log.warning("The default model is not available: %s", error)
        _log.warning(
            "Serving %s instead, a small model that is not a hybrid. Name another with --model.", FALLBACK_MODEL
        )
        return FALLBACK_MODEL, fetch_checkpoint(FALLBACK_MODEL)


def _given(arguments: argparse.Namespace, options: type[attrs.AttrsInstance]) -> dict[str, Any]:
    """The flags that were given, of those that are named after a field of `options`."""
    fields = attrs.fields_dict(options)
    return {name: value for name, value in vars(arguments).items() if name in fields and value is not None}
