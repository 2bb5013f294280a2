"""The table that describes a tile of the sampler's rows, and the kernels that act on it around the LM head.

Logits are processed as on a CPU, but in FP32 throughout: the logit bias, then the penalties, then the token mask.

`slots` is int32, [running slots, 2, vocabulary], and holds each sequence's counts and the bits of its logit bias. A
count is twice the token's number in the output, plus 1 if it is in the prompt.
"""

import struct

import torch
import triton.language as tl

from samebits_row_kernels.triton_primitives import AlignedPointer, AnyPointer, Block, Kernel, cdiv, inline, store

ROW = struct.Struct("<6i4iQ6i4f")
"""A task for `sample_and_score`, and then the columns below."""
COLUMNS, TASK_COLUMNS = tl.constexpr(ROW.size // 4), 10
_RESULTS, _PROCESSED = tl.constexpr(8), tl.constexpr(9)
_HIDDEN = tl.constexpr(10)  # The address of the row's hidden state, in two columns. So one graph serves any tensor.
_SLOT = tl.constexpr(12)
_KEEPS_TOKEN = tl.constexpr(13)  # Whether the token goes to `sampled_tokens`.
_MASK = tl.constexpr(14)  # A row of the token masks, or -1.
_RECENT = tl.constexpr(15)  # The place in the table of the output tokens that are not counted yet, and the drafts.
_NEW, _DRAFTS = tl.constexpr(16), tl.constexpr(17)  # How many there are of each.
_BIASED, _REPETITION, _FREQUENCY, _PRESENCE = map(tl.constexpr, range(18, 22))

COUNTS, BIAS, PLANES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
IN_PROMPT, IN_OUTPUT = tl.constexpr(1), tl.constexpr(2)
MOST_NEW = tl.constexpr(32)
"""The most output tokens that one row can add to the counts."""

_BLOCK = tl.constexpr(2048)
_FEW = tl.constexpr(256)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def clear_planes(slots: torch.Tensor, planes: torch.Tensor) -> None:
    """Zero some planes, which are numbered through all slots."""
    _clear_planes[len(planes), cdiv(slots.shape[2], _BLOCK.value)](slots, planes, slots.shape[2])


def add_to_planes(slots: torch.Tensor, entries: torch.Tensor) -> None:
    """`entries` is [any, 3]: a plane, a token, and the amount to add."""
    _add_to_planes[cdiv(len(entries), _FEW.value)](slots, entries, len(entries), slots.shape[2])


def load_rows(table: torch.Tensor, slots: torch.Tensor, hidden: torch.Tensor) -> None:
    """Gather each row's hidden state, and count its new output tokens."""
    rows, size = hidden.shape
    _load_rows[rows, cdiv(size, _BLOCK.value)](table, slots, hidden, size, slots.shape[2])


def process_logits(
    table: torch.Tensor, slots: torch.Tensor, masks: torch.Tensor, logits: torch.Tensor, out: torch.Tensor
) -> None:
    """Write those rows of `out` that are sampled from, as after a bias, penalty or mask. All tensors are contiguous."""
    rows, vocabulary = logits.shape
    _process_logits[rows, cdiv(vocabulary, _BLOCK.value)](table, slots, masks, logits, out, vocabulary)


def keep_tokens(table: torch.Tensor, tokens: torch.Tensor, sampled_tokens: torch.Tensor) -> None:
    """Scatter the rows' tokens to their slots."""
    _keep_tokens[cdiv(len(tokens), _FEW.value)](table, tokens, len(tokens), sampled_tokens)


@inline
def _plane(slots: Block, row: Block, plane: tl.constexpr, VOCABULARY: tl.constexpr) -> Block:
    return slots + (tl.load(row + _SLOT).to(tl.int64) * PLANES + plane) * VOCABULARY


@inline
def _load_float(pointer: Block) -> Block:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@Kernel
def _clear_planes(slots: AlignedPointer, planes: AnyPointer, VOCABULARY: tl.constexpr) -> None:
    token = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(slots + tl.load(planes + tl.program_id(0)).to(tl.int64) * VOCABULARY + token, 0, token < VOCABULARY)


@Kernel
def _add_to_planes(slots: AlignedPointer, entries: AnyPointer, count: tl.int32, VOCABULARY: tl.constexpr) -> None:
    index = tl.program_id(0) * _FEW + tl.arange(0, _FEW)
    entry, present = entries + 3 * index, index < count
    place = tl.load(entry, present, 0).to(tl.int64) * VOCABULARY + tl.load(entry + 1, present, 0)
    tl.atomic_add(slots + place, tl.load(entry + 2, present, 0), present, sem="relaxed")


@Kernel
def _load_rows(
    table: AnyPointer, slots: AlignedPointer, hidden: AlignedPointer, SIZE: tl.constexpr, VOCABULARY: tl.constexpr
) -> None:
    row = table + tl.program_id(0) * COLUMNS
    if tl.load(row + _RESULTS) == 0:
        return
    low_word = tl.load(row + _HIDDEN).to(tl.uint32, bitcast=True)
    address = (tl.load(row + _HIDDEN + 1).to(tl.int64) << 32) + low_word.to(tl.int64)
    column = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(address.to(tl.pointer_type(tl.float32)) + column, column < SIZE, 0.0)
    store(hidden + tl.program_id(0) * SIZE + column, values, column < SIZE)
    if (tl.program_id(1) == 0) & (tl.load(row + _NEW) > 0):
        index = tl.arange(0, MOST_NEW)
        present = index < tl.load(row + _NEW)
        tokens = tl.load(table + tl.load(row + _RECENT) + index, present, 0)
        tl.atomic_add(_plane(slots, row, COUNTS, VOCABULARY) + tokens, IN_OUTPUT, present, sem="relaxed")


@Kernel
def _process_logits(
    table: AnyPointer,
    slots: AlignedPointer,
    masks: AlignedPointer,
    logits: AlignedPointer,
    out: AlignedPointer,
    VOCABULARY: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    row = table + r * COLUMNS
    if tl.load(row + _PROCESSED) == 0:
        return
    token = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    inside = token < VOCABULARY
    x = tl.load(logits + r * VOCABULARY + token, inside, 0.0)
    if _load_float(row + _BIASED) != 0:
        x += tl.load(_plane(slots, row, BIAS, VOCABULARY) + token, inside, 0).to(tl.float32, bitcast=True)
    repetition, frequency = _load_float(row + _REPETITION), _load_float(row + _FREQUENCY)
    presence = _load_float(row + _PRESENCE)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        counts = tl.load(_plane(slots, row, COUNTS, VOCABULARY) + token, inside, 0)
        drafts = table + tl.load(row + _RECENT) + tl.load(row + _NEW)
        for index in range(tl.load(row + _DRAFTS)):
            counts += tl.where(token == tl.load(drafts + index), IN_OUTPUT, 0)
        if repetition != 1:
            penalized = tl.where(x > 0, x / repetition, x * repetition)
            x = tl.where(counts > 0, tl.clamp(penalized, -_LARGEST, _LARGEST, tl.PropagateNan.ALL), x)
        x -= tl.where(counts >= IN_OUTPUT, (counts >> 1).to(tl.float32) * frequency + presence, 0.0)
    mask = tl.load(row + _MASK)
    if mask >= 0:
        words = tl.load(masks + mask * ((VOCABULARY + 31) // 32) + token // 32, inside, 0)
        x = tl.where(words >> (token & 31) & 1 != 0, x, float("-inf"))
    tl.store(out + r * VOCABULARY + token, x, inside)


@Kernel
def _keep_tokens(table: AnyPointer, tokens: AnyPointer, rows: tl.int32, sampled_tokens: AnyPointer) -> None:
    r = tl.program_id(0) * _FEW + tl.arange(0, _FEW)
    keeps = tl.load(table + r * COLUMNS + _KEEPS_TOKEN, r < rows, 0) != 0
    token = tl.maximum(tl.load(tokens + r, keeps, 0).to(tl.int32), 0)
    tl.store(sampled_tokens + tl.load(table + r * COLUMNS + _SLOT, keeps, 0), token, keeps)
