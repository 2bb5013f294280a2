"""The kernels that layers call. `samebits_row_kernels` and `samebits_gdn_kernels` document those of the same names."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from samebits_row_kernels import QuantFormat, QuantizedMatrix

from .vision_kernels import VisionKernels

Activation = Literal["silu", "sigmoid"]
Matrix: TypeAlias = Tensor | QuantizedMatrix
WeightType: TypeAlias = torch.dtype | QuantFormat

# Each device has its own classes for these. Layers only hand them back to the kernels that made them.
Weight: TypeAlias = Any
ExpertWeights: TypeAlias = Any
LoraWeights: TypeAlias = Any
PagedBatch: TypeAlias = Any
StateBatch: TypeAlias = Any
OpenChunks: TypeAlias = Any


class Kernels(Protocol):
    """Bound to one device, and on a CPU to the threads or the graph that runs them."""

    @property
    def vision(self) -> VisionKernels: ...

    def empty_weight(self, outputs: int, inputs: int, dtype: WeightType, /) -> Weight: ...

    def fill_weight(self, weight: Weight, first: int, rows: Matrix, /) -> None: ...

    def empty_swiglu(self, outputs: int, inputs: int, dtype: WeightType, /) -> Weight: ...

    def fill_swiglu(self, weight: Weight, gate: Matrix, up: Matrix, /) -> None: ...

    def empty_experts(
        self, experts: int, outputs: int, inputs: int, dtype: WeightType, /, *, gated: bool
    ) -> ExpertWeights: ...

    def fill_expert(self, weights: ExpertWeights, expert: int, /, *matrices: Matrix) -> None: ...

    def lora_weights(
        self, slots: int, widths: Sequence[int], inputs: int, rank: int, /, *, experts: int | None
    ) -> LoraWeights: ...

    def paged_batch(self, starts: Tensor, positions: Tensor, pages: Tensor, /) -> PagedBatch: ...

    def state_batch(
        self, starts: Tensor, states: Tensor, snapshots: Tensor, positions: Tensor, running: Tensor, /
    ) -> StateBatch:
        """For each sequence its first row, its state's row in the pool, its first position and its running slot."""

    def open_chunks(
        self, running: int, key_heads: int, value_heads: int, key_size: int, value_size: int, /
    ) -> OpenChunks | None:
        """One layer's buffers for the unfinished chunk of each running sequence, if the delta rule is chunked."""

    def call(self, function: Callable[[], None], /) -> None:
        """Run a function on the device's tensors, in order with the kernels."""

    def embed(self, tokens: Tensor, weight: Weight, /, *, out: Tensor) -> Tensor: ...

    def replace_rows(self, x: Tensor, source: Tensor, flags: Tensor, /) -> None: ...

    def linear(self, x: Tensor, weight: Weight, /, *, out: Tensor | None = None, add: bool = False) -> Tensor: ...

    def add_bias(self, x: Tensor, bias: Tensor, /) -> None: ...

    def add_lora(
        self,
        x: Tensor,
        weights: LoraWeights,
        adapters: Tensor,
        out: Tensor,
        /,
        *,
        chosen: Tensor | None = None,
        swiglu: Tensor | None = None,
    ) -> None: ...

    def silu_and_mul(self, gate: Tensor, up: Tensor, /) -> None: ...

    def rms_norm(
        self,
        x: Tensor,
        scale: Tensor,
        eps: float,
        /,
        *,
        gate: Tensor | None = None,
        activation: Activation = "silu",
        out: Tensor | None = None,
    ) -> Tensor: ...

    def norm_streams(self, x: Tensor, scale: Tensor, eps: float, /, *, out: Tensor | None = None) -> Tensor: ...

    def scaled_silu(self, x: Tensor, scale: float, /, *, out: Tensor | None = None) -> Tensor: ...

    def mix_streams(self, x: Tensor, gates: Tensor, /, *, out: Tensor, clear: Tensor | None = None) -> Tensor: ...

    def spread(self, x: Tensor, streams: Tensor, /, *, gates: Tensor | None = None, add: bool = True) -> None: ...

    def gate_value(self, q: Tensor, k: Tensor, value: Tensor, /, *, out: Tensor | None = None) -> Tensor: ...

    def rotary_angles(
        self,
        positions: Tensor,
        frequencies: Tensor,
        /,
        *,
        scale: float = 1.0,
        mrope_section: tuple[int, int, int] | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...

    def rotate(self, x: Tensor, angles: Tensor, /) -> None: ...

    def store_kv(self, k: Tensor, v: Tensor, cache: Tensor, batch: PagedBatch, /) -> None: ...

    def attend(
        self,
        q: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        /,
        *,
        gate: Tensor | None,
        skip_first: bool = False,
        out: Tensor,
    ) -> Tensor: ...

    def split_starts(self, tokens: int, /) -> list[int]: ...

    def attend_splits(
        self,
        q: Tensor,
        cache: Tensor,
        work: Tensor,
        pages: Tensor,
        partials: Tensor,
        /,
        *,
        most_rows: int,
        skip_first: bool = False,
    ) -> None: ...

    def merge_partials(
        self, partials: Tensor, starts: Tensor, slots: Tensor, /, *, gate: Tensor | None, out: Tensor
    ) -> None: ...

    def pool_keys(
        self,
        k: Tensor,
        angles: Tensor,
        scale: Tensor,
        eps: float,
        pooled: Tensor,
        batch: PagedBatch,
        states: Tensor,
        slots: Tensor,
        snapshots: Tensor,
        /,
        *,
        pool: int,
        skip_first: bool = False,
    ) -> None:
        """`slots` and `snapshots` are the attributes of a `StateBatch`."""

    def choose_tokens(
        self,
        q: Tensor,
        pooled: Tensor,
        batch: PagedBatch,
        /,
        *,
        pool: int,
        budget: int,
        skip_first: bool = False,
        out: Tensor | None = None,
    ) -> Tensor: ...

    def store_token_kv(self, k: Tensor, v: Tensor, cache: Tensor, batch: PagedBatch, /) -> None: ...

    def attend_chosen(
        self, q: Tensor, cache: Tensor, batch: PagedBatch, chosen: Tensor, /, *, gate: Tensor | None, out: Tensor
    ) -> Tensor: ...

    def route(
        self, logits: Tensor, top: int, /, *, normalize: bool, live: Tensor, out: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]: ...

    def expert_linear(self, x: Tensor, weights: ExpertWeights, chosen: Tensor, /, *, out: Tensor) -> Tensor: ...

    def add_experts(
        self, out: Tensor, products: Tensor, shares: Tensor, shared: Tensor | None = None, gate: Tensor | None = None, /
    ) -> None: ...

    def causal_conv(
        self, x: Tensor, weight: Tensor, states: Tensor, batch: StateBatch, /, *, out: Tensor | None = None
    ) -> Tensor: ...

    def dilated_conv(
        self,
        x: Tensor,
        weight: Tensor,
        states: Tensor,
        batch: StateBatch,
        /,
        *,
        dilation: int,
        out: Tensor | None = None,
    ) -> Tensor: ...

    def gated_delta_rule(
        self,
        inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
        gate_weights: tuple[Tensor, Tensor],
        states: Tensor,
        batch: StateBatch,
        open_chunks: OpenChunks | None,
        /,
        *,
        allow_neg_eigval: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """`inputs` is (q, k, v, a, b) and `gate_weights` is (a_log, dt_bias), as for `gates`. May overwrite a and b.

        With `open_chunks`, a state inside a chunk is complete only together with them.
        """
