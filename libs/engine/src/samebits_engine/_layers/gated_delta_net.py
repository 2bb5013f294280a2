"""Gated DeltaNet (GDN): linear attention with a recurrent state, after a short causal convolution."""

import functools
import itertools
from collections.abc import Sequence
from typing import ClassVar, Self

import attrs
import torch

from .._api.validators import one_of
from .._checkpoint.hf_config import HfConfig
from .._checkpoint.weight_source import TensorSlice
from .cache_spec import CacheSpec, LayerCache, Scope
from .forward_batch import ForwardBatch
from .kernels import Activation
from .linear import ALIGNMENT
from .loader import Loader
from .lora import Projection
from .shard import Shard

CONV_WIDTH = 4
_DECAY = "A_log", "dt_bias"
_BFLOAT16_ALIGNMENT = 8  # A GPU's kernels need k to start at a multiple of 16 bytes.


@attrs.frozen(kw_only=True)
class GdnConfig:
    module: ClassVar[str] = "linear_attn"
    norm_name: ClassVar[str] = "norm"
    norm_eps: ClassVar[float | None] = None
    """Of the output's norm, if that does not take the model's."""
    output_name: ClassVar[str] = "out_proj"

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    """These two are the sizes of one head."""
    output_gate: Activation = "silu"
    allow_neg_eigval: bool = False
    """Doubles beta, so that a token can flip the state along its key as well as erase it."""

    @classmethod
    def read(cls, hf: HfConfig) -> Self:
        hf.require(linear_conv_kernel_dim=CONV_WIDTH)
        key_heads = hf.size("linear_num_key_heads")
        gate = hf.get("output_gate_type", one_of("silu", "swish", "sigmoid"), "silu")
        return cls(
            num_key_heads=key_heads,
            num_value_heads=hf.size("linear_num_value_heads", multiple=key_heads),
            key_dim=hf.size("linear_key_head_dim"),
            value_dim=hf.size("linear_value_head_dim", multiple=ALIGNMENT),
            output_gate="sigmoid" if gate == "sigmoid" else "silu",
        )

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """The convolution's channels for q, k and v."""
        keys = self.num_key_heads * self.key_dim
        return keys, keys, self.num_value_heads * self.value_dim

    @property
    def head_sizes(self) -> tuple[int, int, int, int]:
        return self.num_key_heads, self.num_value_heads, self.key_dim, self.value_dim

    def sharded(self, shard: Shard) -> Self:
        """With only one rank's heads."""
        key_heads, value_heads = shard.size(self.num_key_heads), shard.size(self.num_value_heads)
        return attrs.evolve(self, num_key_heads=key_heads, num_value_heads=value_heads)

    def cache_specs(self) -> list[CacheSpec]:
        matrix = self.key_dim, self.value_dim
        return [
            CacheSpec(name="recurrent_state", scope=Scope.SEQUENCE, heads=(self.num_value_heads,), inner=matrix),
            CacheSpec(name="conv_state", scope=Scope.SEQUENCE, outer=(CONV_WIDTH - 1,), heads=self.qkv_sizes),
        ]

    def sharded_sizes(self, tp_size: int) -> dict[str, int]:
        return {"linear_num_key_heads": self.num_key_heads}

    def load(self, load: Loader) -> "GatedDeltaNet":
        return GatedDeltaNet(self, load)

    def input_rows(self, load: Loader) -> tuple[Sequence[TensorSlice], Sequence[Projection]]:
        """This rank's rows for q, k, v, z, a and b, in that order: in the checkpoint, and in an adapter."""
        shard, heads = load.shard, [load.shard.of(self.num_value_heads)]
        own = {"qkv": shard.of_sections(*self.qkv_sizes), "z": [shard.of(self.qkv_sizes[2])], "a": heads, "b": heads}
        parts = [_input_projection(name, self, load)[rows] for name, runs in own.items() for rows in runs]
        return parts, [_adapted_projection(name, runs, self, load.prefix) for name, runs in own.items()]

    def conv_tensors(self, load: Loader) -> Sequence[TensorSlice]:
        """Together they hold the convolution's channels, those of all ranks."""
        return [load.tensor("conv1d.weight", sum(self.qkv_sizes), 1, CONV_WIDTH)]


