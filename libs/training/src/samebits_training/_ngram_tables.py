"""Qwen4's n-gram tables, which are too large to load. They are frozen, and stay in the checkpoint's files.

Those files are held open, so they may be renamed, replaced or deleted, but not written to.
"""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from samebits_engine import CheckpointError, modeling

from ._files import OpenFile

_SHARD = re.compile(r"\.ngram_embedding\.(shard_\d+\.)?weight$")


class NgramTables:
    def __init__(
        self,
        folder: Path,
        files: Mapping[str, Sequence[str]],
        configs: Mapping[int, modeling.NgramConfig],
        source: modeling.WeightSource,
    ) -> None:
        """`files` has the names of the tensors in each, and `configs` is by layer. This finishes the `source`."""
        self._folder, self._files, self._configs = folder.absolute(), files, configs
        self._mapped = {}
        for layer, config in configs.items():
            name, shape = f"layers.{layer}.ple.ple_embedding.{modeling.NGRAM_TABLE}", config.table_shape
            whole = modeling.TensorSlice(name, shape, range(shape[0]))
            self._mapped[layer] = source.map_table(whole, config.hash_tensors)
        confirm = functools.partial(_confirm, list(self._mapped.values()))
        self.shards: dict[str, OpenFile] = {}
        """The file of each of the tables' tensors, by its stored name."""
        for file, names in files.items():
            if shards := list(filter(_SHARD.search, names)):
                self.shards |= dict.fromkeys(shards, OpenFile(folder / file, confirm))
        self._digests = source.finish([""])

    def look_up(self, sequences: Sequence[Tensor]) -> dict[int, Tensor]:
        """For each layer that has a table, [tokens, size]: the rows of all its heads."""
        found = {}
        for layer, config in self._configs.items():
            length = config.hash.length
            padded = (np.pad(each.numpy(), (length - 1, 0), constant_values=-1) for each in sequences)
            ngrams = np.concatenate([np.lib.stride_tricks.sliding_window_view(each, length) for each in padded])
            rows = self._mapped[layer].read(config.hash.rows(ngrams[:, ::-1]).ravel())
            found[layer] = torch.from_numpy(rows).view(len(ngrams), config.size)
        return found

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened_again, (self._folder, self._files, self._configs, self._digests)


def _confirm(tables: Sequence[modeling.MappedTable]) -> None:
    for table in tables:
        table.confirm()


def _opened_again(
    folder: Path, files: Mapping[str, Sequence[str]], configs: Mapping[int, modeling.NgramConfig], digests: list[str]
) -> NgramTables:
    with contextlib.closing(modeling.read_checkpoint(folder).open_weights()) as source:
        tables = NgramTables(folder, files, configs, source)
    if tables._digests != digests:
        raise CheckpointError(
            f"a pickled policy maps its n-gram tables from {folder}, which holds other weights by now"
        )
    return tables
