"""Reads an adapter in PEFT's format, from a folder or from tensors. Every tensor is used or refused.

Only the vision tower's are skipped, since text never passes through it. If they would change it, the adapter says so.
The result shares no memory with the source.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import safetensors
import safetensors.torch
import torch

from .adapter import Adapter, LoraModule
from .files import CheckpointError, read_json
from .hf_config import HfConfig
from .peft_config import PeftConfig
from .weight_source import TOWER
from .weights import plain_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

Shapes = Mapping[str, tuple[int, ...]]
"""The matrices that may be adapted, by name: [outputs, inputs], or [experts, outputs, inputs]."""

_PEFT_PREFIX = "base_model.model."
_HALF = re.compile(r"(?P<path>.+)\.lora_(?P<half>[AB])(\.[^.]+)?\.weight")  # A live model names its adapter too.
_STACKED_EXPERTS = re.compile(r"(.+\.experts)(\.base_layer)?")
_HINTS = {
    "lora_magnitude_vector": "DoRA is not supported",
    "embed_tokens": "the embedding cannot be adapted or replaced",
    "lm_head": "the LM head cannot be replaced; if it is unchanged, save with save_embedding_layers=False",
    "bias": "biases cannot be adapted or replaced",
}


def read_peft_adapter(
    source: Path | Mapping[str, torch.Tensor], config: Mapping[str, Any] | None, shapes: Shapes
) -> Adapter:
    """`config` is as in `adapter_config.json`. A folder has its own, and tensors need one."""
    if isinstance(source, Path) == (config is not None):
        raise CheckpointError(f"an adapter is either a folder with its {CONFIG}, or tensors and a config")
    if isinstance(source, Path):
        if not source.is_dir():
            raise CheckpointError(f"{source} is not a folder; an adapter is one with {CONFIG} and {WEIGHTS}")
        settings = PeftConfig.read(HfConfig(source / CONFIG, read_json(source / CONFIG)))
        source = _read_tensors(source / WEIGHTS)
    else:
        settings = PeftConfig.read(HfConfig(Path("config"), dict(config or {})))

    modules: dict[str, LoraModule] = {}
    largest = 0
    for stored_path, (a, b) in _pairs(source).items():
        path = _parameter_path(stored_path, a, b, shapes)
        name = plain_name(path)
        if name not in shapes:
            raise _no_place(f"{stored_path}.lora_A")
        if name.endswith(".mlp.gate") and settings.targets_parameters:
            path += ".weight"  # The router is no linear layer to PEFT, so patterns see the name of its parameter.
        rank = settings.ranks.of(path)
        module = LoraModule(*_checked(stored_path, a, b, rank, shapes[name]), settings.scaling(path))
        if modules.setdefault(name, module) is not module:
            raise CheckpointError(f"the adapter has {name} twice")
        # PEFT doubles the rank of the experts' gate and up projections when it joins them.
        joined = name.endswith(".gate_up_proj") and rank == 2 * settings.ranks.default
        largest = max(largest, rank // 2 if joined else rank)
    if not modules:
        raise CheckpointError("the adapter has no tensors for the language model")
    return attrs.evolve(Adapter.of(modules, largest), changes_tower=_changes_tower(source))


def _is_of_tower(stored: str) -> bool:
    return plain_name(str(stored).removeprefix(_PEFT_PREFIX)).startswith(TOWER)


def _changes_tower(tensors: Mapping[str, torch.Tensor]) -> bool:
    """Training on text alone gives the tower no gradient, and so leaves each B at zero."""
    own = (tensor for name, tensor in tensors.items() if _is_of_tower(name) and ".lora_A." not in name)
    return any(not _holds_floats(tensor) or tensor.float().any() for tensor in own)


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """The file is read and not mapped, since a trainer may be about to overwrite it."""
    if not path.is_file():
        pickled = path.with_suffix(".bin")
        hint = f"; {pickled.name} is in a format that is not supported" if pickled.exists() else ""
        raise CheckpointError(f"{path.parent} holds no {path.name}{hint}")
    try:
        return safetensors.torch.load(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} cannot be read; is it cut short? {error}") from error
    except KeyError as error:
        raise CheckpointError(f"{path} holds a tensor of the type {error}, which is not supported") from error


def _pairs(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """A and B, by the path of their module in the base model."""
    found: dict[str, dict[str, torch.Tensor]] = {}
    for stored, tensor in sorted(tensors.items(), key=lambda item: str(item[0])):
        if _is_of_tower(stored):
            continue
        name = str(stored).removeprefix(_PEFT_PREFIX)
        if not (match := _HALF.fullmatch(name)):
            raise _no_place(name)
        if not _holds_floats(tensor):
            raise CheckpointError(f"the adapter's {name} must be a tensor of floats")
        halves = found.setdefault(match["path"], {})
        if match["half"] in halves:
            raise CheckpointError(f"the adapter has {match['path']}.lora_{match['half']} twice")
        halves[match["half"]] = tensor
    for path, halves in found.items():
        for missing in {"A", "B"} - halves.keys():
            raise CheckpointError(f"the adapter lacks {path}.lora_{missing}")
    return {path: (halves["A"], halves["B"]) for path, halves in found.items()}


def _holds_floats(tensor: object) -> bool:
    if not isinstance(tensor, torch.Tensor):
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_meta


def _no_place(name: str) -> CheckpointError:
    hint = next((f": {hint}" for word, hint in _HINTS.items() if word in name.split(".")), "")
    return CheckpointError(f"the model has no place for the adapter's {name}{hint}")


def _parameter_path(path: str, a: torch.Tensor, b: torch.Tensor, shapes: Shapes) -> str:
    """PEFT names neither of the stacked experts' two parameters, so they are told apart by their shapes."""
    if not (match := _STACKED_EXPERTS.fullmatch(path)):
        return path
    down = f"{match[1]}.down_proj"
    is_down = shapes.get(plain_name(down), ())[1:] == (*b.shape[:1], *a.shape[1:])
    return down if is_down else f"{match[1]}.gate_up_proj"


def _checked(
    path: str, a: torch.Tensor, b: torch.Tensor, rank: int, shape: tuple[int, ...]
) -> tuple[torch.Tensor, torch.Tensor]:
    *stacked, outputs, inputs = shape
    experts = stacked[0] if stacked else 1
    for half, tensor, expected in (("A", a, [experts * rank, inputs]), ("B", b, [outputs, experts * rank])):
        if list(tensor.shape) != expected:
            raise CheckpointError(
                f"the adapter's {path}.lora_{half} has the shape {list(tensor.shape)}, "
                f"but the model and a rank of {rank} call for {expected}"
            )
    a, b = (each.detach().to("cpu", torch.float32, copy=True).contiguous() for each in (a, b))
    if stacked:  # A's rows go expert by expert, but B's columns go rank by rank.
        return a.view(experts, rank, inputs), b.view(outputs, rank, experts).permute(2, 0, 1).contiguous()
    return a, b
