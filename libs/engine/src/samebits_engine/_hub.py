"""From a model's name on the Hugging Face hub, or its path, to a folder of files."""

import logging
import os
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ._checkpoint.files import CheckpointError, CheckpointUnavailableError
from ._models.registry import read_config

_log = logging.getLogger(__name__)

_WANTED = ["*.json", "*.jinja", "*.safetensors"]
_OTHER_FORMATS = ["*/*", "consolidated*"]


def fetch_checkpoint(model: str | os.PathLike[str], *, revision: str | None = None) -> Path:
    """The folder itself, or the hub's model of that name, downloaded with a progress bar unless it is cached.

    `revision` is a branch, tag or commit on the hub. A model that cannot be served is refused before its weights are
    downloaded. If the hub fails, the cached copy is used.
    """
    path, name = Path(os.path.expanduser(model)), str(model)
    if os.path.isdir(path):
        if revision is not None:
            raise CheckpointError(f"{path} is a folder, and only a model on the hub has a revision ({revision!r})")
        return path
    if os.path.exists(path):
        raise CheckpointError(f"{path} is a file; name the folder that holds config.json and the .safetensors files")
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise CheckpointUnavailableError(f"{name} is neither a folder nor the name of a model on the hub") from error
    try:
        return _download(name, revision)
    except CheckpointError:
        raise
    except Exception as error:  # The errors of the hub and of its HTTP client share no other base class.
        cause = _one_line(error)
        if (cached := _cached_copy(name, revision)) is None:
            raise CheckpointUnavailableError(f"{name} is no folder, and the hub will not give it: {cause}") from error
        _log.info("Using the cached copy of %s, because the hub did not give it: %s", name, cause)
        return cached


def _download(name: str, revision: str | None) -> Path:
    """Files are fetched by commit first, so the cache's entry for a branch moves on only once they are all there."""
    commit = huggingface_hub.HfApi().model_info(name, revision=revision).sha
    try:
        config = huggingface_hub.hf_hub_download(name, "config.json", revision=commit)
    except RemoteEntryNotFoundError as error:
        raise CheckpointError(
            f"{name} has no config.json, so it is not a model in the format of transformers"
        ) from error
    read_config(Path(config).parent)
    _snapshot(name, commit)
    return _snapshot(name, revision)


def _cached_copy(name: str, revision: str | None) -> Path | None:
    try:
        folder = _snapshot(name, revision, local_files_only=True)
    except OSError:
        return None
    return folder if any(folder.glob("*.safetensors")) else None  # Loading a tokenizer also leaves a folder.


def _snapshot(name: str, revision: str | None, *, local_files_only: bool = False) -> Path:
    return Path(
        huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=_WANTED,
            ignore_patterns=_OTHER_FORMATS,
            local_files_only=local_files_only,
        )
    )


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
