"""The tokenizer classes of `transformers`, which take only the vocabulary and the merges from `tokenizer.json`.

`AutoTokenizer` picks a class by `tokenizer_class` and `model_type`, and that class rebuilds the normalizer, the
pre-tokenizer and the decoder. The post-processor always comes from the file, so `add_bos_token` has no effect. The
same is done here for the classes of the Qwen and Llama families. With any other class the file is used as it is.

Where a class would drop a step that a published tokenizer has, the file wins: see `_drops_published_step`. A step that
already does what the class wants is left untouched, so that the fingerprint depends on behaviour alone.
"""

import enum
import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from .._errors import LoadError


class TokenizerClass(enum.StrEnum):
    QWEN2 = "Qwen2Tokenizer"
    QWEN3_5 = "Qwen3_5Tokenizer"
    LLAMA = "LlamaTokenizer"
    GPT2 = "GPT2Tokenizer"


_END = "<|endoftext|>"
DEFAULT_TOKENS: Mapping[TokenizerClass | None, Mapping[str, str]] = {
    TokenizerClass.QWEN2: {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    TokenizerClass.QWEN3_5: {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    TokenizerClass.LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    TokenizerClass.GPT2: {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    None: {},
}
"""The special tokens of each class, where the config does not mention them."""

_CLASS_OF_MODEL_TYPE = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), TokenizerClass.QWEN2),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), TokenizerClass.QWEN3_5),
}
_IGNORE_DECLARED_CLASS = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
"""Model types whose checkpoints often declare the wrong class."""

CONTRACTIONS, SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_PATTERNS = {
    TokenizerClass.QWEN2: CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
    # Combining marks, such as the vowel signs of Hindi and Thai, stay inside a word.
    TokenizerClass.QWEN3_5: (
        CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES
    ),
}


def choose_class(file: Tokenizer, config: Mapping[str, Any], model_config: Mapping[str, Any]) -> TokenizerClass | None:
    """The class that rebuilds this tokenizer, or None if the file is used as it is."""
    model_type = str(model_config.get("model_type", ""))
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not declared or (model_type in _IGNORE_DECLARED_CLASS and "auto_map" not in config):
        return _CLASS_OF_MODEL_TYPE.get(model_type)
    chosen = next((each for each in TokenizerClass if each == str(declared).removesuffix("Fast")), None)
    if chosen is TokenizerClass.LLAMA and "ByteLevel" in _step_types(file.pre_tokenizer) + _step_types(file.decoder):
        return None  # A Llama 3 tokenizer that declares Llama 2's class.
    return None if _drops_published_step(chosen, file, config, model_type) else chosen


def _drops_published_step(
    chosen: TokenizerClass | None, file: Tokenizer, config: Mapping[str, Any], model_type: str
) -> bool:
    """Whether the file is one that a model was published with, and that the declared class only approximates."""
    match chosen:
        case TokenizerClass.GPT2:  # SmolLM2 splits digits before the byte-level step.
            return len(_step_types(file.pre_tokenizer)) > 1
        case TokenizerClass.LLAMA:  # Llama 2 prepends a space in its normalizer, even to text that starts with one.
            contradicted = config.get("legacy") is False or config.get("add_prefix_space") is False
            return "Prepend" in _step_types(file.normalizer) and not contradicted
        case TokenizerClass.QWEN2 if model_type in ("", "qwen3_5_text"):  # Qwen3.5's files declare Qwen2's class.
            return _steps(file.pre_tokenizer) == _steps(_qwen_pre_tokenizer(TokenizerClass.QWEN3_5, False))
    return False


def rebuild(file: Tokenizer, chosen: TokenizerClass, config: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer that the class builds from the file, without added tokens. It takes over the file's model."""
    if not isinstance(file.model, models.BPE):
        raise LoadError(f"tokenizer.json holds a {type(file.model).__name__} model, but {chosen} needs BPE")
    _set_bpe_options(file.model, byte_fallback=chosen is TokenizerClass.LLAMA)
    prefix_space = config.get("add_prefix_space")
    normalizer: normalizers.Normalizer | None = None
    pre_tokenizer: pre_tokenizers.PreTokenizer
    match chosen:
        case TokenizerClass.LLAMA:
            scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
            pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        case TokenizerClass.GPT2:
            pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
        case _:
            normalizer, pre_tokenizer = normalizers.NFC(), _qwen_pre_tokenizer(chosen, bool(prefix_space))

    tokenizer = Tokenizer(file.model)
    tokenizer.normalizer = normalizer
    same_splits = _steps(file.pre_tokenizer) == _steps(pre_tokenizer)
    tokenizer.pre_tokenizer = file.pre_tokenizer if same_splits else pre_tokenizer
    tokenizer.post_processor = file.post_processor
    keeps_decoder = chosen is TokenizerClass.LLAMA or _step_types(file.decoder) == ["ByteLevel"]
    tokenizer.decoder = file.decoder if keeps_decoder else decoders.ByteLevel()
    return tokenizer


def _qwen_pre_tokenizer(chosen: TokenizerClass, add_prefix_space: bool) -> pre_tokenizers.PreTokenizer:
    words = pre_tokenizers.Split(Regex(SPLIT_PATTERNS[chosen]), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space, use_regex=False)])


def _set_bpe_options(model: models.BPE, *, byte_fallback: bool) -> None:
    model.dropout, model.ignore_merges = None, False
    model.byte_fallback = model.fuse_unk = byte_fallback
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        model.continuing_subword_prefix = model.end_of_word_suffix = ""
    if not (byte_fallback and all(model.token_to_id(f"<0x{byte:02X}>") is not None for byte in range(256))):
        model.unk_token = None  # An unknown character is dropped. With a token for every byte there is none.


def _steps(component: Any) -> list[dict[str, Any]]:
    """A normalizer's, pre-tokenizer's or decoder's steps as JSON, without `trim_offsets`, which changes no token."""
    pending = [] if component is None else [json.loads(component.__getstate__())]
    steps = []
    while pending:
        step = pending.pop(0)
        if step["type"] == "Sequence":
            pending[:0] = next(value for value in step.values() if isinstance(value, list))
        else:
            steps.append({key: value for key, value in step.items() if key != "trim_offsets"})
    return steps


def _step_types(component: Any) -> list[str]:
    return [step["type"] for step in _steps(component)]
