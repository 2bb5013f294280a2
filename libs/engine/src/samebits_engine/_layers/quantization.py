"""Weight formats. Each matrix has a `LinearMethod`, which says how it is read and how it is held."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import attrs
import torch

from samebits_row_kernels import QuantFormat, available_cores

from .._checkpoint.weight_source import TensorSlice, WeightSource
from .kernels import Matrix

_MOST_READERS = 8


@attrs.frozen
class LinearMethod:
    """Floats are converted to `dtype` as they are packed. A matrix in a `QuantFormat` keeps its file's codes."""

    dtype: torch.dtype | QuantFormat

    @property
    def bits_per_weight(self) -> float:
        return self.dtype.bits_per_weight() if isinstance(self.dtype, QuantFormat) else 8 * self.dtype.itemsize

    def input_order(self, part: TensorSlice, source: WeightSource) -> bytes:
        """Matrices can become one weight if they have the same method and the same order."""
        reordered = isinstance(self.dtype, QuantFormat) and self.dtype.reordered
        order = source.read_quantized(part[:1]).order if reordered else None
        return b"" if order is None else order.numpy().tobytes()

    def read(self, parts: Iterable[TensorSlice], source: WeightSource) -> Iterator[Matrix]:
        """Unpacking a file's codes takes longer than reading them, so threads do it, a few parts ahead."""
        if not isinstance(self.dtype, QuantFormat):
            yield from map(source.read, parts)
            return
        readers, pending = min(available_cores(), _MOST_READERS), collections.deque[Future[Matrix]]()
        with ThreadPoolExecutor(readers, "samebits-read") as threads:
            for part in parts:
                pending.append(threads.submit(source.read_quantized, part))
                if len(pending) > readers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()


MethodChooser = Callable[[str], LinearMethod]
"""From the name of a tensor to its method."""

BFLOAT16, INT8 = LinearMethod(torch.bfloat16), LinearMethod(torch.int8)

# A router is small, and an error in it picks another expert.
_NEVER_QUANTIZED = ("mlp.gate.weight", "mlp.shared_expert_gate.weight")


def choose_methods(source: WeightSource, *, int8: bool = False) -> MethodChooser:
    """Each matrix is held as it is stored. With `int8`, those of floats or FP8 become the CPU's own int8."""

    def method_for(name: str) -> LinearMethod:
        form = source.format_of(name)
        if int8 and (form is None or form.fp8) and not name.endswith(_NEVER_QUANTIZED):
            return INT8
        return BFLOAT16 if form is None else LinearMethod(form)

    return method_for
