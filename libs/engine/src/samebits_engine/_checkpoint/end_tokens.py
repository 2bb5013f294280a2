"""The tokens at which a model stops generating."""

import json
import re
from pathlib import Path
from typing import Any

from .files import CheckpointError, read_json, refuse_special_file


def read_end_tokens(folder: Path) -> frozenset[int]:
    """The configuration's EOS tokens and the tokenizer's. In Qwen3.5 they differ, and the tokenizer's ends a turn."""

    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read_json(folder / "config.json")
    tokens: list[object] = []
    for source in (config, config.get("text_config") or {}, optional("generation_config.json")):
        given = source.get("eos_token_id")
        tokens += given if isinstance(given, list) else [given]
    spelling = optional("tokenizer_config.json").get("eos_token")
    spelling = spelling.get("content") if isinstance(spelling, dict) else spelling
    tokens += _ids_of_added_token(folder / "tokenizer.json", spelling)
    return frozenset(token for token in tokens if isinstance(token, int))


def _ids_of_added_token(path: Path, spelling: object) -> list[object]:
    """Parses only `added_tokens`, because parsing the vocabulary too would take a second."""
    refuse_special_file(path)
    try:
        text = path.read_text("utf-8") if path.exists() else ""
        key = re.search(r'"added_tokens"\s*:\s*(?=\[)', text)
        added = json.JSONDecoder().raw_decode(text, key.end())[0] if key else []
        return [token["id"] for token in added if token["content"] == spelling]
    except (KeyError, TypeError) as error:
        raise CheckpointError(f"{path}: each of its added_tokens must have an id and a content") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
