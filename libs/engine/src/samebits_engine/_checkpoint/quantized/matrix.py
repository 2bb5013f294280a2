"""What the layouts of quantised matrices have in common: finding their tensors, their scheme and their order."""

import abc
import functools
from collections.abc import Collection, Mapping, Sequence

import attrs
import numpy as np
import torch

from samebits_row_kernels import QuantFormat, QuantizedMatrix

from ..arrays import Array, from_bits
from ..files import CheckpointError
from ..safetensors_file import StoredTensor
from ..weight_source import TensorSlice
from .config import Scheme

Shape = tuple[int, ...]

shared_format = functools.cache(QuantFormat)
"""A model with experts has tens of thousands of matrices, and a few formats."""


@attrs.frozen
class Parts:
    """The tensors that store one matrix."""

    codes: StoredTensor
    stem: str
    """What their names in the file begin with."""
    by_suffix: Mapping[str, StoredTensor]

    def need(self, suffix: str, dtypes: Collection[str], *shapes: Shape) -> StoredTensor:
        """Without `shapes`, any will do."""
        if (tensor := self.by_suffix.get(suffix)) is None:
            raise CheckpointError(f"{self.codes.name} is quantised, but the weights have no {self.stem}{suffix}")
        if tensor.dtype not in dtypes:
            raise CheckpointError(f"{tensor.name} is {tensor.dtype}, but must be {' or '.join(dtypes)}")
        if shapes and not any(has_shape(tensor, shape) for shape in shapes):
            raise misshapen(tensor, shapes)
        return tensor


def has_shape(tensor: StoredTensor, shape: Shape) -> bool:
    """Writers differ in the 1s that they put at the end."""
    common = min(len(tensor.shape), len(shape))
    return tensor.shape[:common] == shape[:common] and {*tensor.shape[common:], *shape[common:]} <= {1}


def misshapen(tensor: StoredTensor, shapes: Collection[Shape]) -> CheckpointError:
    wanted = " or ".join(str(list(shape)) for shape in sorted(set(shapes)))
    return CheckpointError(f"{tensor.name} has the shape {list(tensor.shape)}, but its matrix calls for {wanted}")


def blocks_in(size: int, block: int) -> int:
    """The last may be short. A block of 0 holds everything."""
    return -(-size // block) if block else 1


def one_scheme(fitting: Sequence[Scheme], outputs: int, inputs: int, scales: StoredTensor) -> Scheme:
    """Of the config's schemes that fit a matrix's shapes, one that reads it rightly whichever it was written in."""
    blocks = {(each.rows if each.rows < outputs else 0, each.group if each.group < inputs else 0) for each in fitting}
    blocks = {(rows, group) for rows, group in blocks if not group or inputs % group == 0} or blocks
    if len(blocks) > 1:
        raise CheckpointError(f"the shape of {scales.name} fits several group sizes of quantization_config")
    bits, symmetric = max(each.bits for each in fitting), all(each.symmetric for each in fitting)
    return Scheme(fitting[0].type, bits, *blocks.pop(), symmetric)


class StoredMatrix(abc.ABC):
    """A matrix, or one for each expert. A subclass checks every type and shape as it is made."""

    def __init__(self, parts: Parts, shape: Shape, form: QuantFormat, groups: StoredTensor | None) -> None:
        """`groups` is a `g_idx`: the group of each input."""
        self.codes, self.shape, self._format, self._groups = parts.codes, shape, form, groups

    def format(self, *, reordered: bool) -> QuantFormat:
        return _reordered(self._format) if reordered else self._format

    def is_reordered(self) -> bool:
        if self._groups is None:
            return False
        groups = self._groups.read_all()
        unused = (groups == -1).all()  # As compressed-tensors marks it.
        return not (unused or np.array_equal(groups, self._groups_in_order()))

    def read(self, part: TensorSlice, *, reordered: bool) -> QuantizedMatrix:
        form, order = self.format(reordered=reordered), None
        rows = part.rows
        numbers = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else np.array(rows)
        codes, *factors = self._read(numbers, part.expert or 0)
        if reordered:
            order = self._order()
            codes = codes.take(order, axis=1, mode="wrap")
        return QuantizedMatrix(
            form,
            from_bits(codes, torch.uint8),
            tuple(from_bits(factor, dtype) for factor, (dtype, _) in zip(factors, form.factors, strict=True)),
            None if order is None else from_bits(order, torch.int32),
        )

    @abc.abstractmethod
    def _read(self, rows: Array, expert: int) -> Sequence[Array]:
        """The codes in the order of the inputs, then the bits of each factor."""

    def _order(self) -> Array:
        if self._groups is None or not self.is_reordered():
            return np.arange(self.shape[-1], dtype=np.int32)
        groups = self._groups.read_all()
        order = groups.argsort(kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], self._groups_in_order()):
            raise CheckpointError(f"{self._groups.name} does not give each group as many inputs as group_size says")
        return order

    def _groups_in_order(self) -> Array:
        return np.arange(self.shape[-1], dtype=np.int32) // (self._format.scales[-1][1] or self.shape[-1])


@functools.cache
def _reordered(form: QuantFormat) -> QuantFormat:
    return attrs.evolve(form, reordered=True)