class GatedDeltaNet:
    def __init__(self, config: GdnConfig, load: Loader) -> None:
        shard, heads = load.shard, config.num_value_heads
        self._config, self._shard, self._eps = config.sharded(shard), shard, config.norm_eps or load.norm.eps
        self._make_open_chunks = load.device.kernels.open_chunks
        parts, adapted = config.input_rows(load)
        self._in_proj = load.fused_linear(*parts, adapted=adapted)
        qkv = self._config.qkv_sizes
        self._widths = [sum(qkv), qkv[2], shard.size(heads), shard.size(heads)]
        channels = shard.of_sections(*config.qkv_sizes)
        self._conv = load.floats(
            *config.conv_tensors(load), derive=lambda taps: torch.cat([taps[own, 0] for own in channels]).T.contiguous()
        )
        self._a_log, self._dt_bias = (load.floats(load.tensor(name, heads)[shard.of(heads)]) for name in _DECAY)
        self._norm = load.floats(load.tensor(f"{config.norm_name}.weight", config.value_dim))  # Never zero-centred.
        self._out_proj = load.linear(config.output_name, load.hidden_size, config.qkv_sizes[2])

    def bind(self, cache: LayerCache) -> None:
        self._recurrent_state, self._conv_state = cache.tensors["recurrent_state"], cache.tensors["conv_state"]
        self._open_chunks = self._make_open_chunks(cache.running, *self._config.head_sizes)

    def fill_cache(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        """The state needs nearly all of the layer's work."""
        self.forward(residual, x, angles, batch)

    def forward(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        config, shard, kernels = self._config, self._shard, batch.kernels
        projected = self._in_proj.forward(x, batch.operand("projected", self._in_proj.outputs), batch)
        qkv, z, a, b = projected.split(self._widths, dim=1)
        buffer = batch.buffer if config.qkv_sizes[0] % _BFLOAT16_ALIGNMENT else batch.operand
        convolved = buffer("convolved", qkv.shape[1])
        kernels.causal_conv(qkv, self._conv, self._conv_state, batch.recurrent, out=convolved)
        q, k, v = convolved.split(config.qkv_sizes, dim=1)
        q, k = (each.unflatten(1, (config.num_key_heads, config.key_dim)) for each in (q, k))
        v = v.unflatten(1, (config.num_value_heads, config.value_dim))

        mixed = batch.operand("mixed", self._out_proj.inputs)
        own, states = shard.own(mixed), (self._recurrent_state, batch.recurrent, self._open_chunks)
        inputs, gate_weights = (q, k, v, a, b), (self._a_log, self._dt_bias)
        kernels.gated_delta_rule(
            inputs, gate_weights, *states, allow_neg_eigval=config.allow_neg_eigval, out=own.view(v.shape)
        )
        kernels.rms_norm(own, self._norm, self._eps, gate=z, activation=config.output_gate, out=own)
        self._out_proj.forward(shard.gather(mixed, kernels), residual, batch, add=True)


def _input_projection(wanted: str, config: GdnConfig, load: Loader) -> TensorSlice:
    """`in_proj_qkv`, `_z`, `_a` or `_b`, from either layout."""
    separate, (fused, outputs, rows) = f"in_proj_{wanted}.weight", _in_fused_layout(wanted, config)
    if load.has(separate) or not load.has(f"{fused}.weight"):
        return load.tensor(separate, len(rows), load.hidden_size)
    return attrs.evolve(load.tensor(f"{fused}.weight", outputs, load.hidden_size), rows=rows)


def _adapted_projection(wanted: str, runs: Sequence[slice], config: GdnConfig, prefix: str) -> Projection:
    """An adapter may have either layout too, whichever its base has."""
    fused, _, rows = _in_fused_layout(wanted, config)
    layouts: dict[str, Sequence[int]] = {f"in_proj_{wanted}": range(len(rows)), fused: rows}
    return Projection({prefix + name: [whole[run] for run in runs] for name, whole in layouts.items()})


@functools.cache
def _in_fused_layout(wanted: str, config: GdnConfig) -> tuple[str, int, Sequence[int]]:
    """Qwen3-Next has `in_proj_qkvz` and `_ba`, with rows grouped by key head. The name, all rows, and those wanted."""
    ratio = config.num_value_heads // config.num_key_heads
    keys, values = config.key_dim, ratio * config.value_dim
    sizes = {"b": ratio, "a": ratio} if wanted in ("a", "b") else {"q": keys, "k": keys, "v": values, "z": values}
    starts, group = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False)), sum(sizes.values())
    rows = [
        head * group + starts[letter] + row
        for letter in wanted
        for head in range(config.num_key_heads)
        for row in range(sizes[letter])
    ]
    return f"in_proj_{''.join(sizes)}", config.num_key_heads * group, tuple(rows)
