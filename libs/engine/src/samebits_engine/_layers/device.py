"""What the model needs of the place where it runs. The CPU and Triton kernels have the same signatures."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from .._backend import SamplingInput

Result = TypeVar("Result")


class Weight(Protocol):
    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...


@attrs.frozen(kw_only=True, eq=False)
class Kernels:
    """The kernel libraries' functions of these names, already told where to run."""

    empty_weight: Callable[[int, int], Weight]
    swiglu_weight: Callable[[torch.Tensor, torch.Tensor], Weight]
    fill: Callable[[Any, int, torch.Tensor], None]
    unquantized_weight: Callable[[torch.Tensor], Weight]
    empty_experts: Callable[..., Weight]
    fill_expert: Callable[..., None]
    paged_batch: Callable[..., object]
    state_batch: Callable[..., object]
    call: Callable[[Callable[[], None]], None]
    """Runs a function on the device's tensors, in order with the kernels."""

    embed: Callable[..., torch.Tensor]
    linear: Callable[..., torch.Tensor]
    rms_norm: Callable[..., torch.Tensor]
    rotary_angles: Callable[..., torch.Tensor]
    rotate: Callable[..., None]
    store_kv: Callable[..., None]
    attend: Callable[..., torch.Tensor]
    log_softmax: Callable[..., torch.Tensor]
    top_tokens: Callable[..., torch.Tensor]
    sample: Callable[..., torch.Tensor]

    route: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    expert_linear: Callable[..., torch.Tensor]
    add_experts: Callable[..., None]

    causal_conv: Callable[..., torch.Tensor]
    gates: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    gated_delta_rule: Callable[..., torch.Tensor]


@attrs.frozen(eq=False)
class Table:
    """int32 values that are written to `host` and, once sent, read by kernels from `device`."""

    host: NDArray[np.int32]
    device: torch.Tensor


class Device(Protocol):
    kernels: Kernels
    """These run at once."""
    operand: torch.dtype
    """The type in which `linear` likes its inputs. It rounds them to bfloat16 either way."""
    logits_rows: int
    """How many rows of logits to compute at a time."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = ...) -> torch.Tensor: ...

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU tensor, where the kernels can read it."""

    def table(self, *shape: int) -> Table: ...

    def send(self, table: Table, *region: slice) -> None: ...

    def bucket(self, count: int) -> int:
        """The number of rows or sequences to record a step for. Those past `count` are padding."""

    def record(self, run: Callable[[Kernels], Result]) -> Callable[[], Result]:
        """A function that does what `run` does, on the same tensors, with as little Python as can be."""

    def copy(
        self, source: torch.Tensor, numbers: Sequence[int], out: torch.Tensor, places: Sequence[int] | None = None
    ) -> None:
        """out[places[i]] = source[numbers[i]], where `places` counts up from 0 by default."""

    def assign(self, target: torch.Tensor, source: torch.Tensor | None) -> None:
        """Copy a tensor of the same shape, or write zeros."""

    def pick(self, values: torch.Tensor, columns: Sequence[Sequence[int]]) -> list[list[float]]:
        """For each row, its values in some columns. All rows name equally many."""

    def process_logits(self, logits: torch.Tensor, samples: Sequence[SamplingInput]) -> None:
        """Apply each draw's bias, penalties and mask to its row."""
