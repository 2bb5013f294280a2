"""A model in a GGUF file or a split set. All that can be refused is refused from the headers alone."""

import contextlib
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ..files import CheckpointError
from ..gguf_names import parts_of
from ..hashed_file import HashedFile
from ..hf_config import HfConfig
from .header import Header, Readable, StoredTensor, read_header
from .layout import Layout
from .qwen4_layout import Qwen4Layout
from .settings import read_architecture, read_end_tokens, read_settings
from .weights import GgufWeights, read_floats

Opener = Callable[[Path], AbstractContextManager[Readable]]

_LARGEST_ROPE_TABLE = 4096


def _open_here(path: Path) -> AbstractContextManager[Readable]:
    if not path.exists():
        raise CheckpointError(f"{path} is missing, and a split model needs all of its parts in one folder")
    return contextlib.closing(HashedFile(path))


class GgufCheckpoint:
    def __init__(self, path: Path, open_file: Opener = _open_here) -> None:
        """`path` is any part. Links are not resolved: in the hub's cache, only the links have the parts' names."""
        paths = [path.with_name(name) for name in parts_of(path.name)]
        self._headers = [first := _read_part(paths, 0, open_file)]
        architecture = read_architecture(first)
        self._headers += [_read_part(paths, number, open_file) for number in range(1, len(paths))]
        tensors = _by_name(self._headers)
        settings = read_settings(first, architecture, tensors)
        if architecture == "llama" and (divisors := tensors.pop("rope_freqs.weight", None)):
            settings["rope_parameters"]["divisors"] = _read_divisors(divisors, settings["head_dim"] // 2, open_file)
        layout = Qwen4Layout if architecture == "qwen4exp" else Layout
        self._views = layout(first.path, architecture, settings, tensors).views
        self.config = HfConfig(first.path, settings)

    def end_tokens(self) -> frozenset[int]:
        return read_end_tokens(self._headers[0])

    def open_weights(self, *, memo: bool = True) -> GgufWeights:
        return GgufWeights(self._headers, self._views, memo=memo)


def check_start(path: Path) -> None:
    """Refuse what is no model of a supported architecture, as far as the file's first settings tell."""
    with _open_here(path) as file:
        header = read_header(file, only_start=True)
    if "general.architecture" in header.metadata:
        read_architecture(header)


def _read_part(paths: Sequence[Path], number: int, open_file: Opener) -> Header:
    with open_file(paths[number]) as file:
        header = read_header(file)
    own_number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count", 0)
    if not isinstance(own_number, int) or not isinstance(count, int):
        raise CheckpointError(f"{header.path} is damaged: split.no and split.count must be integers")
    if (own_number, count or 1) != (number, len(paths)):
        raise CheckpointError(
            f"{header.path} is part {own_number + 1} of {count or 1}, but its name does not say so; "
            "the parts of a split model are found by names such as NAME-00001-of-00003.gguf"
        )
    return header


def _by_name(headers: Sequence[Header]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for tensor in (tensor for header in headers for tensor in header.tensors):
        if (other := found.setdefault(tensor.name, tensor)) is not tensor:
            raise CheckpointError(f"{tensor.name!r} is stored twice, in {other.path} and in {tensor.path}")
    return found


def _read_divisors(stored: StoredTensor, pairs: int, open_file: Opener) -> tuple[float, ...]:
    """Llama 3's scaling of RoPE is stored as what each frequency is divided by."""
    if stored.shape != (pairs,) or pairs > _LARGEST_ROPE_TABLE:
        raise CheckpointError(f"{stored.path}: {stored.name} has the shape {list(stored.shape)}, not {[pairs]}")
    with open_file(stored.path) as file:
        divisors = tuple(read_floats(stored, file).tolist())
    if not all(0 < each < math.inf for each in divisors):
        raise CheckpointError(f"{stored.path} is damaged: {stored.name} must hold positive numbers")
    return divisors
