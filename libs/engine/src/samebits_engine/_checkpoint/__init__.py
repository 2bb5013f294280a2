"""Finding a checkpoint and reading it. Where its configuration and its tensors disagree, both are named."""

from .config import ModelConfig, read_config, read_end_tokens
from .digests import shard_digest
from .files import CheckpointError, CheckpointUnavailableError, fetch_checkpoint
from .tensors import Tensors

__all__ = [
    "CheckpointError",
    "CheckpointUnavailableError",
    "ModelConfig",
    "Tensors",
    "fetch_checkpoint",
    "read_config",
    "read_end_tokens",
    "shard_digest",
]
