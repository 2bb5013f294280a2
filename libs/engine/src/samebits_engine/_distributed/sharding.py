"""Which rank holds which shard. The ranks of one pipeline stage are neighbours, since they communicate the most."""

from .._api.options import EngineOptions
from .._checkpoint.config import ModelConfig
from .._layers.shard import Shard


def shard_of(rank: int, options: EngineOptions) -> Shard:
    pp_rank, tp_rank = divmod(rank, options.tensor_parallel)
    pp_size, tp_size = options.pipeline_parallel, options.tensor_parallel
    return Shard(mtp=options.speculate == "mtp", pp_rank=pp_rank, pp_size=pp_size, tp_rank=tp_rank, tp_size=tp_size)


def check_divisible(config: ModelConfig, options: EngineOptions) -> None:
    """Raises `ValueError` unless the model can be sharded evenly."""
    pp_size, tp_size, layers = options.pipeline_parallel, options.tensor_parallel, len(config.recurrent)
    if pp_size > layers:
        raise ValueError(f"pipeline_parallel is {pp_size}, but the model has only {layers} layers")
    sizes = {
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads if tp_size % config.kv_heads else 0,
        "linear_num_key_heads": config.delta.key_heads if config.delta else 0,
        "hidden_size": config.hidden,
        "intermediate_size": config.intermediate,
        "moe_intermediate_size": config.experts.size if config.experts else 0,
        "shared_expert_intermediate_size": config.experts.shared_size if config.experts else 0,
    }
    for name, size in sizes.items():
        if size % tp_size:
            raise ValueError(f"tensor_parallel is {tp_size}, which does not divide the model's {name} of {size}")
