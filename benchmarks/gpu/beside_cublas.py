"""The matrix kernels beside cuBLAS, on bfloat16. Weights take turns, so that none is found in the L2 cache."""

from functools import partial

import torch
from beside import beside
from device import DEVICE, copies_beyond_l2, milliseconds, model_named, normal, size

import samebits_row_kernels.triton as row

_ROWS = size((1, 128, 8192), (1,))


def linear():
    model = model_named("9B")
    hidden, intermediate = model["hidden_size"], model["intermediate_size"]
    for outputs, inputs in ((intermediate, hidden), (hidden, intermediate)):
        matrices = [normal(outputs, inputs) for _ in range(copies_beyond_l2(2 * outputs * inputs))]
        weights = [row.Weight.pack(matrix, device=DEVICE) for matrix in matrices]
        for rows in _ROWS:
            x, result, expected = normal(rows, inputs), normal(rows, outputs), normal(rows, outputs)
            ours = milliseconds(*(partial(row.linear, x, weight, out=result) for weight in weights))
            theirs = milliseconds(*(partial(torch.mm, x, matrix.T, out=expected) for matrix in matrices))
            name = f"Linear: {rows} x {inputs} to {outputs}"
            yield beside(name, ours, "cuBLAS", theirs, result=result, expected=expected)


def experts():
    """Rows are spread evenly, so that a batched product can do the same. It gets them sorted, and skips the SwiGLU."""
    model = model_named("35B-A3B")
    count, top = model["num_experts"], model["num_experts_per_tok"]
    inputs, outputs = model["hidden_size"], model["moe_intermediate_size"]
    matrices = normal(count, 2 * outputs, inputs).mul_(inputs**-0.5)
    weights = row.ExpertWeights.empty(count, outputs, inputs, gated=True, device=DEVICE)
    for expert, matrix in enumerate(matrices):
        weights.fill(expert, *matrix.chunk(2))
    for rows in _ROWS:
        used = min(count, rows * top)
        firsts = range(0, count, used)  # A small batch gets other experts in each turn.
        chosen = (torch.arange(rows * top, dtype=torch.int32, device=DEVICE) % used).view(rows, top)
        x, result = normal(rows, inputs), normal(rows, top, outputs)
        by_expert = x.repeat_interleave(top, 0).view(-1, used, inputs).transpose(0, 1).contiguous()
        products = normal(used, rows * top // used, 2 * outputs)
        ours = milliseconds(*(partial(row.expert_linear, x, weights, chosen + first, out=result) for first in firsts))
        theirs = milliseconds(
            *(partial(torch.bmm, by_expert, matrices[first : first + used].mT, out=products) for first in firsts)
        )
        gate, up = products.transpose(0, 1).reshape(rows, top, -1).float().chunk(2, -1)
        name = f"Experts: {rows} x {inputs} to {top} x {outputs}, gated"
        yield beside(name, ours, "cuBLAS", theirs, result=result, expected=torch.nn.functional.silu(gate) * up)
