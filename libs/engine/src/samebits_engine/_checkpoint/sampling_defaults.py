"""The sampling parameters that a checkpoint recommends. The engine itself never applies them."""

import contextlib
import os
from pathlib import Path
from typing import Any

from .files import read_json
from .gguf_names import parts_of
from .hashed_file import HashedFile

# The fields of `Sampling`, which `generation_config.json` spells the same way, and their names in a GGUF file.
_GGUF_NAMES = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_NAMES = (*_GGUF_NAMES, "presence_penalty", "frequency_penalty")


def read_sampling_defaults(checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
    """Keyword arguments for `Sampling`, which checks them. `checkpoint` is as `fetch_checkpoint` gives it."""
    path = Path(checkpoint)
    found = _from_gguf(path) if path.is_file() else _from_json(path / "generation_config.json")
    if found.get("top_k") == -1:
        found["top_k"] = 0
    return {name: found[name] for name in _NAMES if found.get(name) is not None}


def _from_json(path: Path) -> dict[str, Any]:
    config = read_json(path) if path.exists() else {}
    return config | {"temperature": 0.0} if config.get("do_sample") is False else config


def _from_gguf(path: Path) -> dict[str, Any]:
    from .gguf.header import read_header  # Importing `gguf` would slow every other start.

    with contextlib.closing(HashedFile(path.with_name(parts_of(path.name)[0]))) as file:
        metadata = read_header(file).metadata
    return {name: metadata.get(f"general.sampling.{key}") for name, key in _GGUF_NAMES.items()}
