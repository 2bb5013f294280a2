"""A `WeightSource` for models that are too large to write to disk first."""

import math
import zlib
from types import SimpleNamespace

import attrs
import torch

from samebits_engine._checkpoint.ngram_tables import map_a_copy

_BLOCK_VALUES = 1 << 22
_TABLE_ROWS = 4099


class RandomWeights:
    """Has whatever tensor is asked for, and an MTP module. On the meta device it takes no memory.

    Values are drawn on `device`. They depend on the tensor's name, and not on the order or the pieces in which it is
    read, so two engines have the same model.
    """

    def __init__(self, device="cpu"):
        self._device = torch.device(device)
        self._generator = None if self._device.type == "meta" else torch.Generator(device)
        self.sizes = {"mtp.fc.weight": 0, "mtp.fc_hidden.weight": 0}  # The loader looks here for an MTP module.

    def check(self, part):
        pass

    def read(self, part):
        rows, size = part.rows, max(1, _BLOCK_VALUES // math.prod(part.row_shape))
        if self._generator is None:
            return torch.empty((len(rows), *part.row_shape), dtype=torch.bfloat16, device=self._device)
        first, last = (rows[0], rows[-1]) if isinstance(rows, range) else (min(rows), max(rows))
        starts = range(first - first % size, last + 1, size)
        blocks = [self._block(part, start, size) for start in starts]
        values = (torch.cat(blocks) if len(blocks) > 1 else blocks[0])[first - starts[0] : last + 1 - starts[0]]
        return values if rows == range(first, last + 1) else values[[row - first for row in rows]]

    def format_of(self, name):
        return None

    def map_table(self, part, constants):
        """However large the table, it repeats a few rows, which are on the host."""
        few = attrs.evolve(part, shape=(_TABLE_ROWS, part.shape[1]), rows=range(_TABLE_ROWS))
        table = map_a_copy(few, RandomWeights().read)
        return SimpleNamespace(read=lambda rows: table.read(rows % _TABLE_ROWS))

    def finish(self, skipped):
        return ["random"]

    def close(self):
        pass

    def _block(self, part, start, size):
        rows = min(size, part.shape[0 if part.expert is None else 1] - start)
        mean = -5 if part.name.endswith("dt_bias") else 0  # Slow decays, or a wrong state would soon be forgotten.
        deviation = part.shape[-1] ** -0.5 if part.row_shape else 0.3
        self._generator.manual_seed(zlib.crc32(f"{part.name} {part.expert} {start}".encode()))
        block = torch.empty((rows, *part.row_shape), dtype=torch.bfloat16, device=self._device)
        return block.normal_(mean, deviation, generator=self._generator)
