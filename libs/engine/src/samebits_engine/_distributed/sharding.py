"""Which rank holds which shard. Those that communicate the most are neighbours: a stage's, and in it a context group's.

A context group shares out the KV of one tensor-parallel shard of attention's heads. For all other weights its ranks
act as further tensor-parallel ranks, as far as the model's sizes allow. Beyond that, neighbours hold copies.
"""

from .._api.options import EngineOptions
from .._layers.attention import AttentionConfig
from .._layers.shard import Shard
from .._layers.sparse_attention import SparseAttentionConfig
from .._models.config import ModelConfig


def shard_of(rank: int, options: EngineOptions, config: ModelConfig) -> Shard:
    tp_size, cp_size = options.tensor_parallel, options.decode_context_parallel
    divisors = (count for count in range(cp_size, 0, -1) if cp_size % count == 0)
    cp_shards = next((count for count in divisors if not _undivided(config, tp_size * count)), 1)
    pp_rank, in_stage = divmod(rank, tp_size * cp_size)
    return Shard(
        mtp=options.speculate == "mtp",
        pp_rank=pp_rank,
        pp_size=options.pipeline_parallel,
        tp_rank=in_stage // (cp_size // cp_shards),
        tp_size=tp_size * cp_shards,
        cp_rank=in_stage % cp_size,
        cp_size=cp_size,
        cp_shards=cp_shards,
    )


def check_layout(config: ModelConfig, options: EngineOptions) -> None:
    """Raises `ValueError` unless the model can be spread over the ranks."""
    pp_size, tp_size, layers = options.pipeline_parallel, options.tensor_parallel, len(config.layers)
    if pp_size > layers:
        raise ValueError(f"pipeline_parallel is {pp_size}, but the model has only {layers} layers")
    if size := _undivided(config, tp_size):
        raise ValueError(f"tensor_parallel is {tp_size}, which does not divide the model's {size}")
    if (cp_size := options.decode_context_parallel) == 1:
        return
    if config.find(SparseAttentionConfig):
        raise ValueError(
            f"decode_context_parallel is {cp_size}, but the model has sparse attention, whose splits are of chosen "
            "tokens and so belong to no rank; pipeline_parallel divides its KV"
        )
    if not any(isinstance(layer.mixer, AttentionConfig) for layer in config.layers):
        raise ValueError(f"decode_context_parallel is {cp_size}, but the model has no attention layer, and so no KV")


def _undivided(config: ModelConfig, tp_size: int) -> str | None:
    """The first size that does not divide into that many shards."""
    sizes = config.attention.sharded_sizes(tp_size)
    for layer in config.layers:
        sizes |= layer.sharded_sizes(tp_size)
    sizes["hidden_size"] = config.hidden_size
    return next((f"{name} of {size}" for name, size in sizes.items() if size % tp_size), None)
