"""Gives a tokenizer the added and special tokens of its config files, in the order in which `transformers` does.

The order decides the ids: a token that is not in the vocabulary gets the next free id, whatever id the config lists.
Published models list some added tokens in `tokenizer_config.json` alone.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from .._errors import LoadError

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which templates read as variables."""
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def listed_tokens(file: Tokenizer, config: Mapping[str, Any], legacy: Mapping[str, Any]) -> list[AddedToken]:
    """The config's added tokens in order of id. If it has no list, those of the file and of `added_tokens.json`."""
    try:
        if "added_tokens_decoder" in config:
            listed = {int(index): _token(entry) for index, entry in config["added_tokens_decoder"].items()}
        else:
            special = {token.content for token in special_tokens(config)}
            listed = {int(index): AddedToken(text, special=text in special) for text, index in legacy.items()}
            listed |= file.get_added_tokens_decoder()
    except (AttributeError, TypeError, ValueError) as error:
        source = "added_tokens_decoder" if "added_tokens_decoder" in config else "added_tokens.json"
        raise LoadError(f"{source} must be an object that pairs ids with tokens: {error}") from error
    return [listed[index] for index in sorted(listed)]


def special_tokens(config: Mapping[str, Any]) -> list[AddedToken]:
    """The named tokens, the standard ones first, and then the unnamed ones."""
    named = named_tokens(config)
    names = [name for name in dict.fromkeys([*_STANDARD_NAMES, *named]) if name in named]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if not isinstance(extra, list | dict):
        raise LoadError(f"the config's extra special tokens must be a list or an object, not {extra!r}")
    entries = [*(config[name] for name in names), *(extra.values() if isinstance(extra, dict) else extra)]
    return [_token(entry, special=True) for entry in entries if entry]


def add_tokens(tokenizer: Tokenizer, listed: list[AddedToken], config: Mapping[str, Any]) -> None:
    """Add the listed tokens, whose flags replace the file's, and then the special tokens that are still missing."""
    named = set(named_tokens(config).values())
    for token in listed:
        if token.content in named:
            token.special = True
    tokenizer.add_tokens(listed)
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in special_tokens(config) if token.content not in present])


def _token(entry: object, **overrides: bool) -> AddedToken:
    fields = entry if isinstance(entry, dict) else {"content": entry}
    flags = {flag: fields[flag] for flag in _FLAGS if flag in fields} | overrides
    content = fields.get("content")
    if not isinstance(content, str) or not all(isinstance(value, bool) for value in flags.values()):
        raise LoadError(f"a token in the tokenizer's config needs text as its content, and boolean flags: {entry!r}")
    return AddedToken(content, **flags)
