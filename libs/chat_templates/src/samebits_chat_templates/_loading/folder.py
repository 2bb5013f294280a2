"""Loads a folder's tokenizer and chat template as `transformers`' `AutoTokenizer` does, without importing it."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from .._errors import LoadError
from .added_tokens import add_tokens, listed_tokens, named_tokens, special_tokens
from .files import read_object, read_text
from .model_files import ModelFiles
from .tokenizer_classes import DEFAULT_TOKENS, TokenizerClass, choose_class, rebuild


def read_folder(folder: Path) -> ModelFiles:
    config = _read_config(folder)
    file = _read_tokenizer(folder / "tokenizer.json")
    chosen = choose_class(file, config, read_object(folder / "config.json"))
    config = {**DEFAULT_TOKENS[chosen], **config}
    listed = listed_tokens(file, config, read_object(folder / "added_tokens.json"))
    tokenizer = file if chosen is None else rebuild(file, chosen, config)
    add_tokens(tokenizer, listed, config)
    if chosen is TokenizerClass.QWEN2:  # This class alone resets the flags of its special tokens.
        tokenizer.add_special_tokens([token.content for token in special_tokens(config)])
    return ModelFiles(tokenizer, named_tokens(config), _template(folder, config))


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    config = read_object(path)
    if config.get("split_special_tokens"):
        raise LoadError(f"{path} sets split_special_tokens, which turns the template's special tokens into plain text")
    # Only a config in the older layout, with no list of added tokens, is completed by the map.
    return config if "added_tokens_decoder" in config else config | read_object(folder / "special_tokens_map.json")


def _read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}{_advice(path.parent)}") from error
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise LoadError(f"{path} is not a tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _advice(folder: Path) -> str:
    """What to do about a folder without `tokenizer.json`."""
    if others := [name for name in ("vocab.json", "tokenizer.model") if (folder / name).exists()]:
        return f"; {others[0]} is not read, so save the tokenizer again with transformers"
    return "; for a GGUF model, give the path of its .gguf file"


def _template(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = config.get("chat_template") or read_object(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        if not all(isinstance(entry, dict) and {"name", "template"} <= entry.keys() for entry in template):
            raise LoadError("each entry of a list of chat templates needs a name and a template")
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template if isinstance(template, str) else None
