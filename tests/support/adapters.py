"""LoRA adapters with seeded random weights, written by `peft`. They are large enough to change every answer."""

import copy
import json
import warnings

import peft
import safetensors.torch
import torch

STACKED_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]
"""As `target_parameters`. PEFT adds them to "all-linear" by itself for Qwen3's and Qwen3-Next's experts."""


def everything(model):
    """The settings that adapt all of a model's matrices but its embedding."""
    linear = {name.rpartition(".")[2] for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    stacked = STACKED_EXPERTS if any(name.endswith(".experts") for name, _ in model.named_modules()) else None
    return {"target_modules": sorted(linear), "target_parameters": stacked}


@torch.no_grad()
def peft_model(model, seed=0, **settings):
    """A copy of the model in FP32, with an adapter that moves each projection by about a third."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # It matters only if the adapter is merged.
        adapted = peft.get_peft_model(copy.deepcopy(model).float(), config)
    generator = torch.Generator().manual_seed(seed)
    for module in adapted.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer) and module.lora_A:
            a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
            a.normal_(0, a.shape[1] ** -0.5, generator=generator)
            b.normal_(0, 0.3 * module.r["default"] ** -0.5 / module.scaling["default"], generator=generator)
    return adapted.eval()


def write_adapter(folder, model, seed=0, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the base's name, which a tiny model lacks.
        peft_model(model, seed, **settings).save_pretrained(folder, save_embedding_layers=False)
    return folder


def adapter_parts(folder):
    """The tensors and the config, as `load_adapter` takes them."""
    tensors = safetensors.torch.load((folder / "adapter_model.safetensors").read_bytes())
    return tensors, json.loads((folder / "adapter_config.json").read_text())
