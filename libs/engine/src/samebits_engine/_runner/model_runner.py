"""Owns the weights and the pools. A subclass adds what is particular to its device."""

import abc
import json
from collections.abc import Sequence
from pathlib import Path

import torch

import samebits_gdn_kernels
import samebits_row_kernels
from samebits_hicache import Copy, Move
from samebits_row_kernels import PAGE_TOKENS

from .. import _layers
from .._api.requests import Sampling
from .._backend import BackendInfo, PoolSizes, SamplingInput, ScheduledChunk, StepOutput, fingerprint_of
from .._checkpoint.config import ModelConfig, read_config, read_end_tokens
from .._checkpoint.digests import shard_digest
from .._checkpoint.weights import SafetensorsWeights
from .._layers.cache_layout import CacheLayout
from .._layers.device import Device
from .._layers.shard import Shard
from .._layers.transformer import Transformer, least_weights
from .graph_runner import GraphRunner
from .mtp_drafter import MtpDrafter
from .sampler import Sampler
from .state_pool import StatePool


def _numerics(config: ModelConfig, shards: Sequence[Path], arithmetic: Sequence[str | int]) -> dict[str, str]:
    versions = [part.ARITHMETIC_VERSION for part in (samebits_row_kernels, samebits_gdn_kernels, _layers)]
    settings = config.numerics()
    return {
        "arithmetic": " ".join(map(str, [*arithmetic, *versions])),
        "weights": " ".join(sorted(map(shard_digest, shards))),
    } | {f"config.{name}": json.dumps(value, sort_keys=True) for name, value in settings.items()}


class ModelRunner(abc.ABC):
    cheap_rows = 16
    skips_unread_rows = False
    """Whether a step that neither draws nor scores gets a shorter graph of its own."""

    def __init__(
        self, folder: Path, device: Device, arithmetic: Sequence[str | int], shard: Shard | None = None
    ) -> None:
        """`arithmetic` names all about the device that may change a bit. Pages and states are those of the `share`."""
        config, end_tokens = read_config(folder), read_end_tokens(folder)
        tensors = SafetensorsWeights(folder, config)
        self.cache_layout = CacheLayout(config, shard or Shard())
        self._check_room(least_weights(config, tensors, self.cache_layout.shard))
        self.device, self._model = device, Transformer(config, tensors, device, self.cache_layout.shard)
        numerics = _numerics(config, tensors.shards, arithmetic)
        self.info = BackendInfo(
            fingerprint=fingerprint_of(numerics),
            numerics=numerics,
            vocabulary=config.vocabulary,
            context=config.context,
            end_tokens=end_tokens,
            page_tokens=PAGE_TOKENS,
            cut_grid=1,
            snapshot_grid=1,
            decode_equals_prefill=True,
            page_bytes=self.cache_layout.page_bytes,
            snapshot_bytes=self.cache_layout.state_bytes,
            mtp=self.cache_layout.shard.mtp,
            cheap_rows=self.cheap_rows,
        )

    def _check_room(self, weights: int) -> None:  # noqa: B027 (a GPU's allocator refuses by itself)
        """Raise `ValueError` if so many weights cannot be loaded."""

    @abc.abstractmethod
    def free_bytes(self) -> int: ...

    @abc.abstractmethod
    def host_buffer(self, size: int) -> memoryview: ...

    @abc.abstractmethod
    def copy_out(self, moves: Sequence[Move]) -> Copy: ...

    @abc.abstractmethod
    def copy_in(self, moves: Sequence[Move]) -> Copy: ...

    def allocate(self, pools: PoolSizes) -> None:
        device, mtp = self.device, self._model.mtp
        *heads, page = self.cache_layout.page_shape
        self._running = pools.running
        self.kv = device.zeros((*heads, pools.pages, page), torch.bfloat16)
        self._states = StatePool(pools, self.cache_layout.state_size, device)
        self.states = self._states.pool
        """The snapshots begin at row `_running`."""
        self._graph_runner = GraphRunner(self.cache_layout, pools, self.kv, self._states, device)
        self._sampler = Sampler(self._model, device)
        self._drafter = mtp and MtpDrafter(mtp, self._graph_runner, self._states, self._sampler, device)
        self._warm_up()

    def _warm_up(self) -> None:
        """Compile or load every kernel now rather than in the first request."""
        sample = SamplingInput(sampling=Sampling(), seed=0, choice=0, prompt=[0], output=[])
        chunks = [ScheduledChunk(slot=0, start=0, tokens=[0], pages=[0], sample=sample, top_logprobs=1, next_drafts=1)]
        hidden = self.hidden_states(chunks)
        if self.cache_layout.shard.is_last_stage:
            self.outputs(chunks, hidden)

    def begin(self, slot: int, snapshot: int | None) -> None:
        self._states.begin(slot, snapshot)

    def forward(self, chunks: Sequence[ScheduledChunk]) -> list[StepOutput]:
        try:
            return self.outputs(chunks, self.hidden_states(chunks)) if chunks else []
        except BaseException:
            self._states.abandon(chunks)
            raise

    @property
    def incoming(self) -> torch.Tensor:
        """Where a later stage of a pipeline expects the rows of the stage before."""
        return self._graph_runner.residual

    def hidden_states(self, chunks: Sequence[ScheduledChunk]) -> torch.Tensor:
        """The first half of `forward`: this rank's layers."""
        self._graph_runner.load(chunks)
        read = (
            self._drafter
            or not self.cache_layout.shard.is_last_stage
            or any(chunk.sample or chunk.targets for chunk in chunks)
        )
        whole = read or not self.skips_unread_rows
        return self._graph_runner.run(self._model.hidden_states if whole else self._model.remember)

    def outputs(self, chunks: Sequence[ScheduledChunk], hidden: torch.Tensor) -> list[StepOutput]:
        """The second half, on the last stage."""
        if self._drafter:
            self._drafter.follow(chunks, hidden)
        outputs = self._sampler.outputs(chunks, hidden)
        self.roll_back(chunks, [len(output.accepted) for output in outputs])
        return self._drafter.guess(chunks, outputs) if self._drafter else outputs

    def roll_back(self, chunks: Sequence[ScheduledChunk], accepted: Sequence[int]) -> None:
        """Roll back the drafts that were not accepted."""
        for chunk, count in zip(chunks, accepted, strict=True):
            self._states.roll_back(chunk, count)

    def close(self) -> None:
        vars(self).update(dict.fromkeys(("kv", "states", "_states", "_graph_runner", "_sampler", "_drafter", "_model")))
