"""Which rank holds what. The strips of a stage have neighbouring ranks, since they talk the most."""

from .._checkpoint import ModelConfig
from .._model import Share
from .._options import EngineOptions


def share_of(rank: int, options: EngineOptions) -> Share:
    stage, strip = divmod(rank, options.tensor_parallel)
    stages, strips = options.pipeline_parallel, options.tensor_parallel
    return Share(mtp=options.speculate == "mtp", stage=stage, stages=stages, strip=strip, strips=strips)


def check_divisible(config: ModelConfig, options: EngineOptions) -> None:
    """Raises `ValueError` unless the model can be shared out equally."""
    stages, strips, layers = options.pipeline_parallel, options.tensor_parallel, len(config.recurrent)
    if stages > layers:
        raise ValueError(f"pipeline_parallel is {stages}, but the model has only {layers} layers")
    sizes = {
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads if strips % config.kv_heads else 0,
        "linear_num_key_heads": config.delta.key_heads if config.delta else 0,
        "hidden_size": config.hidden,
        "intermediate_size": config.intermediate,
        "moe_intermediate_size": config.experts.size if config.experts else 0,
        "shared_expert_intermediate_size": config.experts.shared_size if config.experts else 0,
    }
    for name, size in sizes.items():
        if size % strips:
            raise ValueError(f"tensor_parallel is {strips}, which does not divide the model's {name} of {size}")
