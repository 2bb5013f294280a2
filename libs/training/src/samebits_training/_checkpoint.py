"""Between a checkpoint's files and a policy's parameters.

A policy is saved in the layout that it was loaded from: the same files, tensor names and shapes. Matrices are saved in
bfloat16 and all else in FP32, which is how the kernels read each, so saving changes no bit of a log-probability.
Tensors that are not trained, such as a vision tower or the MTP module, are saved as they came. They and the small
files are kept in memory, so the first folder may be overwritten or removed. N-gram tables alone stay
in their files.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import attrs
import safetensors
import torch
from torch import Tensor, nn

from samebits_engine import CheckpointError, modeling
from samebits_engine.modeling import EMBEDDING, LM_HEAD

from ._files import OpenFile, gathered, write_bytes, write_tensors, write_with_copies
from ._linear import Experts, Matrix
from ._ngram_tables import NgramTables

ADAPTER_CONFIG = "adapter_config.json"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = "*.json", "*.jinja", "merges.txt", "tokenizer.model"
_CHECKPOINT_WRAPPER = "._checkpoint_wrapped_module"  # What torch's `checkpoint_wrapper` adds to the names of modules.


class Checkpoint:
    def __init__(
        self, folder: Path, files: list[Path], config: modeling.ModelConfig, source: modeling.WeightSource
    ) -> None:
        if quantized := next((name for name in source.sizes if source.format_of(name)), None):
            raise CheckpointError(f"training needs floats, but {folder} has quantised matrices, such as {quantized}")
        self._folder, self.config = folder, config
        self._small_files = {path.name: path.read_bytes() for each in _SMALL_FILES for path in folder.glob(each)}
        self._small_files.pop(ADAPTER_CONFIG, None)  # `transformers` would look for that adapter beside what is saved.
        self._files = {str(path.relative_to(folder)): _names_in(path) for path in files}
        """The names of the tensors in each file, as they are stored."""
        self._stored_names = {short_name(name): name for names in self._files.values() for name in names}
        self._sizes = dict(source.sizes)
        self._untrained: dict[str, Tensor] = {}
        self.tables: NgramTables | None = None
        self.tied = modeling.is_tied(config, source)
        self.fused_gdn = any(name.endswith("in_proj_qkvz.weight") for name in source.sizes)

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator[tuple[Self, modeling.WeightSource]]:
        if path.is_file():
            raise CheckpointError(f"training needs a folder of safetensors in floats, but {path} is a GGUF file")
        opened = modeling.read_checkpoint(path)
        config = modeling.model_config(opened.config)
        with contextlib.closing(opened.open_weights()) as source:
            yield cls(path, modeling.weight_files(path, opened.config), config, source), source

    @property
    def prefix(self) -> str:
        """What the stored names of the layers' tensors begin with, such as `model.language_model.`."""
        return next(name for name in self._stored_names.values() if short_name(name).startswith("layers.")).partition(
            "layers."
        )[0]

    @property
    def _shards(self) -> Mapping[str, OpenFile]:
        return self.tables.shards if self.tables else {}

    def load(self, policy: nn.Module, source: modeling.WeightSource, where: torch.device, *, frozen: bool) -> None:
        """Give the parameters memory and values. They are FP32, but for `frozen` matrices, which need no more bits."""
        for name, part in self._parts(policy).items():  # Before any memory is taken.
            source.check(_whole(name, part.values.shape))
        for module in policy.modules():
            for name, meta in list(module.named_parameters(recurse=False)):
                dtype = _stored_type(module, name) if frozen else torch.float32
                values = torch.empty_like(meta, dtype=dtype, device=where)
                setattr(module, name, nn.Parameter(values, meta.requires_grad and not frozen))
        parts = self._parts(policy)
        for name, part in parts.items():
            part.values.copy_(source.read(_whole(name, part.values.shape)))
        if self.config.ngrams:
            self.tables = NgramTables(self._folder, self._files, self.config.ngrams, source)
        source.finish(["mtp."])
        for file, names in self._files.items():
            with safetensors.safe_open(self._folder / file, "pt") as stored:
                others = (name for name in names if short_name(name) not in parts and name not in self._shards)
                self._untrained |= {name: stored.get_tensor(name).clone() for name in others}

    def save(self, policy: nn.Module, folder: Path) -> None:
        """One file's tensors are in memory at a time. Under FSDP, all are."""
        parts, size = self._parts(policy), 0
        for file, names in self._files.items():
            tensors = {
                name: self._untrained[name] if name in self._untrained else parts[short_name(name)].stored()
                for name in names
                if name not in self._shards
            }
            copied = {name: self._shards[name] for name in names if name in self._shards}
            size += sum(each.nbytes for each in tensors.values()) + sum(own.size(name) for name, own in copied.items())
            if copied:
                write_with_copies(tensors, copied, folder / file)
            else:
                write_tensors(tensors, folder / file)
        for name, content in self._small_files.items():
            if name == _INDEX:
                content = json.dumps(json.loads(content) | {"metadata": {"total_size": size}}, indent=2).encode()
            write_bytes(content, folder / name)
        if _SINGLE not in self._files:  # One that was saved there before would hide the index.
            (folder / _SINGLE).unlink(missing_ok=True)

    def _parts(self, policy: nn.Module) -> dict[str, "_Part"]:
        """What each tensor of the checkpoint is in the policy, by the engine's name for it."""
        parts = {}
        for path, module in policy.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                prefix, dtype = short_name(path), _stored_type(module, name)
                values = gathered(parameter, dtype)
                if isinstance(module, Experts) and f"{prefix}.{name}" not in self._stored_names:
                    each = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
                    for expert, matrices in enumerate(values):
                        for projection, matrix in zip(each, matrices.chunk(len(each)), strict=True):
                            parts[f"{prefix}.{expert}.{projection}.weight"] = _Part(matrix, dtype)
                else:
                    parts |= {
                        stored: _Part(rows, dtype) for stored, rows in self._as_stored(prefix, name, values).items()
                    }
        if LM_HEAD not in parts and LM_HEAD in self._stored_names:  # A tied matrix has either name, or both.
            parts[LM_HEAD] = parts[EMBEDDING] if EMBEDDING in self._stored_names else parts.pop(EMBEDDING)
        return parts

    def _as_stored(self, module: str, name: str, values: Tensor) -> dict[str, Tensor]:
        """Olmo's checkpoints may have other names for a layer's norms, and three tensors for its convolution."""
        parent, _, own = module.rpartition(".")
        others = modeling.OLMO_CORE_CONVS if own == "conv1d" else [modeling.OLMO_CORE_NORMS.get(own)]
        names = [f"{parent}.{other}.{name}" for other in others]
        rows = [self._sizes.get(each, 0) // values[0].numel() for each in names]
        if sum(rows) != len(values):
            return {f"{module}.{name}": values}
        return dict(zip(names, values.split(rows), strict=True))


@attrs.frozen
class _Part:
    values: Tensor
    """A parameter, or a view of one."""
    dtype: torch.dtype

    def stored(self) -> Tensor:
        return self.values.to("cpu", self.dtype, copy=True)


def _stored_type(module: nn.Module, name: str) -> torch.dtype:
    is_matrix = isinstance(module, Experts) or (isinstance(module, Matrix) and name == "weight")
    return torch.bfloat16 if is_matrix else torch.float32


def short_name(name: str) -> str:
    """The engine's name for a tensor or a module, such as `layers.0.mlp`."""
    return modeling.plain_name(name.replace(_CHECKPOINT_WRAPPER, ""))


def _names_in(path: Path) -> list[str]:
    with safetensors.safe_open(path, "pt") as file:
        return list(file.keys())


def _whole(name: str, shape: Sequence[int]) -> modeling.TensorSlice:
    return modeling.TensorSlice(name, tuple(shape), range(shape[0]))
