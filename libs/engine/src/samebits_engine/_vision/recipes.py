"""How each of a tower's weights is made from a checkpoint's tensors."""

import math
from collections.abc import Mapping
from typing import Protocol

import attrs
import torch

from samebits_row_kernels import QuantFormat

from .._checkpoint.files import CheckpointError
from .._checkpoint.weight_source import TOWER, TensorSlice, WeightSource
from .._layers.device import Device
from .._layers.kernels import Weight
from .._layers.quantization import LinearMethod
from .._layers.recipes import Floats, Form, Recipe, Rows
from .config import TowerConfig


class Listing(Protocol):
    """What a file's header says of its tensors: the part of a `WeightSource` that reads no values."""

    @property
    def sizes(self) -> Mapping[str, int]: ...

    def check(self, part: TensorSlice) -> None: ...

    def format_of(self, name: str) -> QuantFormat | None: ...


@attrs.frozen
class _Convolution(Rows):
    """Its stride is its size, so it is a matrix with an input for each value of a patch."""

    @property
    def form(self) -> Form:
        outputs, *patch = self.parts[0].shape
        return Form("a matrix", (outputs, math.prod(patch)), self.method.dtype)

    def fill(self, weight: Weight, source: WeightSource, device: Device) -> None:
        device.kernels.fill_weight(weight, 0, source.read(self.parts[0]).flatten(1))


def tower_recipes(config: TowerConfig, source: Listing, *, keep_codes: bool) -> dict[str, Recipe]:
    """By the names that `VisionTower` uses. Refuses a tensor that is missing, misshapen or left over.

    Without `keep_codes`, quantised matrices are held as bfloat16. The kernels then take every shape and scheme.
    """
    recipes: dict[str, Recipe] = {}
    hidden, merged = config.hidden_size, config.merged_size

    def tensor(name: str, *shape: int) -> TensorSlice:
        source.check(whole := TensorSlice(TOWER + name, shape, range(shape[0])))
        return whole

    def linear(name: str, outputs: int, *inputs: int, rows: slice = slice(None), held_as: str = "") -> None:
        weight = tensor(f"{name}.weight", outputs, *inputs)[rows]
        method = LinearMethod((source.format_of(weight.name) if keep_codes else None) or torch.bfloat16)
        recipes[f"{held_as or name}.weight"] = (Rows if len(inputs) == 1 else _Convolution)(method, [weight])
        recipes[f"{held_as or name}.bias"] = Floats([tensor(f"{name}.bias", outputs)[rows]], None)

    def norm(name: str) -> None:
        for part in (f"{name}.weight", f"{name}.bias"):
            recipes[part] = Floats([tensor(part, hidden)], None)

    linear("patch_embed.proj", hidden, *config.patch_shape)
    recipes["pos_embed.weight"] = Floats([tensor("pos_embed.weight", config.table_side**2, hidden)], None)
    for block in (f"blocks.{number}" for number in range(config.depth)):
        norm(f"{block}.norm1")
        linear(f"{block}.attn.qkv", 3 * hidden, hidden, rows=slice(hidden), held_as=f"{block}.attn.q")
        linear(f"{block}.attn.qkv", 3 * hidden, hidden, rows=slice(hidden, None), held_as=f"{block}.attn.kv")
        linear(f"{block}.attn.proj", hidden, hidden)
        norm(f"{block}.norm2")
        linear(f"{block}.mlp.linear_fc1", config.intermediate_size, hidden)
        linear(f"{block}.mlp.linear_fc2", hidden, config.intermediate_size)
    norm("merger.norm")
    linear("merger.linear_fc1", merged, merged)
    linear("merger.linear_fc2", config.out_hidden_size, merged)
    if unused := source.sizes.keys() - {recipe.parts[0].name for recipe in recipes.values()}:
        raise CheckpointError(f"the vision tower has no place for {len(unused)} of its tensors, such as {min(unused)}")
    return recipes
