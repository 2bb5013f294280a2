"""Finds a model's folder or GGUF file, and reads text and JSON files. Every failure is a `LoadError` of one line.

From the hub, only the tokenizer, the template and `config.json` are downloaded. Whatever the hub's error, the cached
copy is used if there is one.
"""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from .._errors import LoadError

_HUB_NAME = r"\w[\w.-]*/[\w.-]+"
_NEEDED = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
]


def gguf_file(model: str | Path) -> Path | None:
    """The file that `model` names, if it is one or can only be meant as one."""
    path = Path(os.path.expanduser(model))
    may_be_on_hub = re.fullmatch(_HUB_NAME, str(model)) and not os.path.isdir(path.parent)
    is_missing = path.suffix.lower() == ".gguf" and not os.path.isdir(path) and not may_be_on_hub
    return path if is_missing or os.path.isfile(path) else None  # noqa: PTH113 - `is_file` can raise.


def model_folder(model: str | Path, revision: str | None) -> Path:
    if os.path.isdir(folder := Path(os.path.expanduser(model))):
        return folder
    if re.fullmatch(rf"{_HUB_NAME}:[\w.-]+", str(model)):
        raise LoadError(f"{model} names a GGUF file on the hub; download it with `hf download` and give its path")
    from huggingface_hub import snapshot_download  # Slow to import, and not needed for a folder.

    try:
        return Path(snapshot_download(str(model), revision=revision, allow_patterns=_NEEDED))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        with contextlib.suppress(Exception):
            return Path(snapshot_download(str(model), revision=revision, allow_patterns=_NEEDED, local_files_only=True))
        wanted = "a model of that name" if revision is None else f"revision {revision} of a model of that name"
        cause = " ".join(str(error).split()) or type(error).__name__
        raise LoadError(f"{model} is not a folder, and the hub did not give {wanted}: {cause}") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text: {error}") from error


def read_object(path: Path) -> dict[str, Any]:
    """A missing file is an empty object."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return value
