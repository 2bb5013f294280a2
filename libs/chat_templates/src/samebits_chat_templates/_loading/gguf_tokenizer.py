"""Rebuilds the tokenizer that a GGUF file was converted from, out of the file's tokens, merges and scores.

A token's id is its place in the file's list. Control tokens become special tokens, user-defined ones added tokens that
are not special, and unused ones, which pad the list to the embedding's size, have no text.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gguf import Keys, TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from .._errors import LoadError
from .gguf_metadata import Metadata, read_metadata
from .gguf_pre_tokenizers import SPLITTINGS
from .model_files import ModelFiles

_KEYS = Keys.Tokenizer
_NFC_KEY = "tokenizer.ggml.normalizer.nfc"
_PREPEND_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
_NAMED_TOKEN_KEYS = {
    "bos_token": _KEYS.BOS_ID,
    "eos_token": _KEYS.EOS_ID,
    "unk_token": _KEYS.UNK_ID,
    "sep_token": _KEYS.SEP_ID,
    "pad_token": _KEYS.PAD_ID,
    "mask_token": _KEYS.MASK_ID,
}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_MARKUP = re.compile(r"<.+>|\[.+\]")


def read_gguf(path: Path) -> ModelFiles:
    metadata = read_metadata(path)
    try:
        return _model_files(metadata)
    except ValueError as error:
        raise LoadError(f"cannot load the tokenizer of {metadata.path}: {error}") from error


def _model_files(metadata: Metadata) -> ModelFiles:
    model = metadata.value(_KEYS.MODEL, str)
    if model is None:
        raise ValueError(f"it has no {_KEYS.MODEL}; give the model's own file, not an mmproj, an adapter or an imatrix")
    if model not in ("gpt2", "llama"):
        raise ValueError(f"{_KEYS.MODEL} is {model!r:.80}; only 'gpt2' (BPE) and 'llama' (SentencePiece) are supported")
    tokens = metadata.array(_KEYS.LIST, str)
    if not tokens:
        raise ValueError(f"it has no {_KEYS.LIST}")
    types = metadata.array(_KEYS.TOKEN_TYPE, int) or [TokenType.NORMAL] * len(tokens)
    _check_count(_KEYS.TOKEN_TYPE, types, tokens)
    marked = {index: kind for index, kind in enumerate(types) if kind != TokenType.NORMAL}
    named = _named_ids(metadata, len(tokens), _SENTENCEPIECE_IDS if model == "llama" else {})
    # Some converters leave BOS or EOS unmarked. Others copy a stray id from `config.json`, which may be any word's.
    marked |= {index: TokenType.CONTROL for index in named.values() if _is_unmarked_control(index, tokens, marked)}
    size = len(tokens)
    while marked.get(size - 1) == TokenType.UNUSED:
        size -= 1
    vocabulary = _vocabulary(tokens[:size])

    if model == "gpt2":
        tokenizer, add_bos = _byte_level(metadata, vocabulary)
    else:
        tokenizer, add_bos = _sentencepiece(metadata, tokens, vocabulary, marked), True
    tokenizer.add_tokens(
        [
            AddedToken(tokens[index], special=kind != TokenType.USER_DEFINED, normalized=False)
            for index, kind in sorted(marked.items())
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    before = ["bos_token"] if metadata.value(_KEYS.ADD_BOS, bool, add_bos) and "bos_token" in named else []
    after = ["eos_token"] if metadata.value(_KEYS.ADD_EOS, bool) and "eos_token" in named else []
    if before or after:
        ends = [{"id": name, "ids": [named[name]], "tokens": [tokens[named[name]]]} for name in before + after]
        tokenizer.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=ends)
    return ModelFiles(
        tokenizer,
        {name: tokens[index] for name, index in named.items()},
        metadata.value(_KEYS.CHAT_TEMPLATE, str) or metadata.value(_KEYS.CHAT_TEMPLATE_N.format(name="default"), str),
        frozenset(index for index, kind in marked.items() if kind == TokenType.UNUSED and index < size),
        _digest(tokenizer, tokens[:size], marked, metadata),
    )


def _digest(tokenizer: Tokenizer, tokens: Sequence[str], marked: Mapping[int, int], metadata: Metadata) -> str:
    """Covers all that the tokenizer was built from, in a fraction of the time that writing it as JSON takes."""
    steps = Tokenizer(models.BPE(ignore_merges=tokenizer.model.ignore_merges))
    steps.normalizer, steps.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    steps.post_processor, steps.decoder = tokenizer.post_processor, tokenizer.decoder
    kinds = sorted((index, int(kind)) for index, kind in marked.items() if index < len(tokens))
    scores = metadata.array(_KEYS.SCORES, float)[: len(tokens)]
    parts = steps.to_str(), tokens, kinds, metadata.array(_KEYS.MERGES, str), scores
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _check_count(key: str, values: Sequence[object], tokens: Sequence[str]) -> None:
    if len(values) != len(tokens):
        raise ValueError(f"{key} has {len(values)} entries for {len(tokens)} tokens")


def _named_ids(metadata: Metadata, size: int, defaults: Mapping[str, int]) -> dict[str, int]:
    """An id outside the vocabulary, such as -1, is how converters say that there is no such token."""
    ids = {name: metadata.value(key, int, defaults.get(name, -1)) for name, key in _NAMED_TOKEN_KEYS.items()}
    return {name: index for name, index in ids.items() if 0 <= index < size}


def _is_unmarked_control(index: int, tokens: Sequence[str], marked: Mapping[int, int]) -> bool:
    return marked.get(index) not in (TokenType.BYTE, TokenType.UNUSED) and bool(_MARKUP.fullmatch(tokens[index]))


def _vocabulary(tokens: Sequence[str]) -> dict[str, int]:
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(vocabulary) < len(tokens):
        repeated = next(token for index, token in enumerate(tokens) if vocabulary[token] != index)
        raise ValueError(f"{_KEYS.LIST} has {repeated!r:.80} twice")
    return vocabulary


def _byte_level(metadata: Metadata, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it usually adds a BOS token."""
    name = metadata.value(_KEYS.PRE, str)
    if name is None:
        raise ValueError(f"it has no {_KEYS.PRE} to say how text is split; convert the model with a newer llama.cpp")
    if name not in SPLITTINGS:
        raise ValueError(f"{_KEYS.PRE} is {name!r:.80}; supported are {', '.join(sorted(SPLITTINGS))}")
    splitting = SPLITTINGS[name]
    merges = metadata.array(_KEYS.MERGES, str)
    tokenizer = Tokenizer(_listed_bpe(vocabulary, merges, ignore_merges=splitting.ignore_merges))
    tokenizer.normalizer = normalizers.NFC() if metadata.value(_NFC_KEY, bool, splitting.nfc) else None
    tokenizer.pre_tokenizer = splitting.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.add_bos


