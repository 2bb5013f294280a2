"""Owns the weights and the pools. A subclass adds what is particular to its device."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import attrs
import torch

import samebits_gdn_kernels
import samebits_row_kernels
from samebits_row_kernels import PAGE_TOKENS

from .. import _model
from .._backend import Outcome, Pools, Span, Traits, fingerprint_of
from .._checkpoint import ModelConfig, Tensors, read_config, read_end_tokens, shard_digest
from .head import Head
from .steps import Steps


def _numerics(config: ModelConfig, shards: Sequence[Path], arithmetic: Sequence[str | int]) -> dict[str, str]:
    versions = [part.ARITHMETIC_VERSION for part in (samebits_row_kernels, samebits_gdn_kernels, _model)]
    settings = attrs.asdict(config, filter=attrs.filters.exclude("context"))
    return {
        "arithmetic": " ".join(map(str, [*arithmetic, *versions])),
        "weights": " ".join(sorted(map(shard_digest, shards))),
    } | {f"config.{name}": json.dumps(value, sort_keys=True) for name, value in settings.items()}


class ModelBackend:
    def __init__(self, folder: Path, device: _model.Device, arithmetic: Sequence[str | int]) -> None:
        """`arithmetic` names all about the device that may change a bit."""
        config, end_tokens, tensors = read_config(folder), read_end_tokens(folder), Tensors(folder)
        self._device, self._decoder = device, _model.Decoder(config, tensors, device)
        numerics = _numerics(config, tensors.shards, arithmetic)
        self.traits = Traits(
            fingerprint=fingerprint_of(numerics),
            numerics=numerics,
            vocabulary=config.vocabulary,
            context=config.context,
            end_tokens=end_tokens,
            page_tokens=PAGE_TOKENS,
            cut_grid=1,
            snapshot_grid=1,
            decode_equals_prefill=True,
            page_bytes=math.prod(self._kv_shape(1)) * torch.bfloat16.itemsize,
            snapshot_bytes=math.prod(self._decoder.state_shape) * torch.float32.itemsize,
        )

    def _kv_shape(self, pages: int) -> tuple[int, ...]:
        config = self._decoder.config
        return config.recurrent.count(False), 2, config.kv_heads, pages, PAGE_TOKENS * config.head_size

    def allocate(self, pools: Pools) -> None:
        self._running = pools.running
        self.kv = self._device.zeros(self._kv_shape(pools.pages), torch.bfloat16)
        self.states = self._device.zeros((pools.running + pools.snapshots, *self._decoder.state_shape))
        """The running slots, then the snapshots."""
        self._steps = Steps(self._decoder, pools, self.kv, self.states, self._device)
        self._head = Head(self._decoder, self._device)
        self._warm_up()

    def _warm_up(self) -> None:
        """Compile or load every kernel now rather than in the first request."""
        self._steps.run([Span(slot=0, start=0, tokens=[0], pages=[0])])
        self._head.warm_up()

    def forward(self, spans: Sequence[Span]) -> list[Outcome]:
        return self._head.outcomes(spans, self._steps.run(spans)) if spans else []

    def close(self) -> None:
        vars(self).update(dict.fromkeys(("kv", "states", "_steps", "_head", "_decoder")))
