"""The tile table: each kernel's launch parameters, by GPU architecture and shape class. Nothing is tuned at run time.

A tile may change a kernel's speed but never its bits, so the table is no part of any fingerprint. Whatever orders a sum
must be a constant of the kernel instead. `benchmarks/gpu/sweep.py` writes a tile only after it has given the bits of
the default. That check holds for one compiler, so a section applies to one architecture and one version of Triton:

    {"sm_90, Triton 3.7.1": {"linear": {"16 x 4096 x 12288": {"rows": 64, "columns": 32, ...}}}}

The file that $SAMEBITS_TILES names comes first, then `tiles.json` beside this module, then the kernel's default.
"""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import attrs
import triton

from .hardware import current_architecture
from .language import INTERPRETED

T = TypeVar("T")
Shape = tuple[int, ...]

_VARIABLE = "SAMEBITS_TILES"
_PACKAGED = Path(__file__).with_name("tiles.json")


class TileTable(Generic[T]):
    """One kernel's tiles. Call it with a shape class, a few integers, to get the tile for the current GPU.

    A tile is a frozen attrs class of positive integers and flags. `default(architecture, *shape)` gives it where the
    table has none; the architecture is 90 for sm_90, and under the interpreter. Round sizes that depend on the batch
    with `block_size`, so that there are few classes and a warm-up can reach them all.
    """

    def __init__(self, kernel: str, default: Callable[..., T]) -> None:
        self.kernel, self._default = kernel, default
        self._found: dict[tuple[int, Shape], T] = {}
        self._forced: tuple[T | None, list[tuple[Shape, T]]] | None = None

    def __call__(self, *shape: int) -> T:
        if self._forced is not None:
            tile, lookups = self._forced
            lookups.append((shape, self._default(current_architecture(), *shape) if tile is None else tile))
            return lookups[-1][1]
        key = current_architecture(), shape
        if key not in self._found:
            self._found[key] = self._find(shape)
        return self._found[key]

    @contextlib.contextmanager
    def forced(self, tile: T | None) -> Iterator[list[tuple[Shape, T]]]:
        """For sweeps and tests: use this tile for every shape, or with None the defaults. Lists the lookups made."""
        before, self._forced = self._forced, (tile, [])
        try:
            yield self._forced[1]
        finally:
            self._forced = before

    def _find(self, shape: Shape) -> T:
        default, name = self._default(current_architecture(), *shape), shape_name(shape)
        for path, kernels in _sections(os.environ.get(_VARIABLE), section_name()):
            if (fields := kernels.get(self.kernel, {}).get(name)) is not None:
                try:
                    return type(default)(**fields)
                except (TypeError, ValueError) as error:
                    raise ValueError(f"{path}: the tile of {self.kernel} for {name} is wrong: {error}") from None
        return default


def power_of_two(least: int) -> Callable[[object, "attrs.Attribute[int]", int], None]:
    """A validator for a tile's field."""

    def validate(tile: object, field: "attrs.Attribute[int]", value: int) -> None:
        if value < least or value & (value - 1):
            raise ValueError(f"{field.name} must be a power of two from {least} up, not {value}")

    return validate


def section_name() -> str:
    return f"{'interpreter' if INTERPRETED else f'sm_{current_architecture()}'}, Triton {triton.__version__}"


def shape_name(shape: Shape) -> str:
    return " x ".join(str(int(size)) for size in shape)


def read_table(path: Path) -> dict[str, Any]:
    """Tiles as dictionaries, by section, kernel and shape class."""
    try:
        table: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the tile table {path}: {error}") from None
    level = [table]
    for what in ("the file", "a section", "a kernel's entry", "a tile"):
        if not all(isinstance(each, dict) for each in level):
            raise ValueError(f"{path} is no tile table: {what} is not a JSON object")
        level = [value for each in level for value in each.values()]
    for value in level:
        if not isinstance(value, bool) and not (isinstance(value, int) and value > 0):
            raise ValueError(f"{path}: a tile holds positive integers and flags, not {value!r}")
    return table


@functools.cache
def _sections(own_path: str | None, section: str) -> list[tuple[Path, dict[str, Any]]]:
    sections = [(_PACKAGED, read_table(_PACKAGED).get(section, {}))]
    if own_path:
        table = read_table(Path(own_path))
        if section not in table:
            warnings.warn(f"${_VARIABLE} is ignored: {own_path} has no tiles for {section}", stacklevel=1)
        sections.insert(0, (Path(own_path), table.get(section, {})))
    return sections
