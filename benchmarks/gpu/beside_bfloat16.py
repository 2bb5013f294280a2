"""Quantised weights beside bfloat16 weights with their dequantised values, which must give the same bits.

Weights take turns, so that none is found in the L2 cache.
"""

from functools import partial

import attrs
import torch
from device import DEVICE, copies_beyond_l2, milliseconds, model_named, normal, size
from rows import check, compare

import samebits_row_kernels.triton as row
from quantized import FORMATS, random_matrix

_ROWS = size({"Q4_K": (1, 128, 1024, 8192), "Q6_K": (1,), "IQ4": (1,), "GPTQ": (1,), "FP8": (1,)}, {"GPTQ": (1,)})
_EXPERT_ROWS = size((1, 128, 8192), (1,))
_DRAWN_ROWS = 512
"""Of a large matrix, which repeats them."""


def quantized():
    yield from _linear()
    yield from _experts()


def _beside(name, form, ours, theirs, result, expected):
    """If both were bound by memory, the ratio of their times would be that of their sizes."""
    if not (result.isfinite().all() and result.equal(expected)):
        return check(
            name, False, f"{int((result != expected).sum())} of {result.numel()} results differ from bfloat16's"
        )
    timed = compare(name, ours, "bfloat16", theirs)
    return attrs.evolve(
        timed, result=f"{timed.result}, with equal bits and {form.bits_per_weight() / 16:.2f} x the bytes"
    )


def _filled(outputs, inputs, dtype, rows):
    weight = row.Weight.empty(outputs, inputs, dtype, device=DEVICE)
    for first in range(0, outputs, len(rows)):
        weight.fill(first, rows[: outputs - first])
    return weight


def _linear():
    model = model_named("9B")
    hidden, intermediate = model["hidden_size"], model["intermediate_size"]
    for outputs, inputs in ((intermediate, hidden), (hidden, intermediate)):
        for name, row_counts in _ROWS.items():
            form, count = FORMATS[name], outputs * inputs
            drawn = random_matrix(form, min(outputs, _DRAWN_ROWS), inputs)
            order = slice(None) if drawn.order is None else drawn.order  # In which a reordered weight sums.
            values = drawn.dequantize()[:, order].to(DEVICE)
            packed = [_filled(outputs, inputs, form, drawn) for _ in range(copies_beyond_l2(count * form.bits // 8))]
            plain = [_filled(outputs, inputs, torch.bfloat16, values) for _ in range(copies_beyond_l2(2 * count))]
            for rows in row_counts:
                x, result, expected = normal(rows, inputs), normal(rows, outputs), normal(rows, outputs)
                ours = milliseconds(*(partial(row.linear, x, weight, out=result) for weight in packed))
                theirs = milliseconds(*(partial(row.linear, x[:, order], weight, out=expected) for weight in plain))
                yield _beside(f"{name} linear: {rows} x {inputs} to {outputs}", form, ours, theirs, result, expected)


def _experts():
    model, form = model_named("35B-A3B"), FORMATS["Q4_K"]
    count, top = model["num_experts"], model["num_experts_per_tok"]
    inputs, outputs = model["hidden_size"], model["moe_intermediate_size"]
    drawn = [random_matrix(form, outputs, inputs, seed) for seed in range(3)]
    values = [matrix.dequantize().to(DEVICE) for matrix in drawn]
    packed, plain = (
        row.ExpertWeights.empty(count, outputs, inputs, dtype, gated=True, device=DEVICE)
        for dtype in (form, torch.bfloat16)
    )
    for expert in range(count):
        packed.fill(expert, drawn[expert % 3], drawn[(expert + 1) % 3])
        plain.fill(expert, values[expert % 3], values[(expert + 1) % 3])
    for rows in _EXPERT_ROWS:
        used = min(count, rows * top)
        chosen = (torch.arange(rows * top, dtype=torch.int32, device=DEVICE) % used).view(rows, top)
        turns = [chosen + first for first in range(0, count, used)]  # A small batch gets other experts in each.
        x, result, expected = normal(rows, inputs), normal(rows, top, outputs), normal(rows, top, outputs)
        ours = milliseconds(*(partial(row.expert_linear, x, packed, each, out=result) for each in turns))
        theirs = milliseconds(*(partial(row.expert_linear, x, plain, each, out=expected) for each in turns))
        name = f"Q4_K experts: {rows} x {inputs} to {top} x {outputs}, gated"
        yield _beside(name, form, ours, theirs, result, expected)
