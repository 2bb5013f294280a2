"""From a model's name on the Hugging Face hub, or its path, to a folder of files or a GGUF file."""

import logging
import os
from pathlib import Path

import huggingface_hub

from ._checkpoint import gguf_names
from ._checkpoint.files import CheckpointError, CheckpointUnavailableError
from ._hub_gguf import cached_gguf, download_gguf
from ._models.registry import read_config

_log = logging.getLogger(__name__)

_WANTED = ["*.json", "*.jinja", "*.safetensors"]
_OTHER_FORMATS = ["*/*", "consolidated*"]


def fetch_checkpoint(model: str | os.PathLike[str], *, revision: str | None = None, mmproj: bool = False) -> Path:
    """The model's folder or its first GGUF file. One on the hub is downloaded with a progress bar unless it is cached.

    `REPOSITORY:TAG` chooses among GGUF files, as in `someone/model-GGUF:Q4_K_M`. `revision` is a branch, tag or commit
    on the hub. A model that cannot be served is refused before its weights are downloaded. If the hub fails, the cached
    copy is used. With `mmproj`, a GGUF model's vision tower is downloaded too, and then lies beside it.
    """
    path, name = Path(os.path.expanduser(model)), str(model)
    if os.path.exists(path):
        if revision is not None:
            kind = "folder" if os.path.isdir(path) else "file"
            raise CheckpointError(f"{path} is a {kind}, and only a model on the hub has a revision ({revision!r})")
        return _in_folder(path) if os.path.isdir(path) else _first_part(path)
    repository, _, given = name.partition(":")
    tag = None if given in ("", "latest") else given
    if repository.lower().endswith(".gguf") and (os.path.isdir(path.parent) or repository.count("/") != 1):
        _refuse_unreachable(path)
        raise CheckpointUnavailableError(f"there is no file {name}; a model on the hub is named as REPOSITORY:TAG")
    # The hub's submodules are slow to import, and a local model needs none.
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        _refuse_unreachable(path)
        raise CheckpointUnavailableError(f"{name} is neither a folder nor the name of a model on the hub") from error
    try:
        return _download(repository, tag, revision, mmproj)
    except CheckpointError:
        raise
    except Exception as error:  # The errors of the hub and of its HTTP client share no other base class.
        cause = _one_line(error)
        cached = (None if tag else _cached_copy(repository, revision)) or cached_gguf(repository, tag, revision)
        if cached is None:
            raise CheckpointUnavailableError(f"{name} is no folder, and the hub will not give it: {cause}") from error
        _log.info("Using the cached copy of %s, because the hub did not give it: %s", name, cause)
        return cached


def _refuse_unreachable(path: Path) -> None:
    """Tell a path that may well be there, such as one in another user's folder, from one that is not."""
    try:
        path.stat()
    except (OSError, ValueError) as error:
        if isinstance(error, PermissionError):
            raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
        if os.path.islink(path):  # noqa: PTH114 - `is_symlink` can raise.
            raise CheckpointError(f"{path} is a link to {path.readlink()}, which is missing") from error


def _first_part(path: Path) -> Path:
    if not gguf_names.is_gguf(path):
        raise CheckpointError(
            f"{path} is a file, but not GGUF; name the folder that holds config.json and the .safetensors files"
        )
    parts = [path.with_name(name) for name in gguf_names.parts_of(path.name)]
    if missing := next((part for part in parts if not part.exists()), None):
        raise CheckpointError(f"{missing} is missing, and a split model needs all of its parts in one folder")
    from ._checkpoint.gguf.checkpoint import check_start

    check_start(parts[0])  # Otherwise a caller that loads the tokenizer first would report only a symptom.
    return parts[0]


def _in_folder(folder: Path) -> Path:
    """The folder itself, unless it holds GGUF files instead of safetensors."""
    if any(folder.glob("*.safetensors*")) or not (models := gguf_names.models_among(gguf_names.files_in(folder))):
        return folder
    if len(models) > 1:
        raise CheckpointError(f"{folder} holds {len(models)} GGUF models; name one of them: {', '.join(models)}")
    return _first_part(folder / models[0])


def _download(name: str, tag: str | None, revision: str | None, mmproj: bool) -> Path:
    """Files are fetched by commit first, so the cache's entry for a branch moves on only once they are all there."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    info = huggingface_hub.HfApi().model_info(name, revision=revision)
    commit, files = str(info.sha), [file.rfilename for file in info.siblings or ()]
    has_safetensors = "config.json" in files and any(file.endswith(".safetensors") for file in files if "/" not in file)
    if tag or (not has_safetensors and gguf_names.models_among(files)):
        return download_gguf(name, tag, revision, commit, files, mmproj=mmproj)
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
