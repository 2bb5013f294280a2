"""Making, attaching and saving LoRA adapters. They are saved in PEFT's format, and read by the engine's reader."""

import collections
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import attrs
import torch
from torch import Tensor, nn

from samebits_engine import CheckpointError, modeling

from ._checkpoint import ADAPTER_CONFIG, Checkpoint, short_name
from ._files import gathered, write_bytes, write_tensors
from ._linear import Experts, Linear, Lora

_ROUTER = ".mlp.gate"


def _names(value: Collection[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


@attrs.frozen(kw_only=True)
class LoraConfig:
    """A new adapter, in PEFT's words. It starts with B at zero, and so with the base model's log-probabilities."""

    r: int = attrs.field(default=16, validator=[attrs.validators.instance_of(int), attrs.validators.gt(0)])
    lora_alpha: float = attrs.field(default=32, validator=[attrs.validators.gt(0), attrs.validators.lt(10**30)])
    """The adapter's product is scaled by lora_alpha / r."""
    target_modules: Collection[str] = attrs.field(default=("all-linear",), converter=_names)
    """The ends of the names of linear layers, such as `q_proj`. `all-linear` is all but the LM head, the routers and
    the indexers of sparse attention."""
    target_parameters: Collection[str] = attrs.field(default=(), converter=_names)
    """Likewise for `experts.gate_up_proj`, `experts.down_proj` and the routers' `mlp.gate.weight`."""
    seed: int = 0
    """Of A's first values. torch's own generator is not used, so every rank and every run starts alike."""


@attrs.frozen
class _Target:
    """A matrix, or a stack of experts, that can have an adapter."""

    owner: nn.Module
    attribute: str
    """Where the owner keeps the adapter."""
    base: Tensor
    parameter: str | None
    """Its name in `target_parameters`, unless PEFT takes it for a linear layer."""

    @property
    def lora(self) -> Lora | None:
        lora: Lora | None = getattr(self.owner, self.attribute)
        return lora


def _targets(policy: nn.Module) -> dict[str, _Target]:
    """By the engine's names, such as `layers.0.self_attn.q_proj`."""
    found = {}
    for path, module in policy.named_modules():
        name = short_name(path)
        if isinstance(module, Linear):
            found[name] = _Target(module, "lora", module.weight, f"{name}.weight" if name.endswith(_ROUTER) else None)
        elif isinstance(module, Experts):
            for each, stack in module.named_parameters(recurse=False):
                found[f"{name}.{each}"] = _Target(module, f"{each}_lora", stack, f"{name}.{each}")
    return found


def prepare(
    lora: LoraConfig | str | os.PathLike[str], policy: nn.Module, config: modeling.ModelConfig
) -> dict[str, Lora]:
    """A new or a saved adapter, on the CPU. This needs only the shapes of the policy's parameters."""
    targets = _targets(policy)
    trainable = {name: target for name, target in targets.items() if target.base.requires_grad}
    if isinstance(lora, LoraConfig):
        generator = torch.Generator().manual_seed(lora.seed)
        return {name: _new(targets[name].base.shape, lora, generator) for name in _select(lora, trainable)}
    modules = modeling.read_adapter(Path(lora).expanduser(), None, config).modules
    if unknown := modules.keys() - targets.keys():
        raise CheckpointError(f"the adapter in {lora} changes {min(unknown)}, for which none can be trained")
    return {
        name: Lora(each.a, each.b, each.scaling).requires_grad_(name in trainable) for name, each in modules.items()
    }


def _select(config: LoraConfig, targets: Mapping[str, _Target]) -> list[str]:
    linear = {name: name for name, target in targets.items() if target.parameter is None}
    others = {name: target.parameter for name, target in targets.items() if target.parameter}
    selected = set[str]()
    for field, candidates in (("target_modules", linear), ("target_parameters", others)):
        for wanted in getattr(config, field):
            everything = wanted == "all-linear" and candidates is linear
            matches = {
                name for name, full in candidates.items() if everything or f".{full}".endswith(f".{short_name(wanted)}")
            }
            if not matches:
                known = sorted({re.sub(r"^layers\.\d+\.", "", full) for full in candidates.values()})
                raise ValueError(
                    f"{field} has {wanted!r}, but for that field the model has {', '.join(known) or 'nothing'}"
                )
            selected |= matches
    if not selected:
        raise ValueError("an adapter needs target_modules or target_parameters")
    return [name for name in targets if name in selected]


def _new(shape: torch.Size, config: LoraConfig, generator: torch.Generator) -> Lora:
    """A is uniform, within the bounds that a linear layer of torch starts with."""
    *stacked, outputs, inputs = shape
    a = torch.empty(*stacked, config.r, inputs, dtype=torch.float32)
    a.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
    return Lora(a, a.new_zeros(*stacked, outputs, config.r), config.lora_alpha / config.r)


def attach(adapter: Mapping[str, Lora], policy: nn.Module) -> None:
    targets = _targets(policy)
    for name, lora in adapter.items():
        setattr(targets[name].owner, targets[name].attribute, lora.to(targets[name].base.device))


def save(policy: nn.Module, checkpoint: Checkpoint, base: str, folder: Path) -> None:
    """The matrices stay FP32, so that training can go on from them."""
    adapted = {name: (target, target.lora) for name, target in _targets(policy).items() if target.lora is not None}
    tensors, sizes = {}, {}
    for name, (target, lora) in adapted.items():
        path, a, b = name, gathered(lora.A, torch.float32), gathered(lora.B, torch.float32)
        if isinstance(target.owner, Experts):
            # PEFT wraps the experts once for each parameter, the first innermost. B's columns go rank by rank.
            path, _, last = name.rpartition(".")
            path += ".base_layer" if last == "gate_up_proj" and f"{path}.down_proj" in adapted else ""
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        for half, matrix in (("A", a), ("B", b)):
            tensors[f"base_model.model.{checkpoint.prefix}{path}.lora_{half}.weight"] = (
                matrix.float().cpu().contiguous()
            )
        sizes[target.parameter or name] = lora.B.shape[-1], lora.scaling * lora.B.shape[-1]
    [((rank, alpha), _)] = collections.Counter(sizes.values()).most_common(1)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: own for name, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {name: own for name, (_, own) in sizes.items() if own != alpha},
        "target_modules": [name for name, (target, _) in adapted.items() if target.parameter is None],
        "target_parameters": [target.parameter for target, _ in adapted.values() if target.parameter] or None,
    }
    write_tensors(tensors, folder / "adapter_model.safetensors")
    write_bytes(json.dumps(config, indent=2).encode(), folder / ADAPTER_CONFIG)
