"""One GGUF model from a repository on the hub, which usually holds many. Only its own files are downloaded."""

import contextlib
import functools
import logging
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from ._checkpoint import gguf_names
from ._checkpoint.files import CheckpointError
from ._checkpoint.formats import read_checkpoint
from ._models.registry import model_config
from ._vision.reading import check_mmproj, may_have_tower

_log = logging.getLogger(__name__)

_PARTIAL_CONTENT = 206


def download_gguf(
    repository: str, tag: str | None, revision: str | None, commit: str, files: Iterable[str], *, mmproj: bool
) -> Path:
    """The model's first file. `files` are those of the commit that the revision names."""
    files = set(files)
    parts = gguf_names.parts_of(gguf_names.choose(repository, gguf_names.models_among(files), tag))
    if missing := [part for part in parts if part not in files]:
        raise CheckpointError(f"{repository} lacks {missing[0]}, and a split model needs all of its parts")
    _log.info("Using %s from %s", parts[0], repository)
    if not _cached(repository, parts[0], commit):
        from ._checkpoint.gguf.checkpoint import GgufCheckpoint

        open_part = functools.partial(_open_remote, repository, commit)
        model_config(GgufCheckpoint(Path(repository, parts[0]), open_part).config)
    paths = [huggingface_hub.hf_hub_download(repository, part, revision=commit) for part in parts]
    # The cache's entry for a branch moves on only now that every part is there.
    huggingface_hub.hf_hub_download(repository, parts[0], revision=revision)
    if mmproj and (names := gguf_names.projectors_for(parts[0], files)):
        _download_mmproj(repository, commit, Path(paths[0]), names)
    return Path(paths[0])


def _download_mmproj(repository: str, commit: str, model_path: Path, names: Iterable[str]) -> None:
    """The first whose header fits the model. The model is of use without it, so a failure is only logged."""
    from ._checkpoint.gguf.mmproj import Mmproj

    if not may_have_tower(model := read_checkpoint(model_path).config):
        return
    for name in names:
        try:
            cached = _cached(repository, name, commit)
            open_file = functools.partial(_open_remote, repository, commit)
            check_mmproj(model, Mmproj(cached) if cached else Mmproj(Path(repository, name), open_file))
            huggingface_hub.hf_hub_download(repository, name, revision=commit)
        except Exception as error:  # The errors of the hub and of its HTTP client share no other base class.
            _log.warning("The vision tower %s from %s cannot be used: %s", name, repository, error)
            if not isinstance(error, CheckpointError):
                return  # The next is of another type, and a passing failure must not change the model's bits.
        else:
            _log.info("Using %s from %s", name, repository)
            return


def cached_gguf(repository: str, tag: str | None, revision: str | None) -> Path | None:
    """The model that `download_gguf` would choose from those that are cached in full.

    Downloading another model moves the cache's entry for the branch, so without a revision older commits count too.
    """
    cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    whole: dict[str, Path] = {}
    for snapshot in sorted(cache.glob("snapshots/*"), key=lambda each: each.stat().st_mtime_ns):
        for model in gguf_names.models_among(gguf_names.files_in(snapshot)):
            for wanted in [revision] if revision else [snapshot.name, None]:
                if path := _cached(repository, model, wanted):
                    whole[model] = path
    try:
        return whole[gguf_names.choose(repository, gguf_names.models_among(whole), tag)]
    except CheckpointError:
        return None


def _cached(repository: str, model: str, revision: str | None) -> Path | None:
    """Its first file, if all of them are there."""
    parts = gguf_names.parts_of(model)
    paths = [huggingface_hub.try_to_load_from_cache(repository, part, revision=revision) for part in parts]
    return Path(str(paths[0])) if all(isinstance(path, str) for path in paths) else None


def _open_remote(repository: str, commit: str, path: Path) -> contextlib.AbstractContextManager["_RemoteFile"]:
    return contextlib.nullcontext(_RemoteFile(repository, path.relative_to(repository).as_posix(), commit))


class _RemoteFile:
    """Reads with range requests."""

    def __init__(self, repository: str, name: str, commit: str) -> None:
        self.path = Path(repository, name)
        self._url = huggingface_hub.hf_hub_url(repository, name, revision=commit)
        metadata = huggingface_hub.get_hf_file_metadata(self._url)
        if metadata.size is None or metadata.commit_hash is None:  # Such as a network's login page.
            raise OSError(f"the answer for {self.path} is not from the hub")
        self.size = metadata.size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        # Slow to import, and a local model does not need it.
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        headers = build_hf_headers() | {
            "Range": f"bytes={offset}-{offset + len(buffer) - 1}",
            "Accept-Encoding": "identity",
        }
        with huggingface_hub.get_session().stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            hf_raise_for_status(response)
            skip = 0 if response.status_code == _PARTIAL_CONTENT else offset  # A mirror may ignore the range.
            for received in response.iter_bytes():
                piece, skip = received[skip : skip + len(buffer)], max(skip - len(received), 0)
                buffer[: len(piece)] = piece
                if not (buffer := buffer[len(piece) :]):
                    return
        raise OSError(f"the answer for {self.path} was cut short")
