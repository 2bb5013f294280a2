"""Whatever a release offered keeps working. Each folder beside this file holds what one release's own code recorded.

If one of these tests fails, mend the product. Never edit or record again the pins of a past release.
"""

import json
import shutil
from pathlib import Path

import pytest

from pin_commands import describe_commands
from pin_compare import breaks
from pin_http import describe_server
from pin_models import CASES, run
from pin_python import describe_packages

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/models.json"))


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_compatible(name, current):
    assert RELEASES
    found = [f"{release.name}: {fault}" for release in RELEASES for fault in breaks(read(release, name), current)]
    assert not found, "\n".join(found)


def pinned_models(key):
    return [
        pytest.param(release, CASES[name], pins, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, pins in read(release, "models").items()
        if key in pins
    ]


def test_public_names_and_their_parameters():
    assert_compatible("python", describe_packages())


def test_commands_and_their_flags():
    assert_compatible("commands", describe_commands())


def test_routes_reply_fields_and_metrics(tmp_path):
    assert_compatible("http", describe_server(tmp_path))


@pytest.mark.parametrize(("release", "case", "pins"), pinned_models("bits"))
def test_a_cold_run_gives_the_released_fingerprint_and_bits(tmp_path, release, case, pins):
    assert run(tmp_path, case) == (pins["bits"], [0, 0])


@pytest.mark.parametrize(("release", "case", "pins"), pinned_models("stored tokens"))
def test_a_released_store_gives_hits_with_the_released_bits(tmp_path, release, case, pins):
    bits, stored_tokens = run(tmp_path / "model", case, shutil.copytree(release / "store", tmp_path / "store"))
    assert stored_tokens == pins["stored tokens"]
    assert all(stored_tokens)
    assert bits == pins["bits"]
