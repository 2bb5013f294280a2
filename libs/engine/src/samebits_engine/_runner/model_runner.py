"""The back end for one rank. It owns the weights and the pools. A subclass adds what is particular to its device."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

import samebits_gdn_kernels
import samebits_row_kernels
from samebits_hicache import Copy, Move
from samebits_row_kernels import PAGE_TOKENS

from .. import _layers
from .._api.images import Image
from .._api.requests import Sampling
from .._backend import BackendInfo, PoolSizes, SamplingInput, ScheduledChunk, StepOutput, fingerprint_of
from .._checkpoint.adapter import Adapter
from .._checkpoint.formats import read_checkpoint
from .._checkpoint.weight_source import WeightSource
from .._layers.device import Device
from .._layers.shard import Shard
from .._models.adapters import read_adapter
from .._models.registry import model_config
from .._vision.reading import read_vision
from .adapter_pool import AdapterPool
from .cache_layout import CacheLayout
from .context_attention import ContextAttention
from .graph_runner import Adapted, GraphRunner, Pass
from .image_encodings import ImageEncodings, VisionOptions
from .memory_pool import MemoryPool
from .model_weights import ModelWeights
from .mtp_drafter import MtpDrafter
from .ngram_feeder import NgramFeeder
from .sampler import Sampler

_VERSIONED = samebits_row_kernels, samebits_gdn_kernels, _layers


class ModelRunner(abc.ABC):
    graph_runner_class: type[GraphRunner]
    sampler_class: type[Sampler]
    cheap_rows = 16
    skips_unread_rows = False
    """Whether a step that neither samples nor scores gets a shorter graph of its own."""
    has_own_int8 = False
    """Whether the kernels quantise to int8 in a way of their own, and not to a `QuantFormat`."""

    def __init__(
        self,
        path: Path,
        device: Device,
        arithmetic: Sequence[str | int],
        quantize: str | None,
        shard: Shard | None = None,
        weights: WeightSource | None = None,
        vision: VisionOptions | None = None,
    ) -> None:
        """`arithmetic` names all that may change a bit, beside the config and the weights.

        The weights are by default those of the checkpoint at `path`. Its vision tower is loaded only with `vision`.
        """
        checkpoint = read_checkpoint(path)
        self.config, self.shard, self.device = model_config(checkpoint.config), shard or Shard(), device
        self.cache_layout = CacheLayout(self.config, self.shard)
        self.info = BackendInfo(
            fingerprint="",  # Known once the weights have been read.
            vocabulary=self.config.vocab_size,
            context=self.config.rope.max_positions,
            end_tokens=checkpoint.end_tokens(),
            page_tokens=PAGE_TOKENS,
            cut_grid=1,
            snapshot_grid=1,
            decode_equals_prefill=True,
            page_bytes=self.cache_layout.page_bytes,
            snapshot_bytes=self.cache_layout.state_bytes,
            mtp=self.shard.mtp,
            cheap_rows=self.cheap_rows,
            running_extra_bytes=self.sampler_class.slot_bytes(self.config),
        )
        if (ranks := self.shard.cp_size) > 1:
            starts = device.kernels.split_starts(self.info.context)
            self.info = attrs.evolve(self.info, context_ranks=ranks, split_starts=starts)
        own_int8 = self.has_own_int8 and quantize == "int8"
        versions = " ".join(map(str, [*arithmetic, *(part.ARITHMETIC_VERSION for part in _VERSIONED)]))
        tower = read_vision(checkpoint, vision.mmproj) if vision else None
        self.mrope_section = tower.mrope_section if tower else None
        """If set before `allocate`, chunks may hold images. Ranks without the tower learn it from the one with it."""
        self.weights = ModelWeights(checkpoint, self.shard, device, versions, quantize, own_int8=own_int8, vision=tower)
        with contextlib.nullcontext(weights) if weights else contextlib.closing(checkpoint.open_weights()) as source:
            self._model = self.weights.load(source, None if weights else path, self._check_room)
        self._images = vision and self.weights.tower and ImageEncodings(self.weights.tower, self.config, vision)
        self.name_weights()

    def update_weights(self, weights: Path | Mapping[str, torch.Tensor]) -> None:
        """Every weight keeps its address, and so every graph stays valid."""
        self.weights.update(weights)
        self.name_weights()

    def name_weights(self) -> None:
        """Bring `info` up to date with the weights."""
        numerics, kept = self.weights.numerics, self.weights.kept_mtp
        self.info = attrs.evolve(self.info, fingerprint=fingerprint_of(numerics), numerics=numerics, kept_mtp=kept)
        if images := self._images:
            vision = images.info(self.weights.vision_numerics)
            self.info = attrs.evolve(self.info, vision=vision, embedding_bytes=images.embedding_bytes)

    def encode_image(self, key: str, image: Image | None, tokens: int) -> bytes | None:
        assert self._images
        return self._images.encode(key, image, tokens)

    def drop_image(self, key: str) -> None:
        assert self._images
        self._images.drop(key)

    def read_adapter(self, source: Path | Mapping[str, Any], config: Mapping[str, Any] | None = None) -> Adapter:
        return read_adapter(source, config, self.config)

    def load_adapter(self, slot: int, adapter: Adapter | None) -> None:
        """None empties the slot. Raises `ValueError` if the adapter does not fit, and then changes no slot."""
        self._adapters.load(slot, adapter, self._check_adapter_room, self._record_adapted)

    def _check_adapter_room(self, size: int) -> None:  # noqa: B027 (as `_check_room`)
        """Raise `ValueError` if an adapter does not fit."""

    def _record_adapted(self) -> None:
        """Ranks that communicate compile in their first step instead: one without room would leave the rest waiting."""
        self._graph_runner.forget_adapted()
        if not self.shard.communicates:
            self._graph_runner.warm_up(Adapted(self._model.forward), self._step_tokens)
            if self._model.adapts_lm_head:
                self._sampler.warm_up_adapted()

    def _check_room(self, weight_bytes: int) -> None:  # noqa: B027 (a GPU's allocator refuses by itself)
        """Raise `ValueError` if the weights do not fit."""

    @abc.abstractmethod
    def free_bytes(self) -> int: ...

    @abc.abstractmethod
    def host_buffer(self, size: int) -> memoryview: ...

    @abc.abstractmethod
    def copy_out(self, moves: Sequence[Move]) -> Copy: ...

    @abc.abstractmethod
    def copy_in(self, moves: Sequence[Move]) -> Copy: ...

    def allocate(self, pools: PoolSizes) -> None:
        self._make_pools(pools)
        self._bind(pools)

    def _make_pools(self, pools: PoolSizes) -> None:
        self.memory = MemoryPool(self.cache_layout, pools, self.device)

    def _bind(self, pools: PoolSizes) -> None:
        """Join the model to the pools. Graphs hold the addresses of both, so they are recorded anew."""
        device, mtp, states = self.device, self._model.mtp, self.memory.states
        self._model.bind(self.memory.layers)
        self._sampler = self.sampler_class(self._model, device, pools)
        shares_kv = self.shard.context_group and self.cache_layout.page_bytes
        context = ContextAttention(self.cache_layout, pools, device) if shares_kv else None
        self._graph_runner = self.graph_runner_class(
            self.config, pools, states, self._sampler.sampled_tokens, device, self.mrope_section, context
        )
        self._drafter = mtp and MtpDrafter(mtp, self._graph_runner, states, self._sampler, device)
        self._feeders = [NgramFeeder(each, self._graph_runner.tokens, states, device) for each in self._model.ngrams]
        self._adapters = AdapterPool(self._model.loras, pools, device.kernels, self._graph_runner.buffers)
        self._step_tokens = pools.step_tokens
        self._warm_up(pools)

    def _warm_up(self, pools: PoolSizes) -> None:
        """Compile or load every kernel, and capture every CUDA graph, now rather than in a request."""
        self._graph_runner.warm_up(self._model.forward, pools.step_tokens)
        if mtp := self._model.mtp:
            self._graph_runner.warm_up(mtp.fill_cache, pools.step_tokens)
            self._graph_runner.warm_up(mtp.forward, min(pools.running, pools.step_tokens))
        if self.shard.is_last_stage:
            self._sampler.warm_up()
        if self._images:
            self._images.warm_up()
        sample = SamplingInput(sampling=Sampling(), seed=0, choice=0, prompt=[0], output=[])
        chunks = [ScheduledChunk(slot=0, start=0, tokens=[0], pages=[0], sample=sample, top_logprobs=1, next_drafts=1)]
        hidden = self.hidden_states(chunks)
        if self.shard.is_last_stage:
            list(self.outputs(chunks, hidden))

    def begin(self, slot: int, snapshot: int | None) -> None:
        self.memory.states.begin(slot, snapshot)
        self._graph_runner.pages.known.forget(slot)
        self._sampler.begin(slot)

    def forward(self, chunks: Sequence[ScheduledChunk]) -> Iterable[StepOutput]:
        return self.outputs(chunks, self.hidden_states(chunks)) if chunks else []

    @property
    def incoming(self) -> torch.Tensor:
        """Where a later pipeline stage expects the hidden states of the stage before."""
        return self._graph_runner.residual

    def hidden_states(self, chunks: Sequence[ScheduledChunk]) -> torch.Tensor:
        """The first half of `forward`: this rank's layers."""
        read = self._drafter or not self.shard.is_last_stage or any(chunk.sample or chunk.targets for chunk in chunks)
        with self._abandoning(chunks):
            self._graph_runner.pages.known.count_step(chunks)
            self._graph_runner.load(chunks)
            for feeder in self._feeders:
                feeder.feed(chunks)
            compute: Pass = self._model.forward if read or not self.skips_unread_rows else self._model.fill_cache
            adapted = any(chunk.adapter is not None for chunk in chunks)
            return self._graph_runner.run(Adapted(compute) if adapted else compute)

    def outputs(self, chunks: Sequence[ScheduledChunk], hidden: torch.Tensor) -> Iterable[StepOutput]:
        """The second half, on the last stage. Only drafts make it wait for the device."""
        with self._abandoning(chunks):
            if self._drafter:
                self._drafter.fill_cache(chunks)
            pending = self._sampler.launch(chunks, hidden)
            for chunk in chunks:
                if chunk.follows_sample and chunk.snapshots:
                    ((_, snapshot),) = chunk.snapshots
                    self.memory.states.save(chunk.slot, snapshot)
            if not any(chunk.verify or chunk.next_drafts for chunk in chunks):
                return pending
            outputs = list(pending)
            self.roll_back(chunks, [len(output.accepted) for output in outputs])
            return self._drafter.propose(chunks, outputs, wait=not self.info.asynchronous) if self._drafter else outputs

    @contextlib.contextmanager
    def _abandoning(self, chunks: Sequence[ScheduledChunk]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.memory.states.abandon(chunks)
            raise

    def roll_back(self, chunks: Sequence[ScheduledChunk], accepted: Sequence[int]) -> None:
        """Roll back the drafts that were not accepted."""
        for chunk, count in zip(chunks, accepted, strict=True):
            self.memory.states.roll_back(chunk, count)

    def close(self) -> None:
        vars(self).update(
            dict.fromkeys(
                (
                    "memory",
                    "_graph_runner",
                    "_sampler",
                    "_drafter",
                    "_feeders",
                    "_adapters",
                    "_model",
                    "_images",
                    "weights",
                )
            )
        )
