"""The decoder-only stack that all families share: embedding, layers, final norm, LM head and MTP module."""

from collections.abc import Mapping

import attrs
import torch

from .._checkpoint.weight_source import EMBEDDING, LM_HEAD, NGRAM_TABLE, TensorSlice, WeightSource, head_is_embedding
from .._layers.cache_spec import LayerCache
from .._layers.forward_batch import ForwardBatch
from .._layers.kernels import Kernels
from .._layers.linear import Linear
from .._layers.loader import Loader
from .._layers.lora import Projection
from .._layers.quantization import MethodChooser
from .._layers.rotary import RotaryEmbedding
from .._layers.shard import Shard
from .._layers.streams import HyperConnection
from .._layers.streams_layer import StreamsLayer
from .config import ModelConfig

_MERGE = "hyper_connection_mixer"


class Transformer:
    """One rank's shard of the model."""

    def __init__(self, config: ModelConfig, load: Loader, *, tied: bool | None = None, skip_mtp: bool = False) -> None:
        """`tied` says whether this rank's LM head shares the embedding's matrix. By default the checkpoint does."""
        self.config, self.shard = config, (shard := load.shard)
        own = shard.layers(len(config.layers))
        self._rotary = RotaryEmbedding(config.rope, load.device)
        self.tied = tied = (shard.is_last_stage and is_tied(config, load.source)) if tied is None else tied
        if shard.is_first_stage or shard.has_mtp or tied:
            whole = load.tensor(_embedding_name(config, load.source), config.vocab_size, config.hidden_size)
            self._embedding = load.fused_linear(whole, adapted=_adapted(LM_HEAD if tied else EMBEDDING, whole))
        self._layers = {number: config.layers[number].load(load.within(f"layers.{number}")) for number in own}
        self.ngrams = [each.ngrams for each in self._layers.values() if isinstance(each, StreamsLayer) and each.ngrams]
        """This stage's n-gram embeddings, which must be fed before each pass."""
        if shard.is_last_stage:
            streams = config.streams
            self._final = (
                HyperConnection(streams, load.within(_MERGE), writes=False) if streams else load.rms_norm("norm")
            )
            self._lm_head = self._embedding if tied else self._load_lm_head(load)
        has_mtp = shard.has_mtp and not skip_mtp
        self.mtp = config.mtp.load(load.within("mtp"), self._embedding, self._rotary) if has_mtp else None
        self.loras = load.loras

    def _load_lm_head(self, load: Loader) -> Linear:
        """Every rank holds all of it, unless the ranks divide the vocabulary evenly."""
        size = self.config.vocab_size
        name = EMBEDDING if self.config.tie_word_embeddings and not load.has(LM_HEAD) else LM_HEAD
        whole = load.tensor(name, size, self.config.hidden_size)
        own = whole if size % self.shard.tp_size else whole[self.shard.of(size)]
        return load.fused_linear(own, adapted=_adapted(LM_HEAD, own))

    @property
    def adapts_lm_head(self) -> bool:
        """Whether an adapter for the LM head has ever been loaded. It leaves a tied embedding as it is."""
        return self.shard.is_last_stage and self._lm_head.lora.weights is not None

    def skipped_tensors(self) -> list[str]:
        """Prefixes of the tensors that belong to the model, but that this rank may not have read."""
        others = [f"layers.{number}." for number in range(len(self.config.layers)) if number not in self._layers]
        return [*others, EMBEDDING, "norm.weight", f"{_MERGE}.", LM_HEAD, *([] if self.mtp else ["mtp."])]

    def bind(self, caches: Mapping[int, LayerCache]) -> None:
        """By layer number. The MTP module counts as the layer after the last."""
        for number, layer in self._layers.items():
            layer.bind(caches[number])
        if self.mtp:
            self.mtp.bind(caches[len(self.config.layers)])

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        """On the last stage the LM head's inputs, and on others the `residual` that the next stage starts from."""
        residual, angles = self._inputs(batch)
        for layer in self._layers.values():
            layer.forward(residual, angles, batch)
        if not self.shard.is_last_stage:
            return residual
        if isinstance(self._final, HyperConnection):
            return self._final.read(residual, batch.buffer("merged", self.config.hidden_size), batch)
        return self._final.forward(residual, residual, batch.kernels)

    def fill_cache(self, batch: ForwardBatch) -> torch.Tensor:
        """Write the same KV and states as `forward`, but skip the rest of the last layer. The result is meaningless."""
        residual, angles = self._inputs(batch)
        *others, last = self._layers.values()
        for layer in others:
            layer.forward(residual, angles, batch)
        last.fill_cache(residual, angles, batch)
        return residual

    def logits(
        self, hidden: torch.Tensor, out: torch.Tensor, kernels: Kernels, adapters: torch.Tensor | None = None
    ) -> None:
        self._lm_head.project(hidden, out, kernels, adapters)

    def _inputs(self, batch: ForwardBatch) -> tuple[torch.Tensor, torch.Tensor]:
        if self.shard.is_first_stage and self.config.streams:
            self._embed(batch, embedded := batch.buffer("block output", self.config.hidden_size))
            batch.kernels.spread(embedded, batch.residual, add=False)
        elif self.shard.is_first_stage:
            self._embed(batch, batch.residual)
        return batch.residual, self._rotary.angles(batch)

    def _embed(self, batch: ForwardBatch, out: torch.Tensor) -> None:
        """`out` is [rows, hidden size]."""
        self._embedding.embed(batch.tokens, out, batch.kernels)
        if images := batch.images:
            batch.kernels.replace_rows(out, images.embeddings, images.is_image)


def min_weight_bytes(config: ModelConfig, source: WeightSource, method_for: MethodChooser, shard: Shard) -> int:
    """A lower bound on a `Transformer`'s memory. It leaves out the copies of the few tensors that every rank holds."""

    def size(*prefixes: str) -> float:
        names = (name for name in source.sizes if name.startswith(prefixes) and not name.endswith(NGRAM_TABLE))
        return sum(source.sizes[name] * method_for(name).bits_per_weight / 8 for name in names)

    sharded = size(*(f"layers.{number}." for number in shard.layers(len(config.layers))))
    sharded += size(LM_HEAD) if shard.is_last_stage and not config.tie_word_embeddings else 0
    sharded += size("mtp.") if shard.has_mtp else 0
    embeds = shard.is_first_stage or shard.has_mtp or (shard.is_last_stage and config.tie_word_embeddings)
    return int(sharded / shard.tp_size + (size(_embedding_name(config, source)) if embeds else 0))


def _adapted(name: str, part: TensorSlice) -> list[Projection]:
    """A tied matrix may be stored under either name, but an adapter goes by its use."""
    return Projection.all_of([attrs.evolve(part, name=name)])


def _embedding_name(config: ModelConfig, source: WeightSource) -> str:
    """A tied checkpoint may store the one matrix under either name."""
    as_lm_head = config.tie_word_embeddings and EMBEDDING not in source.sizes and LM_HEAD in source.sizes
    return LM_HEAD if as_lm_head else EMBEDDING


def is_tied(config: ModelConfig, source: WeightSource) -> bool:
    """Whether the LM head and the embedding are one matrix."""
    if not (config.tie_word_embeddings and {EMBEDDING, LM_HEAD} <= source.sizes.keys()):
        return config.tie_word_embeddings
    return head_is_embedding(source.read, (config.vocab_size, config.hidden_size))
