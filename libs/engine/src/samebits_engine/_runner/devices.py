"""Chooses the device and its runner. Each is imported only once chosen, since one needs numba and the other Triton."""

import importlib.util
import logging
import os
from pathlib import Path

import attrs
import torch

from .._api.options import EngineOptions, with_defaults
from .._layers.shard import Shard
from .host_memory import HostTiers
from .image_encodings import VisionOptions
from .model_runner import ModelRunner

_log = logging.getLogger(__package__)

_OLDEST_GPU = (8, 0)
_LARGE_GPU_BYTES = 60 << 30
_STEP_TOKENS, _STEP_TOKENS_ON_A_LARGE_GPU = 2048, 8192


def choose_device(options: EngineOptions) -> str:
    """The GPU, if there is one that can be used. Raises `ValueError` if the options need one and there is none."""
    if options.device == "cpu":
        return "cpu"
    obstacle = _obstacle()
    if options.needs_cuda:
        if obstacle and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(f"{options.needs_cuda} needs a GPU, but {obstacle}")
        return "cuda"
    if obstacle and torch.cuda.is_available():
        _log.warning("Running on the CPU, because %s", obstacle)
    return "cpu" if obstacle else "cuda"


def resolve_defaults(options: EngineOptions) -> EngineOptions:
    """Fill in the device and its defaults. A larger step is faster, but its activations take memory from the pools."""
    if choose_device(options) == "cpu":
        return attrs.evolve(options, device="cpu")
    large = torch.cuda.is_available() and torch.cuda.get_device_properties().total_memory >= _LARGE_GPU_BYTES
    step_tokens = _STEP_TOKENS_ON_A_LARGE_GPU if large else _STEP_TOKENS
    return with_defaults(attrs.evolve(options, device="cuda"), chunk_tokens=step_tokens, gdn="chunked")


def _obstacle() -> str | None:
    if not torch.cuda.is_available():
        return "torch finds none" if torch.version.cuda else "this build of torch has no CUDA"
    if (capability := torch.cuda.get_device_capability()) < _OLDEST_GPU:
        return "this GPU's compute capability is {}.{}, and bfloat16 takes {}.{}".format(*capability, *_OLDEST_GPU)
    return None if importlib.util.find_spec("triton") else "the package triton is not installed"


def load_runner(folder: Path, options: EngineOptions, shard: Shard, tiers: HostTiers | None = None) -> ModelRunner:
    """A CPU's runner leaves room for the `tiers`, which are by default those of the options."""
    has_tower = shard.is_first_stage and shard.tp_rank == shard.cp_rank == 0 and not options.language_model_only
    vision = VisionOptions.of(options) if has_tower else None  # Only on rank 0.
    if choose_device(options) == "cpu":
        from .cpu.runner import CpuRunner

        return CpuRunner(
            folder, options.threads, options.quantize, shard, tiers or HostTiers.of(options), vision=vision
        )
    from .cuda.runner import CudaRunner

    backend = CudaRunner(folder, options, shard, vision=vision)
    backend.check_accuracy()
    return backend
