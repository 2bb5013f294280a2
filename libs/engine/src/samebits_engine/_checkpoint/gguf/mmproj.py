"""A vision tower in a GGUF file of its own, which llama.cpp calls a multimodal projector, or mmproj.

Its settings and tensors are presented under the names that `transformers` gives them.
"""

import contextlib
import math
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samebits_row_kernels import QuantFormat

from ..._api.validators import instance
from ..files import CheckpointError
from ..hashed_file import HashedFile
from ..hf_config import HfConfig
from ..weight_source import TOWER, TensorSlice
from .checkpoint import Opener
from .header import Header, Readable, StoredTensor, Strings, read_header
from .layout import View
from .weights import GgufWeights, read_floats

_PROJECTOR = "qwen3vl_merger"
_PLACEHOLDER = "<|image_pad|>"
_PATCHES = f"{TOWER}patch_embed.proj.weight"
_FRAMES = "v.patch_embd.weight", "v.patch_embd.weight.1"
"""The converter cuts the patches' convolution into one for each frame."""
_MODULES = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
_IN_BLOCKS = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_BLOCK = re.compile(r"v\.blk\.(\d+)\.(\w+)")


def _open_here(path: Path) -> AbstractContextManager[Readable]:
    return contextlib.closing(HashedFile(path))


class Mmproj:
    """Only the header is read. It answers `sizes`, `check` and `format_of` as its weights will."""

    def __init__(self, path: Path, open_file: Opener = _open_here) -> None:
        with open_file(path) as file:
            self._header = header = read_header(file)
        keys = HfConfig(path, {name: _plain(value) for name, value in header.metadata.items()})
        if (architecture := keys.values.get("general.architecture")) != "clip":
            raise CheckpointError(f"{path} is no mmproj file: its architecture is {architecture!r}, and not 'clip'")
        projector = keys.values.get("clip.vision.projector_type") or keys.values.get("clip.projector_type")
        if projector != _PROJECTOR:
            raise keys.error(f"it is for another family of models: its projector is {projector!r}, not {_PROJECTOR!r}")
        self.tower = HfConfig(path, _tower_settings(keys))
        """As a `vision_config`."""
        names = {"image_mean": "mean", "image_std": "std", "min_pixels": "min_pixels", "max_pixels": "max_pixels"}
        self.preprocessor = HfConfig(
            path, {ours: keys.values.get(f"clip.vision.image_{names[ours]}") for ours in names}
        )
        self._frames, self._views = _layout(header)
        self.sizes = {name: math.prod(view.shape) for name, view in self._views.items()}

    def check(self, part: TensorSlice) -> None:
        if (view := self._views.get(part.name)) is None or view.shape != part.shape:
            raise CheckpointError(f"{self._header.path} has no tensor for {part.name} of {list(part.shape)}")

    def format_of(self, name: str) -> QuantFormat | None:
        view = self._views[name]
        return form if len(view.shape) == 2 and isinstance(form := view.stored.type.format, QuantFormat) else None

    def open_weights(self, *, memo: bool = True) -> GgufWeights:
        return _MmprojWeights(self._header, self._views, self._frames, memo=memo)


class _MmprojWeights(GgufWeights):
    def __init__(self, header: Header, views: Mapping[str, View], frames: list[StoredTensor], *, memo: bool) -> None:
        super().__init__([header], views, memo=memo)
        self._frames = frames

    def read(self, part: TensorSlice) -> torch.Tensor:
        if part.name != _PATCHES:
            return super().read(part)
        _, rows = self._locate(part)
        frames = [read_floats(each, self._files[each.path]).view(each.shape).numpy() for each in self._frames]
        return torch.from_numpy(np.stack(frames, 2)[rows])


def read_image_settings(model: HfConfig) -> HfConfig:
    """A GGUF model's settings, with those that only images need."""
    with _open_here(model.path) as file:
        metadata = read_header(file).metadata
    tokens, architecture = metadata.get("tokenizer.ggml.tokens"), metadata["general.architecture"]
    from_last = reversed(range(len(tokens))) if isinstance(tokens, Strings) else ()
    placeholder = next((number for number in from_last if tokens and tokens[number] == _PLACEHOLDER), None)
    if placeholder is None:
        raise model.error(f"its vocabulary has no {_PLACEHOLDER}")
    keys = "rope.dimension_sections", "rope.mrope_section", "mrope_sections"  # The last two are Ollama's.
    listed = (_plain(metadata.get(f"{architecture}.{key}")) for key in keys)
    section = next((each[:3] for each in listed if isinstance(each, list)), None)
    return HfConfig(model.path, model.values | {"image_token_id": placeholder, "mrope_section": section})


def _plain(value: object) -> object:
    if not isinstance(value, np.ndarray):
        return value
    return [float(str(each)) for each in value] if value.dtype == np.float32 else value.tolist()


def _tower_settings(keys: HfConfig) -> dict[str, Any]:
    """`layer_norm_epsilon` is not read: the converter writes the language model's there, and the tower's is fixed."""
    keys.require(**{"clip.use_gelu": True, "clip.use_silu": False})
    if any(keys.get("clip.vision.is_deepstack_layers", instance(list), [])):
        raise keys.error("it is for Qwen3-VL, whose deepstack layers this model does not have")
    patch = keys.size("clip.vision.patch_size")
    return {
        "depth": keys.size("clip.vision.block_count"),
        "hidden_size": keys.size("clip.vision.embedding_length"),
        "intermediate_size": keys.size("clip.vision.feed_forward_length"),
        "num_heads": keys.size("clip.vision.attention.head_count"),
        "out_hidden_size": keys.size("clip.vision.projection_dim"),
        "patch_size": patch,
        "temporal_patch_size": len(_FRAMES),
        "spatial_merge_size": keys.size("clip.vision.spatial_merge_size", 2),
        "num_position_embeddings": (keys.size("clip.vision.image_size") // patch) ** 2,
    }


def _layout(header: Header) -> tuple[list[StoredTensor], dict[str, View]]:
    tensors = {tensor.name: tensor for tensor in header.tensors}
    if len(tensors) < len(header.tensors):
        raise CheckpointError(f"{header.path} is damaged: it has two tensors of one name")
    frames = [tensors.pop(name) for name in _FRAMES if name in tensors]
    if len(frames) < len(_FRAMES) or frames[0].shape != frames[1].shape:
        raise CheckpointError(f"{header.path} needs the tensors {' and '.join(_FRAMES)}, of one shape")
    views = {_PATCHES: View(frames[0], (*frames[0].shape[:2], len(frames), *frames[0].shape[2:]))}
    for name, tensor in tensors.items():
        stem, _, suffix = name.rpartition(".")
        block = _BLOCK.fullmatch(stem)
        module = f"blocks.{block[1]}.{_IN_BLOCKS[block[2]]}" if block and block[2] in _IN_BLOCKS else _MODULES.get(stem)
        if module is None:
            raise CheckpointError(f"{header.path}: the vision tower has no place for its tensor {name!r}")
        views[f"{TOWER}{module}.{suffix}"] = View(tensor, tensor.shape)
    return frames, views
