"""An adapter's tensors for a model of any size, made from its config alone. Needs no `peft`."""

import re

from samebits_engine._models.adapters import adaptable_shapes

_OTHER_LAYOUTS = re.compile(r"in_proj_(qkvz|ba)$|experts\.\d")


def distinct_shapes(config):
    """Each matrix that can be adapted, in one of its layouts."""
    return {name: shape for name, shape in adaptable_shapes(config).items() if not _OTHER_LAYOUTS.search(name)}


def lora_tensors(shapes, rank, make):
    """With PEFT's names and shapes. `make` takes the rows and columns of a matrix."""
    tensors = {}
    for name, (*experts, outputs, inputs) in shapes.items():
        stacked = rank * (experts[0] if experts else 1)
        path = name.replace("experts.gate_up_proj", "experts.base_layer").replace("experts.down_proj", "experts")
        tensors |= {f"{path}.lora_A.weight": make(stacked, inputs), f"{path}.lora_B.weight": make(outputs, stacked)}
    return tensors
