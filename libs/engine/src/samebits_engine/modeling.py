"""What samebits-training takes from the engine, so that both read a checkpoint alike and call the same kernels.

Unlike the package's own names, these may change in any release. The trainer pins the engine's version.
"""

from collections.abc import Callable

import torch

import samebits_row_kernels

from ._checkpoint.formats import read_checkpoint
from ._checkpoint.mapped_table import MappedTable
from ._checkpoint.weight_source import EMBEDDING, LM_HEAD, NGRAM_TABLE, TensorSlice, WeightSource
from ._checkpoint.weights import plain_name, weight_files
from ._layers.attention import AttentionConfig
from ._layers.decoder_layer import DecoderLayerConfig
from ._layers.gated_delta_net import CONV_WIDTH, GdnConfig
from ._layers.kernels import Kernels
from ._layers.mlp import MlpConfig
from ._layers.moe import MoeConfig
from ._layers.ngram_embedding import NgramConfig
from ._layers.norm import NormConfig
from ._layers.olmo import OLMO_CORE_CONVS, OLMO_CORE_NORMS, OlmoAttentionConfig, OlmoGdnConfig, PostNormLayerConfig
from ._layers.sparse_attention import SparseAttentionConfig
from ._layers.streams import StreamsConfig
from ._layers.streams_layer import StreamsLayerConfig
from ._models.adapters import read_adapter
from ._models.config import ModelConfig
from ._models.registry import model_config
from ._models.transformer import is_tied
from ._runner.devices import choose_device

__all__ = [
    "CONV_WIDTH",
    "EMBEDDING",
    "LM_HEAD",
    "NGRAM_TABLE",
    "OLMO_CORE_CONVS",
    "OLMO_CORE_NORMS",
    "AttentionConfig",
    "DecoderLayerConfig",
    "GdnConfig",
    "Kernels",
    "MappedTable",
    "MlpConfig",
    "ModelConfig",
    "MoeConfig",
    "NgramConfig",
    "NormConfig",
    "OlmoAttentionConfig",
    "OlmoGdnConfig",
    "PostNormLayerConfig",
    "SparseAttentionConfig",
    "StreamsConfig",
    "StreamsLayerConfig",
    "TensorSlice",
    "WeightSource",
    "choose_device",
    "cpu_kernels",
    "is_tied",
    "model_config",
    "plain_name",
    "read_adapter",
    "read_checkpoint",
    "triton_kernels",
    "weight_files",
]

LogSoftmax = Callable[[torch.Tensor], torch.Tensor]


def cpu_kernels(team: "samebits_row_kernels.Team") -> tuple[Kernels, LogSoftmax]:
    from ._runner.cpu.kernels import CpuKernels

    kernels = CpuKernels(team)
    return kernels, lambda logits: kernels.log_softmax(logits, out=logits)


def triton_kernels(where: torch.device, *, chunked: bool) -> tuple[Kernels, LogSoftmax]:
    from samebits_row_kernels.triton import log_softmax

    from ._runner.cuda.kernels import TritonKernels

    return TritonKernels(where, chunked=chunked), lambda logits: log_softmax(logits, out=logits)
