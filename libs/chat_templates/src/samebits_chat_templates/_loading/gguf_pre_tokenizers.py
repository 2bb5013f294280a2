"""How byte-level BPE tokenizers split text. A GGUF file holds only a name for that, which llama.cpp defines.

The names here are those of models with a Llama or Qwen architecture.
"""

from collections.abc import Mapping

import attrs
from tokenizers import Regex, pre_tokenizers

from .tokenizer_classes import CONTRACTIONS, SPACES, SPLIT_PATTERNS, TokenizerClass


@attrs.frozen
class Splitting:
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it left."""
    nfc: bool = False
    """Whether text is normalized first, if the file does not say."""
    add_bos: bool = False
    """Whether raw text starts with the BOS token, if the file does not say."""
    ignore_merges: bool = False
    """A piece that is in the vocabulary is one token, even if no merges lead to it."""

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _words(numbers: str, punctuation: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|" + f"{numbers}| ?{punctuation}|{SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _words(r"\p{N}{1,3}")
_QWEN2 = SPLIT_PATTERNS[TokenizerClass.QWEN2]
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES

_NAMES = {
    Splitting((_QWEN2,), nfc=True): ("qwen2", "deepseek-r1-qwen"),
    Splitting((_QWEN2,)): ("megrez",),
    Splitting((SPLIT_PATTERNS[TokenizerClass.QWEN3_5],), nfc=True): ("qwen35",),
    Splitting((_LLAMA3,), add_bos=True, ignore_merges=True): ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"),
    Splitting((_LLAMA3,)): ("smaug-bpe", "dbrx"),
    Splitting((_TEKKEN,), add_bos=True, ignore_merges=True): ("tekken", "pixtral"),
    Splitting((r"\p{N}", _GPT2)): ("smollm", "starcoder", "refact", "minerva-7b"),
    Splitting((_GPT2,)): ("gpt-2", "mellum", "trillion"),
    Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")): ("default",),
    Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")): ("deepseek-coder",),
    Splitting((_words(r"\p{N}", r"[^\s\p{L}\p{N}]+"),)): ("seed-coder",),
    Splitting((r"\p{N}{1,3}", _words(r"\p{N}+")), ignore_merges=True): ("minicpm5",),
}
SPLITTINGS: Mapping[str, Splitting] = {name: splitting for splitting, names in _NAMES.items() for name in names}
