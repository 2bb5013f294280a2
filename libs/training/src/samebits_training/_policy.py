"""The public `Policy`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self, cast

import torch
from torch import Tensor, nn

from samebits_engine import EngineOptions, Request, Sampling, fetch_checkpoint, modeling

from . import _lora, _matmul
from ._backend import choose_backend
from ._batch import Batch
from ._checkpoint import ADAPTER_CONFIG, Checkpoint
from ._linear import Matrix
from ._lora import LoraConfig
from ._transformer import Transformer

_LARGEST_SCALE = 1e30  # The sampler's limit on 1 / temperature.


class Policy(nn.Module):
    """A language model whose log-probabilities are differentiable, and equal the engine's on the same kind of device.

    Make one with `load`. Its parameters are named as in `transformers`.
    """

    def __init__(self, checkpoint: Checkpoint, *, interpreted: bool, chunked: bool) -> None:
        super().__init__()
        self._checkpoint, self._config = checkpoint, checkpoint.config
        self._interpreted, self._chunked = interpreted, chunked
        self._adapts: str | None = None
        """With an adapter, the base model's name."""
        self.model = Transformer(self._config, fused_gdn=checkpoint.fused_gdn)
        self.lm_head = None if checkpoint.tied else Matrix(self._config.hidden_size, self._config.vocab_size)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        lora: LoraConfig | str | os.PathLike[str] | None = None,
        device: str | None = None,
        gdn: str = "chunked",
        revision: str | None = None,
    ) -> Self:
        """`model` is a hub name or a folder of safetensors in floats. Raises `CheckpointError` as the engine does.

        With `lora`, which describes a new adapter or is the folder of a saved one, only the adapter is trained.
        `device` is `cpu` or `cuda`, and by default the engine's choice. `gdn` matters on a GPU, as the server's does.
        """
        if gdn not in ("chunked", "recurrent"):
            raise ValueError(f"gdn must be 'chunked' or 'recurrent', not {gdn!r}")
        device = modeling.choose_device(EngineOptions(device=device))
        interpreted = device == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
        with torch.device("cpu"), Checkpoint.open(fetch_checkpoint(model, revision=revision)) as (checkpoint, source):
            policy = cls(checkpoint, interpreted=interpreted, chunked=gdn == "chunked")
            adapter = None if lora is None else _lora.prepare(lora, policy, checkpoint.config)
            checkpoint.load(policy, source, torch.device("cpu" if interpreted else device), frozen=lora is not None)
        if adapter is not None:
            _lora.attach(adapter, policy)
            policy._adapts = os.fspath(model)
        return policy

    def logprobs(self, sequences: Iterable[Sequence[int] | Tensor], temperature: float = 1) -> list[Tensor]:
        """For each sequence of token ids, the FP32 log-probabilities of its tokens from the second on.

        They are the server's `processed_logprobs` at this temperature, and at 1 or 0 also its raw ones. No bit depends
        on the other sequences.
        """
        return cast(list[Tensor], self(sequences, temperature))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, sequences: Iterable[Sequence[int] | Tensor], temperature: float = 1) -> list[Tensor]:
        """`logprobs`, under the name that wrappers such as `DistributedDataParallel` call.

        `torch.compile` leaves it as it is, since compiled arithmetic would have other bits.
        """
        scale = min(1 / (Sampling(temperature=temperature).temperature or 1), _LARGEST_SCALE)
        if not (tokens := [self._checked(number, each) for number, each in enumerate(sequences)]):
            return []
        # Nothing follows a last token, so it needs no row. A lone one keeps its row, and so a part in the gradients.
        inputs, targets = (
            [each[: max(len(each) - 1, 1)] for each in tokens],
            [each[-max(len(each) - 1, 1) :] for each in tokens],
        )
        head = (self.lm_head or self.model.embed_tokens).weight
        backend = choose_backend(head.device, triton=head.is_cuda or self._interpreted, chunked=self._chunked)
        with torch.cuda.device_of(head):
            with torch.device("cpu"):
                batch = Batch(inputs, self._config, self._checkpoint.tables, backend)
            hidden = self.model(batch)
            logprobs = _matmul.token_logprobs(hidden, head, torch.cat(targets).to(head.device), scale, backend)
        rows = logprobs.split([len(each) for each in inputs])  # Views, which a caller could not change in place.
        return [own[: len(each) - 1].clone() for own, each in zip(rows, tokens, strict=True)]

    def gradient_checkpointing_enable(self) -> None:
        """Keep only each layer's input, and compute the layer again in the backward pass. No gradient changes."""
        self.model.gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.model.gradient_checkpointing = False

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint with which a server gives this policy's bits. With LoRA, write the adapter alone.

        A checkpoint's matrices are rounded to bfloat16. To go on training exactly, keep the `state_dict` too.
        Under FSDP, every rank must call this.
        """
        folder = Path(folder).expanduser()
        if (other := folder / (ADAPTER_CONFIG if self._adapts is None else "config.json")).exists():
            raise FileExistsError(
                f"{other} exists, and a checkpoint and an adapter cannot share a folder: "
                "transformers would apply the one to the other"
            )
        if self._adapts is None:
            self._checkpoint.save(self, folder)
        else:
            _lora.save(self, self._checkpoint, self._adapts, folder)

    def _checked(self, number: int, sequence: Sequence[int] | Tensor) -> Tensor:
        try:
            tokens = Request(sequence.tolist() if isinstance(sequence, Tensor) else sequence).prompt
        except ValueError as error:
            raise ValueError(f"sequence {number} is no list of token ids: {error}") from None
        if len(tokens) > (context := self._config.rope.max_positions):
            raise ValueError(f"sequence {number} has {len(tokens)} tokens, but the model's context holds {context}")
        if (largest := max(tokens)) >= self._config.vocab_size:
            raise ValueError(
                f"sequence {number} has the token {largest}, but the vocabulary has {self._config.vocab_size}"
            )
        return torch.tensor(tokens, device="cpu")
