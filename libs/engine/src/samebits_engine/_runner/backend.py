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

from .. import _model
from .._backend import Draw, Outcome, Pools, Span, Traits, fingerprint_of
from .._checkpoint import ModelConfig, Tensors, read_config, read_end_tokens, shard_digest
from .._requests import Sampling
from .guesser import Guesser
from .head import Head
from .states import States
from .steps import Steps


def _numerics(config: ModelConfig, shards: Sequence[Path], arithmetic: Sequence[str | int]) -> dict[str, str]:
    versions = [part.ARITHMETIC_VERSION for part in (samebits_row_kernels, samebits_gdn_kernels, _model)]
    settings = config.numerics()
    return {
        "arithmetic": " ".join(map(str, [*arithmetic, *versions])),
        "weights": " ".join(sorted(map(shard_digest, shards))),
    } | {f"config.{name}": json.dumps(value, sort_keys=True) for name, value in settings.items()}


class ModelBackend(abc.ABC):
    cheap_rows = 16
    skips_unread_rows = False
    """Whether a step that neither draws nor scores gets a shorter graph of its own."""

    def __init__(
        self, folder: Path, device: _model.Device, arithmetic: Sequence[str | int], share: _model.Share | None = None
    ) -> None:
        """`arithmetic` names all about the device that may change a bit. Pages and states are those of the `share`."""
        config, end_tokens = read_config(folder), read_end_tokens(folder)
        tensors = Tensors(folder, config)
        self.footprint = _model.Footprint(config, share or _model.Share())
        self._check_room(_model.least_weights(config, tensors, self.footprint.share))
        self.device, self._decoder = device, _model.Decoder(config, tensors, device, self.footprint.share)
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
            page_bytes=self.footprint.page_bytes,
            snapshot_bytes=self.footprint.state_bytes,
            mtp=self.footprint.share.mtp,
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

    def allocate(self, pools: Pools) -> None:
        device, predictor = self.device, self._decoder.predictor
        *heads, page = self.footprint.page_shape
        self._running = pools.running
        self.kv = device.zeros((*heads, pools.pages, page), torch.bfloat16)
        self._states = States(pools, self.footprint.state_size, device)
        self.states = self._states.pool
        """The snapshots begin at row `_running`."""
        self._steps = Steps(self.footprint, pools, self.kv, self._states, device)
        self._head = Head(self._decoder, device)
        self._guesser = predictor and Guesser(predictor, self._steps, self._states, self._head, device)
        self._warm_up()

    def _warm_up(self) -> None:
        """Compile or load every kernel now rather than in the first request."""
        draw = Draw(sampling=Sampling(), seed=0, choice=0, prompt=[0], output=[])
        spans = [Span(slot=0, start=0, tokens=[0], pages=[0], draw=draw, top_logprobs=1, guesses=1)]
        hidden = self.hidden_states(spans)
        if self.footprint.share.last:
            self.outcomes(spans, hidden)

    def begin(self, slot: int, snapshot: int | None) -> None:
        self._states.begin(slot, snapshot)

    def forward(self, spans: Sequence[Span]) -> list[Outcome]:
        try:
            return self.outcomes(spans, self.hidden_states(spans)) if spans else []
        except BaseException:
            self._states.abandon(spans)
            raise

    @property
    def incoming(self) -> torch.Tensor:
        """Where a later stage of a pipeline expects the rows of the stage before."""
        return self._steps.residual

    def hidden_states(self, spans: Sequence[Span]) -> torch.Tensor:
        """The first half of `forward`: this rank's layers."""
        self._steps.load(spans)
        read = self._guesser or not self.footprint.share.last or any(span.draw or span.targets for span in spans)
        whole = read or not self.skips_unread_rows
        return self._steps.run(self._decoder.hidden_states if whole else self._decoder.remember)

    def outcomes(self, spans: Sequence[Span], hidden: torch.Tensor) -> list[Outcome]:
        """The second half, on the last stage."""
        if self._guesser:
            self._guesser.follow(spans, hidden)
        outcomes = self._head.outcomes(spans, hidden)
        self.settle(spans, [len(outcome.accepted) for outcome in outcomes])
        return self._guesser.guess(spans, outcomes) if self._guesser else outcomes

    def settle(self, spans: Sequence[Span], accepted: Sequence[int]) -> None:
        """Roll back the drafts that were not accepted."""
        for span, count in zip(spans, accepted, strict=True):
            self._states.settle(span, count)

    def close(self) -> None:
        vars(self).update(dict.fromkeys(("kv", "states", "_states", "_steps", "_head", "_guesser", "_decoder")))
