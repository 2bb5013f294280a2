"""A vision checkpoint as GGUF files, in the way of llama.cpp's converter, and its tower without an engine."""

import contextlib
import json
import shutil

import gguf
import numpy as np
import safetensors.torch
import torch

import gguf_files
from samebits_engine._checkpoint.formats import read_checkpoint
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cpu.device import CpuDevice
from samebits_engine._runner.model_weights import ModelWeights
from samebits_engine._vision.reading import read_vision
from samebits_row_kernels import Team

_TOWER = "model.visual."
_MERGER = {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2", "merger.norm": "v.post_ln"}


def convert_language_model(folder, path, kind="BF16", **options):
    """`gguf_files.convert`, for a checkpoint that has a tower."""
    text = shutil.copytree(folder, path.with_suffix(".text"))
    config = json.loads((folder / "config.json").read_text())["text_config"]
    (text / "config.json").write_text(json.dumps(config))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    own = {name: weight for name, weight in weights.items() if not name.startswith(_TOWER)}
    safetensors.torch.save_file(own, text / "model.safetensors")

    def add_sections(metadata, _):
        sections = [*config["rope_parameters"]["mrope_section"], 0]
        metadata[f"{metadata['general.architecture']}.rope.dimension_sections"] = sections

    first = gguf_files.convert(text, path, kind, edit=add_sections, **options)
    shutil.rmtree(text)
    return first


def convert_mmproj(folder, path, kind="BF16", edit=None):
    """`kind` is BF16, F16, F32 or Q8_0. `edit(metadata, tensors)` may change both before they are written."""
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    pixels = json.loads((folder / "preprocessor_config.json").read_text())
    settings = {
        "projection_dim": tower["out_hidden_size"],
        "image_size": int(tower["num_position_embeddings"] ** 0.5) * tower["patch_size"],
        "patch_size": tower["patch_size"],
        "embedding_length": tower["hidden_size"],
        "feed_forward_length": tower["intermediate_size"],
        "block_count": tower["depth"],
        "attention.head_count": tower["num_heads"],
        "image_mean": pixels["image_mean"],
        "image_std": pixels["image_std"],
        "spatial_merge_size": tower["spatial_merge_size"],
        "attention.layer_norm_epsilon": 1e-6,
        "is_deepstack_layers": [False] * tower["depth"],
    }
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "qwen3vl_merger",
        "clip.use_gelu": True,
    } | {f"clip.vision.{key}": value for key, value in settings.items()}
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {name.removeprefix(_TOWER): each.float() for name, each in weights.items() if name.startswith(_TOWER)}
    frames = weights.pop("patch_embed.proj.weight").to(torch.float16 if kind == "F16" else torch.float32).unbind(2)
    tensors = {f"v.patch_embd.weight{end}": each.numpy().copy() for end, each in zip(("", ".1"), frames, strict=True)}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower["depth"])
    for name, weight in weights.items():
        module, _, suffix = name.rpartition(".")
        stored = _MERGER.get(module) or names.get_name(f"visual.{module}")
        is_matrix = weight.ndim == 2 and module != "pos_embed"
        tensors[f"{stored}.{suffix}"] = _matrix(weight.numpy(), kind) if is_matrix else weight.numpy()
    if edit:
        edit(metadata, tensors)
    return gguf_files.write(path, metadata, tensors)


def _matrix(values, kind):
    if kind == "F32":
        return values
    if kind == "F16" or (kind == "Q8_0" and values.shape[1] % 32):
        return values.astype(np.float16)
    return gguf.quantize(values, gguf.GGMLQuantizationType[kind]), gguf.GGMLQuantizationType[kind]


def load_weights(path, mmproj=None, *, device=None, threads=1, vision=True, quantize=None):
    """The `ModelWeights` of a checkpoint, whose `tower` is None if it has none that can be served."""
    checkpoint, device = read_checkpoint(path), device or CpuDevice(Team(threads))
    config = read_vision(checkpoint, mmproj) if vision else None
    weights = ModelWeights(checkpoint, Shard(), device, "test", quantize, own_int8=False, vision=config)
    with contextlib.closing(checkpoint.open_weights()) as source:
        weights.load(source, path, lambda size: None)
    return weights


def empty_embeddings(tower, pixels):
    tokens = pixels[..., 0].numel() // tower.config.token_pixels**2
    return tower.device.zeros((tokens, tower.config.tower.out_hidden_size), torch.bfloat16).fill_(torch.nan)


def encoded(tower, pixels):
    out = empty_embeddings(tower, pixels)
    assert sum(tower.encode(pixels, out)) == tower.operations(*pixels.shape[:2])
    return out.cpu()