def _listed_bpe(vocabulary: dict[str, int], merges: Sequence[str], *, ignore_merges: bool) -> models.BPE:
    if not merges and any(len(token) == 2 for token in vocabulary):
        raise ValueError(f"it has no {_KEYS.MERGES}")
    pairs = [merge.partition(" ")[::2] for merge in merges]
    # `tokenizers` panics on a merge that is longer than any token. It raises a bare `Exception` for other bad ones.
    if _most_bytes(merges) <= _most_bytes(vocabulary) + len(" "):
        with contextlib.suppress(Exception):
            return models.BPE(vocabulary, pairs, ignore_merges=ignore_merges)
    bad = next(merges[index] for index, pair in enumerate(pairs) if not {*pair, "".join(pair)} <= vocabulary.keys())
    raise ValueError(f"{_KEYS.MERGES} has {bad!r:.80}, which does not join two tokens into a third")


def _most_bytes(texts: Iterable[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def _sentencepiece(
    metadata: Metadata, tokens: Sequence[str], vocabulary: dict[str, int], marked: Mapping[int, int]
) -> Tokenizer:
    scores = metadata.array(_KEYS.SCORES, float) or [0.0] * len(tokens)
    _check_count(_KEYS.SCORES, scores, tokens)
    pieces = {token: index for token, index in vocabulary.items() if index not in marked}
    unknown = next((tokens[index] for index, kind in marked.items() if kind == TokenType.UNKNOWN), None)
    merges = _merges_by_score(pieces, scores)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    scheme = metadata.value(_PREPEND_SCHEME_KEY, str) if metadata.value(_KEYS.ADD_PREFIX, bool, True) else "never"
    if scheme is None:  # As in Llama 2: a space at the start and after each added token, even before another space.
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif scheme in ("always", "first", "never"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        raise ValueError(f"{_PREPEND_SCHEME_KEY} is {scheme!r:.80}; supported are always, first, never")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _merges_by_score(pieces: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the highest score, wherever it is cut."""
    merges = []
    for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]]):
        halves = ((piece[:cut], piece[cut:]) for cut in range(len(piece) - 1, 0, -1))
        merges += [(left, right) for left, right in halves if left in pieces and right in pieces]
    return merges
