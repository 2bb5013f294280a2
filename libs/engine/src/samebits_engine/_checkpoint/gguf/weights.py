"""The tensors of a GGUF model, with the converter's changes undone. The files are hashed while they are loaded."""

import contextlib
import decimal
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import attrs
import numpy as np
import torch

from samebits_row_kernels import QuantFormat, QuantizedMatrix

from ..arrays import Array, floats_of
from ..files import CheckpointError
from ..hashed_file import HashedFile, Hashing
from ..mapped_table import Extent, MappedTable
from ..weight_source import NGRAM_TABLE, Constants, TensorSlice
from .block_types import BlockType
from .header import Header, Readable, StoredTensor
from .layout import Encoding, View

_SMALLEST_FLOAT = 2.0**-149


class GgufWeights:
    """A `WeightSource`, to be closed after use."""

    def __init__(self, headers: Sequence[Header], views: Mapping[str, View], *, memo: bool = True) -> None:
        with contextlib.ExitStack() as stack:
            self._files = {
                each.path: stack.enter_context(contextlib.closing(HashedFile(each.path))) for each in headers
            }
            for header in headers:
                self._files[header.path].confirm_start(header.data)
            self._hashing = stack.enter_context(contextlib.closing(Hashing(list(self._files.values()), memo=memo)))
            self.close = stack.pop_all().close
        self._path, self._views, self._unread = headers[0].path, views, set(views)
        self.sizes = {name: math.prod(view.shape) for name, view in views.items()}

    def check(self, part: TensorSlice) -> None:
        if (view := self._views.get(part.name)) is None or view.shape != part.shape:
            raise CheckpointError(f"{self._path} has no tensor for {part.name} of {list(part.shape)}")

    def read(self, part: TensorSlice) -> torch.Tensor:
        if self.format_of(part.name):
            return self.read_quantized(part).dequantize()
        view, rows = self._locate(part)
        if len(view.shape) == 1:
            return _decoded(read_floats(view.stored, self._files[view.stored.path])[rows], view)
        data = self._read_rows(view.stored, rows)
        if view.columns or part.name.endswith(NGRAM_TABLE):
            return torch.from_numpy(
                _scaled(view.stored.type, self._scale(view), data)[:, view.columns or slice(None)].copy()
            )
        values = view.stored.type.floats(data if view.head_order is None else _heads_in_order(data, view.head_order))
        return values.view(len(rows), *view.shape[1:])

    def format_of(self, name: str) -> QuantFormat | None:
        view = self._views.get(name)
        if view is None or len(view.shape) != 2 or not isinstance(form := view.stored.type.format, QuantFormat):
            return None
        if view.columns or name.endswith(NGRAM_TABLE):  # No kernel reads their codes.
            return None
        if view.scales:
            form = attrs.evolve(form, scales=((torch.float32, 0), *form.scales))
        # Heads are put in order as they load, unless a block spans more than one.
        if view.head_order is not None and view.shape[1] // len(view.head_order) % view.stored.type.values:
            form = attrs.evolve(form, reordered=True)
        return form

    def read_quantized(self, part: TensorSlice) -> QuantizedMatrix:
        view, rows = self._locate(part)
        if (form := self.format_of(part.name)) is None:
            raise CheckpointError(f"{self._path}: {view.stored.name} is not a quantised matrix")
        data, order = self._read_rows(view.stored, rows), None
        if view.head_order is not None and form.reordered:
            inputs = np.arange(view.shape[1], dtype=np.int32)[None]
            order = torch.from_numpy(_heads_in_order(inputs, view.head_order.argsort())[0])
        elif view.head_order is not None:
            data = _heads_in_order(data, view.head_order)
        matrix = view.stored.type.quantized(data)
        factors = matrix.factors
        if view.scales:
            factors = torch.from_numpy(np.full((len(rows), 1), self._scale(view), np.float32)), *factors
        return QuantizedMatrix(form, matrix.codes, factors, order)

    def map_table(self, part: TensorSlice, constants: Constants) -> MappedTable:
        """The file's constants are among its settings."""
        view, _ = self._locate(part[:0])
        stored, decode = view.stored, functools.partial(_scaled, view.stored.type, self._scale(view))
        return MappedTable(
            [Extent(self._files[stored.path].mapped, stored.offset, stored.rows)], stored.row_bytes, decode
        )

    def finish(self, skipped: Iterable[str]) -> list[str]:
        prefixes = tuple(skipped)
        if unread := {self._views[name].stored.name for name in self._unread if not name.startswith(prefixes)}:
            raise CheckpointError(
                f"{self._path}: the model has no place for {len(unread)} of its tensors, such as {min(unread)!r}"
            )
        return self._hashing.confirmed_digests()

    def _scale(self, view: View) -> float:
        return read_floats(view.scales, self._files[view.scales.path])[view.expert].item() if view.scales else 1.0

    def _locate(self, part: TensorSlice) -> tuple[View, np.ndarray]:
        """Also returns the stored rows."""
        self.check(part)
        self._unread.discard(part.name)
        view, wanted = self._views[part.name], part.rows
        rows = np.arange(wanted.start, wanted.stop, wanted.step) if isinstance(wanted, range) else np.array(wanted)
        return view, view.first + (rows if view.order is None else view.order[rows])

    def _read_rows(self, stored: StoredTensor, rows: np.ndarray) -> np.ndarray:
        first, last = int(rows.min()), int(rows.max())
        data = stored.read_rows(self._files[stored.path], first, last + 1 - first)
        return data if (np.diff(rows) == 1).all() else data[rows - first]


def read_floats(stored: StoredTensor, file: Readable) -> torch.Tensor:
    """All of a small tensor, flat and in FP32."""
    return stored.type.floats(stored.read_rows(file, 0, stored.rows)).float().flatten()


def _scaled(kind: BlockType, scale: float, rows: Array) -> Array:
    """FP32 values, from the bytes of stored rows."""
    return floats_of(kind.floats(rows)) * np.float32(scale)


def _heads_in_order(rows: np.ndarray, order: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), len(order), -1).take(order, axis=1).reshape(rows.shape)


def _decoded(values: torch.Tensor, view: View) -> torch.Tensor:
    if view.encoding is Encoding.PLUS_ONE:
        return values - 1  # Exact for a sum that was made in FP32, so the layer gets the file's value back.
    if view.encoding is Encoding.PLAIN:
        return values
    if not all(-math.inf < value <= 0 for value in values.tolist()):
        raise CheckpointError(f"{view.stored.path} is damaged: {view.stored.name} must hold negative numbers")
    context = decimal.Context(prec=20)  # The platform's logarithm may differ in its last bit.
    logs = [float(context.ln(decimal.Decimal(max(-value, _SMALLEST_FLOAT)))) for value in values.tolist()]
    return torch.tensor(logs, dtype=torch.float32)
