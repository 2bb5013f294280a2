"""The tile table, and the sweep that writes it."""

import importlib
import json
import math
import sys
from pathlib import Path

import attrs
import pytest
import torch

from triton_rig import DEVICE, INTERPRETED  # isort: skip

from samebits_row_kernels._triton import tiles
from samebits_row_kernels.triton_primitives import TileTable


@attrs.frozen
class Tile:
    rows: int
    persistent: bool = False


@pytest.fixture
def table():
    return TileTable("toy", lambda architecture, rows, columns: Tile(rows))


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_TILES", str(tmp_path / "own.json"))
    return tmp_path / "own.json"


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "benchmarks" / "gpu")
    return importlib.import_module("sweep")


def section(entries, name=None):
    return json.dumps({name or tiles.section_name(): {"toy": entries}})


def test_the_users_file_comes_before_the_packaged_one_and_that_before_the_default(table, own_file, monkeypatch):
    monkeypatch.setattr(tiles, "_PACKAGED", own_file.with_name("packaged.json"))
    tiles._PACKAGED.write_text(section({"1 x 2": {"rows": 10}, "3 x 4": {"rows": 30}}))
    own_file.write_text(section({"1 x 2": {"rows": 11, "persistent": True}}))
    assert [table(1, 2), table(3, 4), table(5, 6)] == [Tile(11, True), Tile(30), Tile(5)]
    with table.forced(None) as lookups:
        table(1, 2)
        with table.forced(Tile(7)):
            assert table(1, 2) == Tile(7)
    assert lookups == [((1, 2), Tile(1))]
    assert table(1, 2) == Tile(11, True)


def test_tiles_that_were_checked_under_another_triton_are_not_used(table, own_file):
    own_file.write_text(section({"1 x 2": {"rows": 11}}, tiles.section_name() + ".1"))
    with pytest.warns(UserWarning, match="own.json has no tiles for .*, Triton 3"):
        assert table(1, 2) == Tile(1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read the tile table .*No such file"),
        ("{", "cannot read the tile table"),
        ("[]", "the file is not a JSON object"),
        (section({"1 x 2": [64]}), "a tile is not a JSON object"),
        (section({"1 x 2": {"rows": 0}}), "positive integers and flags, not 0"),
        (section({"1 x 2": {"rows": "64"}}), "positive integers and flags, not '64'"),
        (section({"1 x 2": {"rows": 1, "height": 2}}), "the tile of toy for 1 x 2 is wrong: .*'height'"),
    ],
)
def test_a_bad_table_is_refused_with_its_path(table, own_file, text, message):
    if text:
        own_file.write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        table(1, 2)
    assert str(own_file) in str(error.value)


def test_the_sweep_writes_the_fastest_tile_that_keeps_the_bits(sweep, table, own_file, monkeypatch):
    """A tile's rows stand for its time. One row gives -0 for 0, and two rows do not fit the GPU."""
    tile_case = importlib.import_module("tile_case")

    def run(copy):
        if table(9, 5).rows == 2:
            raise RuntimeError("out of shared memory")
        return [torch.tensor([-0.0 if table(9, 5).rows == 1 else 0.0], device=DEVICE)]

    monkeypatch.setattr(sweep, "seconds_per_run", lambda work: table(9, 5).rows)
    case = tile_case.Case(table, [Tile(rows) for rows in (1, 2, 4, 3, 20)], lambda device: tile_case.Work(run))
    outcome = sweep.sweep(case, math.inf)
    assert (outcome.best, outcome.other_bits, outcome.failed) == (Tile(3), 1, 1)
    assert sweep.sweep(case, 0).best is None
    own_file.write_text(section({"1 x 2": {"rows": 11}}))
    sweep.record(own_file, "toy", outcome)
    assert [table(9, 5), table(1, 2)] == [Tile(3), Tile(11)]


@pytest.mark.skipif(not INTERPRETED, reason="`hatch run test:gpu` runs the real sweep")
def test_a_rehearsal_of_the_sweep(sweep, tmp_path, monkeypatch, capsys):
    kernels = ["linear", "quantized_linear", "expert_linear", "attend"]
    monkeypatch.setattr(sweep, "MIN_GAIN", 0)
    monkeypatch.setattr(sys, "argv", ["sweep.py", "--out", str(tmp_path / "tiles.json"), *kernels])
    sweep.main()
    assert capsys.readouterr().out.count("0 tiles changed bits, 0 failed") == len(kernels)
    written = tiles.read_table(tmp_path / "tiles.json")[tiles.section_name()]
    assert all(written[kernel] for kernel in kernels)
