"""Loads one rank's shard of a checkpoint's tensors, in the forms that the kernels read.

Every weight passes through `hold`, as a `Recipe`. To plan an update, the model is built once more with a `hold` that
hands back the weights in memory. So a layer's constructor derives nothing from a weight's values, and has no effect
outside the layer.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from .._checkpoint.weight_source import Constants, TensorSlice, WeightSource
from .device import Device
from .kernels import ExpertWeights
from .linear import Linear
from .lora import Lora, Projection
from .norm import NormConfig, RmsNorm
from .quantization import BFLOAT16, LinearMethod, MethodChooser
from .recipes import Experts, Floats, HeldTable, Mapped, Recipe, Rows, Swiglu
from .shard import Shard

_log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class Loader:
    source: WeightSource
    method_for: MethodChooser
    device: Device
    shard: Shard
    hidden_size: int
    norm: NormConfig
    prefix: str = ""
    hold: Callable[[Recipe], Any] | None = None
    """Gives the weight for a recipe. By default it is made anew."""
    loras: list[Lora] = attrs.field(factory=list)
    """The places for adapters in all that has been loaded, here and `within`."""

    def within(self, name: str) -> "Loader":
        return attrs.evolve(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source.sizes

    def tensor(self, name: str, *shape: int, expert: int | None = None) -> TensorSlice:
        """All rows of a tensor, or of one expert's matrix in it. A wrong shape is refused before memory is taken."""
        whole = TensorSlice(self.prefix + name, shape, range(shape[0 if expert is None else 1]), expert)
        self.source.check(whole)
        return whole

    def floats(self, *parts: TensorSlice, derive: Callable[[torch.Tensor], torch.Tensor] | None = None) -> torch.Tensor:
        """The parts one after another, in FP32 on the device. `derive` turns them into what the kernel reads."""
        values: torch.Tensor = self._hold(Floats(parts, derive))
        return values

    def rms_norm(self, name: str, size: int | None = None) -> RmsNorm:
        """By default over the hidden size."""
        weight = self.tensor(f"{name}.weight", size or self.hidden_size)
        scale = self.floats(weight, derive=(lambda values: values + 1) if self.norm.zero_centered else None)
        return RmsNorm(scale, self.norm.eps)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """This rank's outputs of one projection."""
        return self.fused_linear(self.tensor(f"{name}.weight", outputs, inputs)[self.shard.of(outputs)], bias=bias)

    def fused_linear(self, *parts: TensorSlice, bias: bool = False, adapted: Sequence[Projection] = ()) -> Linear:
        """One layer with the outputs of all the parts. Neighbours in the same format become one matrix.

        `adapted` is for a layer whose adapters need not be laid out as the parts are.
        """
        groups = itertools.groupby(parts, self._layout)
        weights = [self._hold(Rows(method, list(group))) for (method, _), group in groups]
        biases = [TensorSlice(part.name.removesuffix("weight") + "bias", part.shape[:1], part.rows) for part in parts]
        lora = self.place(Lora(adapted or Projection.all_of(parts), parts[0].shape[-1]))
        return Linear(weights, self.shard, lora, self.floats(*biases) if bias else None)

    def swiglu(self, gate: TensorSlice, up: TensorSlice) -> Linear:
        """The layer that computes silu(gate(x)) * up(x), from matrices that `can_fuse`."""
        weight = self._hold(Swiglu(self.method_for(gate.name), (gate, up)))
        return Linear(
            [weight], self.shard, self.place(Lora(Projection.all_of([gate, up]), gate.shape[-1], swiglu=weight))
        )

    def experts(self, experts: Sequence[Sequence[TensorSlice]]) -> ExpertWeights:
        """A kernel takes one format for all experts. Those that differ in theirs are held as bfloat16."""
        method, *others = {self.method_for(part.name) for parts in experts for part in parts}
        if others:
            _log.warning("The experts in %s differ in their format, so they take 16 bits a weight", self.prefix[:-1])
        return self._hold(Experts(BFLOAT16 if others else method, experts))

    def mapped(self, name: str, shape: tuple[int, int], constants: Constants) -> HeldTable:
        """An n-gram table, which takes no memory. `constants` are those of its hash."""
        table: HeldTable = self._hold(Mapped([TensorSlice(self.prefix + name, shape, range(shape[0]))], constants))
        return table

    def place(self, lora: Lora) -> Lora:
        """List a place for adapters."""
        self.loras.append(lora)
        return lora

    def can_fuse(self, gate: TensorSlice, up: TensorSlice) -> bool:
        return self._layout(gate) == self._layout(up)

    def _hold(self, recipe: Recipe) -> Any:
        return self.hold(recipe) if self.hold else recipe.make(self.source, self.device)

    def _layout(self, part: TensorSlice) -> tuple[LinearMethod, bytes]:
        method = self.method_for(part.name)
        return method, method.input_order(part, self.source)
