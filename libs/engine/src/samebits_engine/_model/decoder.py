"""The stack of layers. Weights are bfloat16; activations and the residual stream are FP32."""

import torch

from .._checkpoint import CheckpointError, ModelConfig, Tensors
from .attention import Attention, scaled_frequencies
from .delta import GatedDelta, state_sizes
from .device import Device, Kernels
from .loader import Loader
from .step import Step


class _Layer:
    def __init__(self, load: Loader, number: int) -> None:
        config, mlp = load.config, load.within("mlp")
        self._eps = config.eps
        index = config.recurrent[:number].count(config.recurrent[number])
        self._mixer_norm = load.norm_scale("input_layernorm", config.hidden)
        self._mixer = (
            GatedDelta(load.within("linear_attn"), config.delta, index)
            if config.delta and config.recurrent[number]
            else Attention(load.within("self_attn"), index)
        )
        self._mlp_norm = load.norm_scale("post_attention_layernorm", config.hidden)
        gate, up = (mlp.read(f"{name}_proj.weight", config.intermediate, config.hidden) for name in ("gate", "up"))
        self._expand = load.device.kernels.swiglu_weight(gate, up)
        self._contract = mlp.stacked(config.intermediate, down_proj=config.hidden)

    def add_to(self, residual: torch.Tensor, angles: torch.Tensor, step: Step) -> None:
        normed, kernels = step.operand("normed", residual.shape[1]), step.kernels
        kernels.rms_norm(residual, self._mixer_norm, self._eps, out=normed)
        self._mixer.add_to(residual, normed, angles, step)
        kernels.rms_norm(residual, self._mlp_norm, self._eps, out=normed)
        expanded = kernels.linear(normed, self._expand, out=step.operand("expanded", self._expand.outputs))
        kernels.linear(expanded, self._contract, out=residual, add=True)


class Decoder:
    def __init__(self, config: ModelConfig, tensors: Tensors, device: Device) -> None:
        self.config = config
        load = Loader(config, tensors, device)
        self._embedding = load.stacked(config.hidden, embed_tokens=config.vocabulary)
        self._layers = [_Layer(load.within(f"layers.{number}"), number) for number in range(len(config.recurrent))]
        self._norm = load.norm_scale("norm", config.hidden)
        self._head = self._embedding if config.tied_head else load.stacked(config.hidden, lm_head=config.vocabulary)
        self._frequencies = device.place(scaled_frequencies(config))
        if config.tied_head and "lm_head.weight" in tensors:
            _check_tied(tensors, config.vocabulary, config.hidden)
        tensors.check_all_read()

    @property
    def state_shape(self) -> tuple[int, int]:
        """Of one sequence's recurrent state: (layers, FP32 values of each)."""
        return sum(self.config.recurrent), sum(state_sizes(self.config.delta)) if self.config.delta else 0

    def hidden_states(self, step: Step) -> torch.Tensor:
        """[rows, hidden], before the final norm."""
        kernels = step.kernels
        residual = kernels.embed(step.tokens, self._embedding, out=step.buffer("residual", self.config.hidden))
        angles = step.buffer("angles", self.config.rope.dimensions).unflatten(1, (2, -1))
        kernels.rotary_angles(step.positions, self._frequencies, out=angles)
        for layer in self._layers:
            layer.add_to(residual, angles, step)
        return residual

    def logits(self, hidden: torch.Tensor, out: torch.Tensor, kernels: Kernels) -> None:
        """Overwrites `hidden`."""
        kernels.linear(kernels.rms_norm(hidden, self._norm, self.config.eps, out=hidden), self._head, out=out)


def _check_tied(tensors: Tensors, *shape: int) -> None:
    both = zip(tensors.pieces("lm_head.weight", *shape), tensors.pieces("embed_tokens.weight", *shape), strict=True)
    if not all(head.equal(embedding) for (_, head), (_, embedding) in both):
        raise CheckpointError("config.json sets tie_word_embeddings, but lm_head.weight differs from the embedding")
