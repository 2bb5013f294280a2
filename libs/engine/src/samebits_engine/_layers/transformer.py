"""The stack of layers. Weights are bfloat16; activations and the residual stream are FP32."""

import torch

from .._checkpoint.config import ModelConfig
from .._checkpoint.files import CheckpointError
from .._checkpoint.weights import SafetensorsWeights
from .attention import Attention, scaled_frequencies
from .decoder_layer import DecoderLayer
from .device import Device, Kernels, Weight
from .forward_batch import ForwardBatch
from .gated_delta_net import GatedDeltaNet
from .loader import Loader
from .mtp import MtpModule
from .shard import Shard


class Transformer:
    """One rank's share of the model."""

    def __init__(self, config: ModelConfig, tensors: SafetensorsWeights, device: Device, shard: Shard) -> None:
        self.config, self.shard = config, shard
        load, numbers = Loader(config, tensors, device, shard), shard.layers(config)
        self._frequencies = device.place(scaled_frequencies(config))
        if _embeds(config, shard):
            self._embedding = load.stacked(config.hidden, embed_tokens=config.vocabulary)
        self._layers = [_load_layer(load, number, numbers.start) for number in numbers]
        if shard.is_last_stage:
            self._norm = load.norm_scale("norm", config.hidden)
            self._sampler = self._load_head(load)
        self.mtp = MtpModule(load, self._embedding, self._frequencies) if shard.has_mtp else None

        tensors.pass_over(f"layers.{number}." for number in range(len(config.recurrent)) if number not in numbers)
        tensors.pass_over(["embed_tokens.", "norm.", "lm_head."] + ([] if shard.has_mtp else ["mtp."]))
        tensors.check_all_read()

    def _load_head(self, load: Loader) -> Weight:
        config = self.config
        if not config.tied_head:
            read = load.stacked if config.vocabulary % self.shard.tp_size else load.strip
            return read(config.hidden, lm_head=config.vocabulary)
        if "lm_head.weight" in load.tensors:
            _check_tied(load.tensors, config.vocabulary, config.hidden)
        return self._embedding

    def hidden_states(self, step: ForwardBatch) -> torch.Tensor:
        """[rows, hidden], normed by the last stage. A later stage goes on from what is in `step.residual`."""
        residual, kernels = step.residual, step.kernels
        self._layers[-1].add_to(residual, self._all_but_last_layer(step), step)
        return (
            kernels.rms_norm(residual, self._norm, self.config.eps, out=residual)
            if self.shard.is_last_stage
            else residual
        )

    def remember(self, step: ForwardBatch) -> torch.Tensor:
        """Write the same KV and states as `hidden_states`, and skip the rest of the last layer. Returns junk rows."""
        self._layers[-1].remember(step.residual, self._all_but_last_layer(step), step)
        return step.residual

    def _all_but_last_layer(self, step: ForwardBatch) -> torch.Tensor:
        """Returns the rotary angles."""
        if self.shard.is_first_stage:
            step.kernels.embed(step.tokens, self._embedding, out=step.residual)
        angles = step.angles(self._frequencies)
        for layer in self._layers[:-1]:
            layer.add_to(step.residual, angles, step)
        return angles

    def logits(self, hidden: torch.Tensor, out: torch.Tensor, kernels: Kernels) -> None:
        self.shard.linear(hidden, self._sampler, out, kernels)


def least_weights(config: ModelConfig, tensors: SafetensorsWeights, shard: Shard) -> int:
    """How many values a `Decoder` will hold, but for the few that its strips each repeat."""
    split = [f"layers.{number}." for number in shard.layers(config)]
    if shard.is_last_stage and not config.tied_head:
        split.append("lm_head.")
    if shard.has_mtp:
        split.append("mtp.")
    whole = ["embed_tokens."] if _embeds(config, shard) else []
    return tensors.count_values(split) // shard.tp_size + tensors.count_values(whole)


def _embeds(config: ModelConfig, shard: Shard) -> bool:
    return shard.is_first_stage or shard.has_mtp or (shard.is_last_stage and config.tied_head)


def _load_layer(load: Loader, number: int, first: int) -> DecoderLayer:
    """`first` is the number of the rank's first layer."""
    config, load = load.config, load.within(f"layers.{number}")
    index = config.recurrent[first:number].count(config.recurrent[number])
    if config.delta and config.recurrent[number]:
        return DecoderLayer(load, GatedDeltaNet(load.within("linear_attn"), config.delta, index), number)
    return DecoderLayer(load, Attention(load.within("self_attn"), index), number)


def _check_tied(tensors: SafetensorsWeights, *shape: int) -> None:
    both = zip(tensors.pieces("lm_head.weight", *shape), tensors.pieces("embed_tokens.weight", *shape), strict=True)
    if not all(head.equal(embedding) for (_, head), (_, embedding) in both):
        raise CheckpointError("config.json sets tie_word_embeddings, but lm_head.weight differs from the embedding")
