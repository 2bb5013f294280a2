"""Weights that a trainer hands over as tensors, under the names that `transformers` gives them.

They read as they would from a safetensors file, a piece at a time, and no reference to them outlives the update. Only
the leader has the tensors. Every rank gets their `Manifest`, and so all ranks agree on the digest.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import torch

from samebits_row_kernels import QuantFormat, QuantizedMatrix, available_cores

from .arrays import bits_of
from .files import CheckpointError
from .mapped_table import MappedTable
from .ngram_tables import HASH_TENSOR, map_a_copy
from .safetensors_file import FLOATS
from .values import are_ordinary
from .weight_source import EMBEDDING, LM_HEAD, Constants, TensorSlice, head_is_embedding
from .weights import belongs_to, plain_name

# What DistributedDataParallel, torch.compile, activation checkpointing and FSDP put into names.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_MOST_THREADS = 8


@attrs.frozen
class Manifest:
    shapes: Mapping[str, tuple[int, ...]]
    digest: str
    """Of the names, shapes, types and values, and not of order, strides, devices, prefixes or a tied head's copy."""
    ordinary: frozenset[str]
    """The tensors whose values need no further check."""
    tower: "Manifest | None" = None
    """The vision tower's tensors, which are in neither `shapes` nor `digest`."""


