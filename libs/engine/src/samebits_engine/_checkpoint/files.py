"""From a hub name or a path to a folder of files."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError

_WANTED = ["*.json", "*.jinja", "*.safetensors"]
_OTHER_FORMS = ["*/*", "consolidated*"]


class CheckpointError(ValueError):
    """A checkpoint cannot be served; the message names the cause."""


class CheckpointUnavailableError(CheckpointError):
    """There is no such folder, and the hub will not give a model of that name."""


def fetch_checkpoint(model: str | os.PathLike[str]) -> Path:
    """The folder itself, or the hub's model of that name, downloaded with a progress bar unless it is cached."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file; name the folder that holds config.json and the .safetensors files")
    try:
        return Path(huggingface_hub.snapshot_download(str(model), allow_patterns=_WANTED, ignore_patterns=_OTHER_FORMS))
    except HFValidationError as error:
        raise CheckpointUnavailableError(f"{model} is neither a folder nor the name of a model on the hub") from error
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise CheckpointUnavailableError(f"{model} is no folder, and the hub will not give it: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content
