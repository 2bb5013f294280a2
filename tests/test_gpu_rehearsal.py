"""Every part of `benchmarks/gpu` runs, on tiny shapes under Triton's interpreter."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[1]


def benchmark(*arguments, **environment):
    command = [sys.executable, ROOT / "benchmarks" / "gpu", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_a_rehearsal_passes_and_reports_no_time(tmp_path):
    """But for `speed-35B-A3B`, which is the code of `speed-9B`."""
    parts = "compile", "tests", "serve", "bits", "speed-9B", "kernels", "sweep"
    run = benchmark(*parts, "--seconds", "5000", "--out", tmp_path, TRITON_INTERPRET="1")
    assert run.returncode == 0, run.stdout + run.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"report.md", "report.json", "logs.txt", "tiles.json"}
    assert run.stdout.strip() == (tmp_path / "report.md").read_text().strip()
    assert run.stdout.strip().splitlines()[-1].startswith("**Rehearsal PASSED**")
    assert not re.search(r"\d (ms|us)\b", run.stdout)

    rows = [row for part in json.loads((tmp_path / "report.json").read_text())["parts"] for row in part["rows"]]
    assert [row for row in rows if row["figures"]] == []
    assert {row["name"] for row in rows if row["status"] == "passed"} >= {
        *(f"9B: {name}" for name in ("in a crowd", "warm", "preempted", "from the host cache", "from a store")),
        "35B-A3B with MTP: against eager, without speculation",
        "samebits verify, through a store",
    }


def test_random_bfloat16_weights_do_not_pass_for_quantised_ones():
    run = benchmark("speed-9B", "-o", "quantize=int4")
    assert (run.returncode, run.stdout) == (2, "")
    assert "only the part serve can quantize" in run.stderr


def test_without_a_gpu_it_says_why():
    run = benchmark(TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert (run.returncode, run.stdout) == (1, "")
    assert "finds no GPU. It is built" in run.stderr
