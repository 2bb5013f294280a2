"""Reading a model's tokenizer and chat template, from a folder or from the hub. Weights are never fetched."""

import codecs
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import tokenizers

from .._errors import LoadError

_NEEDED = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
_TOKEN_FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")


@attrs.frozen
class ModelFiles:
    tokenizer: tokenizers.Tokenizer
    named_tokens: Mapping[str, str]
    """`bos_token`, `eos_token` and their like, which templates read as variables."""
    template: str | None

    def with_template(self, path: str | Path | None) -> "ModelFiles":
        return self if path is None else attrs.evolve(self, template=_read_text(Path(path)))


def read_model(model: str | Path) -> ModelFiles:
    folder = _folder(model)
    config = _read_object(folder / "special_tokens_map.json") | _read_object(folder / "tokenizer_config.json")
    return ModelFiles(_read_tokenizer(folder, config), _named_tokens(config), _template(folder, config))


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text: {error}") from error


def _folder(model: str | Path) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download  # Slow to import, and folders do without it.

    try:
        return Path(snapshot_download(str(model), allow_patterns=_NEEDED))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise LoadError(f"{model} is not a folder, and the hub did not give a model of that name: {error}") from error


def _read_object(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        value = json.loads(_read_text(path))
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return value


def _read_tokenizer(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise LoadError(f"{path} is not a tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Published models list some added tokens in the config alone.
    listed = {int(token_id): entry for token_id, entry in config.get("added_tokens_decoder", {}).items()}
    for token_id in sorted(listed.keys() - tokenizer.get_added_tokens_decoder().keys()):
        entry = listed[token_id]
        flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        tokenizer.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
    return tokenizer


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _template(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return _read_text(path)
    template = config.get("chat_template") or _read_object(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template if isinstance(template, str) else None
