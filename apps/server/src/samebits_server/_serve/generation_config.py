"""`--generation-config`: whether the sampling defaults of requests come from the checkpoint."""

import logging
from pathlib import Path
from typing import Any

from samebits_engine import CheckpointError, RequestError, Sampling, read_sampling_defaults

from .._errors import CommandError

_log = logging.getLogger("samebits")


def sampling_defaults(checkpoint: Path, mode: str) -> dict[str, Any]:
    try:
        found = read_sampling_defaults(checkpoint)
        Sampling(**found)
    except (CheckpointError, RequestError) as error:
        if mode == "auto":
            raise CommandError(f"the checkpoint's sampling defaults cannot be used: {error}") from None
        _log.info("Ignoring the checkpoint's sampling defaults, which are not valid: %s", error)
        return {}
    listed = ", ".join(f"{name} {value}" for name, value in found.items())
    if mode == "auto":
        _log.info("Sampling defaults from the checkpoint: %s", listed or "it has none")
        return found
    if found:
        _log.info("Ignoring the checkpoint's sampling defaults; --generation-config auto would set %s", listed)
    return {}
