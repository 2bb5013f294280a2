"""One layer: a mixer and an MLP, each of which adds to the residual stream."""

import torch

from .attention import Attention
from .forward_batch import ForwardBatch
from .gated_delta_net import GatedDeltaNet
from .loader import Loader
from .moe import load_mlp


class DecoderLayer:
    def __init__(self, load: Loader, mixer: Attention | GatedDeltaNet, number: int | None = None) -> None:
        config = load.config
        self._eps, self._mixer, self._mlp = config.eps, mixer, load_mlp(load.within("mlp"), number)
        self._mixer_norm = load.norm_scale("input_layernorm", config.hidden)
        self._mlp_norm = load.norm_scale("post_attention_layernorm", config.hidden)

    def _mixer_input(self, residual: torch.Tensor, step: ForwardBatch) -> torch.Tensor:
        normed = step.operand("normed", residual.shape[1])
        return step.kernels.rms_norm(residual, self._mixer_norm, self._eps, out=normed)

    def remember(self, residual: torch.Tensor, angles: torch.Tensor, step: ForwardBatch) -> None:
        """Compute only what later tokens need: the KV, or the recurrent state."""
        normed = self._mixer_input(residual, step)
        if isinstance(self._mixer, Attention):
            self._mixer.remember(normed, angles, step)
        else:
            self._mixer.add_to(residual, normed, angles, step)

    def add_to(self, residual: torch.Tensor, angles: torch.Tensor, step: ForwardBatch) -> None:
        normed, kernels = self._mixer_input(residual, step), step.kernels
        self._mixer.add_to(residual, normed, angles, step)
        kernels.rms_norm(residual, self._mlp_norm, self._eps, out=normed)
        self._mlp.add_to(residual, normed, step)
