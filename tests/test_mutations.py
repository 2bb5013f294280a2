"""`mutations.py` is too slow for CI. This keeps its patches and its tests' names from going stale."""

import ast
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MUTATIONS = runpy.run_path(ROOT / "tests" / "mutations.py")["MUTATIONS"]


@pytest.mark.parametrize("mutation", MUTATIONS.values(), ids=MUTATIONS)
def test_the_patch_applies_and_its_test_exists(mutation):
    compile(mutation.apply((ROOT / mutation.file).read_text()), mutation.file, "exec")
    file, name = mutation.test.partition("[")[0].split("::")
    assert name in [
        node.name for node in ast.parse((ROOT / file).read_text()).body if isinstance(node, ast.FunctionDef)
    ]


@pytest.mark.parametrize("copies", [0, 2])
def test_a_patch_must_match_exactly_once(copies):
    mutation = MUTATIONS["checksum-skipped"]
    with pytest.raises(ValueError, match=f"{copies} times"):
        mutation.apply(mutation.whole * copies)
