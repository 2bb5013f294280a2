"""The errors of loading a checkpoint, and reading its JSON files."""

import contextlib
import json
from pathlib import Path
from typing import Any


class CheckpointError(ValueError):
    """A checkpoint cannot be served; the message names the cause."""


class CheckpointUnavailableError(CheckpointError):
    """There is no such folder, and the hub will not give a model of that name."""


def refuse_special_file(path: Path) -> None:
    """Opening a pipe, or reading a device, may never end."""
    with contextlib.suppress(OSError):  # Whoever reads it says why it cannot be read.
        if path.exists() and not path.is_file():
            raise CheckpointError(f"{path} cannot be read: it is not a regular file")


def read_json(path: Path) -> dict[str, Any]:
    refuse_special_file(path)
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content
