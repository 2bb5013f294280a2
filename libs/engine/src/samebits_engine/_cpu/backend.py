"""Owns the weights, the pools and the threads.

Data is moved with numpy, not torch, whose own thread pool would compete with the kernels' for the cores.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path

import attrs
import psutil
import torch

import samebits_gdn_kernels
import samebits_row_kernels
from samebits_row_kernels import PAGE_TOKENS, Team, allocate

from .. import _model
from .._backend import Outcome, Pools, Span, Traits
from .._checkpoint import ModelConfig, Tensors, read_config, read_end_tokens, shard_digest
from .head import Head
from .steps import Steps

_CGROUP = Path("/sys/fs/cgroup")


def _fingerprint(config: ModelConfig, shards: Sequence[Path], quantize: str | None) -> str:
    versions = [part.ARITHMETIC_VERSION for part in (samebits_row_kernels, samebits_gdn_kernels, _model)]
    numerics = {
        "arithmetic": ["cpu", quantize or "bfloat16", *versions],
        "config": attrs.asdict(config, filter=attrs.filters.exclude("context")),
        "weights": sorted(map(shard_digest, shards)),
    }
    return "sb_" + hashlib.sha256(json.dumps(numerics, sort_keys=True).encode()).hexdigest()[:32]


class CpuBackend:
    def __init__(self, folder: Path, threads: int | None = None, quantize: str | None = None) -> None:
        config, end_tokens, tensors = read_config(folder), read_end_tokens(folder), Tensors(folder)
        self._team, dtype = Team(threads), torch.int8 if quantize else torch.bfloat16
        try:
            self._decoder = _model.Decoder(config, tensors, self._team, dtype)
        except BaseException:
            self._team.close()
            raise
        self.traits = Traits(
            fingerprint=_fingerprint(config, tensors.shards, quantize),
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

    def free_bytes(self) -> int:
        """In a container, the machine's free memory says nothing of what this process may take."""
        free, limit = psutil.virtual_memory().available, _CGROUP / "memory.max"
        if limit.exists() and (most := limit.read_text().strip()).isdigit():
            return max(0, min(free, int(most) - psutil.Process().memory_info().rss))
        return free

    def allocate(self, pools: Pools) -> None:
        self._running = pools.running
        self.kv = allocate(self._kv_shape(pools.pages), torch.bfloat16)
        self.states = allocate((pools.running + pools.snapshots, *self._decoder.state_shape))
        """The running slots, then the snapshots."""
        self._steps = Steps(self._decoder, pools, self.kv, self.states, self._team)
        self._head = Head(self._decoder, self._team)
        self._warm_up()

    def _warm_up(self) -> None:
        """Compile or load every kernel now rather than in the first request."""
        self._steps.run([Span(slot=0, start=0, tokens=[0], pages=[0])])
        self._head.warm_up()

    def begin(self, slot: int, snapshot: int | None) -> None:
        states = self.states.numpy()
        states[slot] = 0 if snapshot is None else states[self._running + snapshot]

    def forward(self, spans: Sequence[Span]) -> list[Outcome]:
        return self._head.outcomes(spans, self._steps.run(spans)) if spans else []

    def close(self) -> None:
        self._team.close()
        vars(self).update(dict.fromkeys(("kv", "states", "_steps", "_head", "_decoder")))
