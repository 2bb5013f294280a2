"""Where a model's weights come from. Layers ask for rows of named tensors, and know nothing of files."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, TypeAlias

import attrs
import torch

from samebits_row_kernels import QuantFormat, QuantizedMatrix

from .mapped_table import MappedTable

PIECE_VALUES = 1 << 21
EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"
TOWER = "visual."
"""The prefix of a vision tower's tensors, which have a source of their own."""
NGRAM_TABLE = "ngram_embedding.weight"
"""The end of the name of a tensor that is mapped, and never loaded."""

Constants: TypeAlias = Mapping[str, tuple[int, ...]]


@attrs.frozen
class TensorSlice:
    """Some rows of a tensor. Its name lacks the model's prefix, as in `layers.0.mlp.up_proj.weight`."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor, as the config implies it."""
    rows: Sequence[int]
    expert: int | None = None
    """For a tensor that stacks a matrix for each expert, the one that the rows are taken from."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.expert is None else self.shape[2:]

    def __getitem__(self, rows: slice) -> "TensorSlice":
        return attrs.evolve(self, rows=self.rows[rows])

    def pieces(self) -> Iterator["TensorSlice"]:
        """A few megabytes at a time, so that a large matrix is never in memory twice."""
        count = max(1, PIECE_VALUES // math.prod(self.row_shape))
        return (self[first : first + count] for first in range(0, len(self.rows), count))


class WeightSource(Protocol):
    """`check` and `read` as often as needed, and then `finish`. Reading on after that takes another `finish`.

    Several threads may read at once.
    """

    @property
    def sizes(self) -> Mapping[str, int]:
        """The number of values in each tensor, by name."""

    def check(self, part: TensorSlice) -> None:
        """Raise `CheckpointError` unless the tensor is there, with that shape and a type that can be read."""

    def read(self, part: TensorSlice) -> torch.Tensor:
        """The rows, as floats, even if they are stored quantised. Raises as `check` does."""

    def format_of(self, name: str) -> QuantFormat | None:
        """How a matrix is quantised, or None if it is stored as floats or is not there."""

    def read_quantized(self, part: TensorSlice) -> QuantizedMatrix:
        """The rows of a matrix that has a format, as the file's own codes."""

    def map_table(self, part: TensorSlice, constants: Constants) -> MappedTable:
        """A whole n-gram table, which outlives the source. If `constants` are stored beside it, they must be these."""

    def finish(self, skipped: Iterable[str]) -> list[str]:
        """The digests that identify the weights that were read, for the fingerprint.

        Raises `CheckpointError` for a tensor that was not read, unless its name begins with one of `skipped`.
        """


def head_is_embedding(read: Callable[[TensorSlice], torch.Tensor], shape: tuple[int, ...]) -> bool:
    """Whether the two matrices are equal once rounded. If not, `transformers` unties them, whatever the config says."""
    both = (TensorSlice(name, shape, range(shape[0])).pieces() for name in (EMBEDDING, LM_HEAD))
    return all(read(ours).bfloat16().equal(read(theirs).bfloat16()) for ours, theirs in zip(*both, strict=True))
