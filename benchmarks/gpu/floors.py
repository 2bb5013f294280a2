"""What the card can do at best, measured with torch before the engine takes the memory."""

from functools import partial

import torch
from device import milliseconds, normal, size


def bytes_per_millisecond():
    """The better of a copy, counting what it reads and what it writes, and a sum, which only reads."""
    source = normal(size(2**28, 64), dtype=torch.float32)
    copy = milliseconds(partial(torch.empty_like(source).copy_, source))
    return source.nbytes / min(copy / 2, milliseconds(source.sum))


def matrix_milliseconds(model, rows):
    """cuBLAS's time for the matrices of all layers. Experts count as dense matrices, as many as a token uses."""
    shapes = [shape for shape in model.layer_tensors(active=True).values() if len(shape) == 2]
    products = {
        (outputs, inputs): partial(torch.mm, normal(rows, inputs), normal(outputs, inputs).T, out=normal(rows, outputs))
        for outputs, inputs in {*shapes}
    }
    return len(shapes) * milliseconds(*(products[shape] for shape in shapes))
