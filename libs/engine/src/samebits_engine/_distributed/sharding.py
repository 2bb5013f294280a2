"""Which rank holds which shard. The ranks of one pipeline stage are neighbours, since they communicate the most."""

from .._api.options import EngineOptions
from .._layers.shard import Shard
from .._models.config import ModelConfig


def shard_of(rank: int, options: EngineOptions) -> Shard:
    pp_rank, tp_rank = divmod(rank, options.tensor_parallel)
    pp_size, tp_size = options.pipeline_parallel, options.tensor_parallel
    return Shard(mtp=options.speculate == "mtp", pp_rank=pp_rank, pp_size=pp_size, tp_rank=tp_rank, tp_size=tp_size)


def check_divisible(config: ModelConfig, options: EngineOptions) -> None:
    """Raises `ValueError` unless the model can be sharded evenly."""
    pp_size, tp_size, layers = options.pipeline_parallel, options.tensor_parallel, len(config.layers)
    if pp_size > layers:
        raise ValueError(f"pipeline_parallel is {pp_size}, but the model has only {layers} layers")
    sizes = config.attention.sharded_sizes(tp_size)
    for layer in config.layers:
        sizes |= layer.sharded_sizes(tp_size)
    sizes["hidden_size"] = config.hidden_size
    for name, size in sizes.items():
        if size % tp_size:
            raise ValueError(f"tensor_parallel is {tp_size}, which does not divide the model's {name} of {size}")