class NamedTensors:
    def __init__(self, tensors: Mapping[str, Any], *, tied: bool, tower: bool = False) -> None:
        """Reads every tensor once. `tied` is the config's `tie_word_embeddings`. Without `tower`, one is ignored."""
        vision = _by_name(tensors, tower=True) if tower else {}
        self._tensors = _by_name(tensors, tower=False) | vision
        for gpu in {tensor.device for tensor in self._tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(gpu)  # The optimiser's step may still be queued on a stream of its own.
        if tied and LM_HEAD in self._tensors and (EMBEDDING not in self._tensors or self._head_is_embedding()):
            self._tensors.setdefault(EMBEDDING, self._tensors.pop(LM_HEAD))
        self._versions = self._count_writes()
        language = self._manifest_of(self._tensors.keys() - vision.keys())
        self.manifest = language
        if vision:
            towers = self._manifest_of(vision)
            self.manifest = attrs.evolve(language, ordinary=language.ordinary | towers.ordinary, tower=towers)

    def _manifest_of(self, names: Collection[str]) -> Manifest:
        with ThreadPoolExecutor(min(available_cores(), _MOST_THREADS), "samebits-hash") as threads:
            pieces = [piece for name in sorted(names) for piece in self._whole(name).pieces()]
            scans = list(threads.map(self._scan, pieces))
        shapes = {name: tuple(self._tensors[name].shape) for name in names}
        digest = hashlib.sha256(json.dumps(shapes, sort_keys=True).encode() + b"".join(each for each, _ in scans))
        unusual = {piece.name for piece, (_, ordinary) in zip(pieces, scans, strict=True) if not ordinary}
        return Manifest(shapes, f"tensors:{digest.hexdigest()}", frozenset(shapes.keys() - unusual))

    def read(self, part: TensorSlice) -> torch.Tensor:
        """On the CPU, contiguous and in a type that a file may have. It may share the trainer's memory."""
        tensor, rows = self._tensors[part.name], part.rows
        matrix = tensor if part.expert is None else tensor[part.expert]
        values = matrix[rows.start : rows.stop : rows.step] if isinstance(rows, range) else matrix[list(rows)]
        return values.to("cpu", values.dtype if values.dtype in FLOATS.values() else torch.float32).contiguous()

    def confirm(self) -> None:
        """After the last read: refuse tensors that have been written to since they were hashed."""
        for name, version in self._count_writes().items():
            if version != self._versions[name]:
                raise CheckpointError(f"{name} changed while it was being loaded")

    def _count_writes(self) -> dict[str, int]:
        return {name: tensor._version for name, tensor in self._tensors.items() if not tensor.is_inference()}

    def _whole(self, name: str) -> TensorSlice:
        shape = tuple(self._tensors[name].shape)
        return TensorSlice(name, shape, range(shape[0]))

    def _scan(self, piece: TensorSlice) -> tuple[bytes, bool]:
        values = self.read(piece)
        digest = hashlib.sha256(str(values.dtype).encode())
        digest.update(bits_of(values).data)
        return digest.digest(), are_ordinary(values)

    def _head_is_embedding(self) -> bool:
        """By the rule for files: they are equal once rounded."""
        embedding, head = self._tensors[EMBEDDING], self._tensors[LM_HEAD]
        if embedding.shape != head.shape:
            return False
        if (embedding.device, embedding.dtype) == (head.device, head.dtype) and embedding.is_set_to(head):
            return True
        return head_is_embedding(self.read, tuple(head.shape))


class TensorWeights:
    """A `WeightSource`. `fetch` and `confirm` are those of `NamedTensors`, or reach them on another rank."""

    def __init__(
        self, manifest: Manifest, fetch: Callable[[TensorSlice], torch.Tensor], confirm: Callable[[], None]
    ) -> None:
        self._manifest, self._fetch, self._confirm = manifest, fetch, confirm
        self.sizes = {name: math.prod(shape) for name, shape in manifest.shapes.items()}
        self._unused = set(self.sizes)

    def tower(self) -> "TensorWeights | None":
        """The vision tower's tensors, if any were given."""
        manifest = self._manifest.tower
        return None if manifest is None else TensorWeights(manifest, self._fetch, self._confirm)

    def check(self, part: TensorSlice) -> None:
        if (shape := self._manifest.shapes.get(part.name)) is None:
            raise CheckpointError(f"the model needs a tensor {part.name} of {list(part.shape)}, but none was given")
        if shape != part.shape:
            raise CheckpointError(f"{part.name} must have the shape {list(part.shape)}, not {list(shape)}")
        self._unused.discard(part.name)

    def read(self, part: TensorSlice) -> torch.Tensor:
        self.check(part)
        return self._fetch(part)

    def format_of(self, name: str) -> QuantFormat | None:
        return None

    def read_quantized(self, part: TensorSlice) -> QuantizedMatrix:
        raise CheckpointError(f"{part.name} is not quantised")

    def map_table(self, part: TensorSlice, constants: Constants) -> MappedTable:
        return map_a_copy(part, self.read)

    def finish(self, skipped: Iterable[str]) -> list[str]:
        prefixes = tuple(skipped)
        if unused := [name for name in self._unused if not name.startswith(prefixes)]:
            raise CheckpointError(f"the model has no place for {len(unused)} of the tensors, such as {min(unused)}")
        self._confirm()
        return [self._manifest.digest]


def _by_name(tensors: Mapping[str, Any], *, tower: bool) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for given, tensor in tensors.items():
        if not isinstance(given, str):
            raise CheckpointError(f"a tensor's name must be a string, not {given!r}")
        if not belongs_to(name := plain_name(_WRAPPERS.sub("", given)), tower=tower) or HASH_TENSOR.search(name):
            continue
        if name in found:
            raise CheckpointError(f"{name} is given twice, the second time as {given}")
        if fault := _fault_of(tensor):
            raise CheckpointError(f"{given} {fault}")
        found[name] = tensor.detach()
    return found


def _fault_of(tensor: object) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return f"must be a tensor, not {type(tensor).__name__}"
    if hasattr(tensor, "full_tensor"):
        return "is sharded; gather it with full_tensor() first"
    if tensor.is_meta or tensor.layout != torch.strided:
        return "must be a dense tensor that holds its values"
    if not tensor.is_floating_point():
        return f"must hold floats, not {tensor.dtype}"
    return None if tensor.ndim and tensor.numel() else f"has the shape {list(tensor.shape)}, which no weight has"
