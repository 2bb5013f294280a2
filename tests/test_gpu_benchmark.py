"""`benchmarks/gpu` gives a true verdict, whatever its parts do."""

import importlib
import json
import math
import os
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from interrupts import interruptible
from random_weights import RandomWeights
from samebits_engine import Token
from samebits_engine._checkpoint.weight_source import TensorSlice
from waiting import wait_until

pytest.importorskip("triton")

ROOT = Path(__file__).parents[1]
PARTS = """
import itertools, os, signal, subprocess, time
from rows import Row, compare

def passes(nap=0):
    began = time.time()
    time.sleep(nap)
    yield Row("fine", "", "passed", {"began": began, "ended": time.time()})

def misses():
    yield compare("slow", 3, "the floor", 2, 1.3)

def raises():
    yield from passes()
    open(os.path.expanduser("~/private/missing.txt"))

def dies():
    yield from passes()
    os.kill(os.getpid(), signal.SIGKILL)

def hangs():
    yield Row("child", str(subprocess.Popen(["sleep", "600"]).pid), "passed")
    time.sleep(600)

def interrupts():
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)

def is_silent():
    yield from ()

def depends_on_the_batch():
    import bits, samebits_row_kernels.triton as row
    linear = row.linear
    row.linear = lambda x, *rest, **options: linear(x, *rest, **options).mul_(1 + len(x) / 1000)
    yield from itertools.islice(bits.dense("9B", 2, {}), 2)
"""


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "gpu")
    names = "bits", "harness", "machine", "models", "plan", "profiles", "suite", "summary"
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


@pytest.fixture
def card(gpu):
    def make(gib):
        facts = {"card": "A card", "architecture": 90, "cores": 16, "driver": "1", "versions": {}, "commit": "abc"}
        return gpu.machine.Machine(rehearsal=False, free_bytes=gib * 2**30, **facts)

    return make


@pytest.fixture
def run(gpu, card, tmp_path, monkeypatch):
    """Runs parts, each given as a function's name or as (name, settings), on a card of 10 GiB."""
    (tmp_path / "parts.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT / 'tests' / 'support'}", prepend=os.pathsep)

    def run(*parts, seconds=600):
        pairs = [(part, {}) if isinstance(part, str) else part for part in parts]
        made = [gpu.harness.Part(f"part{n}", f"parts:{name}", **settings) for n, (name, settings) in enumerate(pairs)]
        results = gpu.harness.run(made, tmp_path, card(10).free_bytes, time.monotonic() + seconds)
        return gpu.summary.Report(card(10), {}, results, 1)

    return run


def statuses(report):
    return [row.status for row in report.rows]


def test_a_missed_target_is_reported_and_fails_nothing(run):
    report = run("passes", "misses")
    assert report.verdict.value == 0
    assert report.markdown().endswith(
        "| slow | 3 ms, 1.50 x the floor; target 1.3 | MISSED |\n\n**PASSED**: 1 passed, 1 missed, in 1 s.\n"
    )


@pytest.mark.parametrize(("part", "cause"), [("raises", "FileNotFoundError"), ("dies", "died: Killed")])
def test_a_crash_fails_the_run_and_costs_only_its_part(run, part, cause):
    report = run(part, "passes")
    assert (statuses(report), report.verdict.value) == (["passed", "FAILED", "passed"], 1)
    assert cause in report.markdown()
    everything = report.markdown() + report.logs() + json.dumps(report.as_json())
    assert [path for path in (str(ROOT), "private", "/tmp/") if path in everything] == []


def test_a_part_that_hangs_is_stopped_with_its_children_and_shows_where(run):
    report = run(("hangs", {"seconds": 5}), "passes")
    assert (statuses(report), report.verdict.value) == (["passed", "FAILED", "passed"], 1)
    assert "in hangs" in report.markdown()

    def gone():
        try:
            return psutil.Process(int(report.rows[0].result)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(gone, 10)


def test_a_part_without_rows_fails(run):
    assert run("is_silent").verdict.value == 1


def test_a_skipped_part_is_not_a_pass(run):
    report = run("passes", ("passes", {"memory": 11 * 2**30}), ("passes", {"least_seconds": 700}))
    assert [row.result for row in report.rows[1:]] == [
        "needs 11 GiB of GPU memory, and 10 GiB are free",
        "no time was left",
    ]
    assert (report.verdict.value, report.markdown().splitlines()[-1]) == (
        3,
        "**INCOMPLETE**: 1 passed, 2 skipped, in 1 s.",
    )


def test_a_part_that_the_run_has_too_little_time_for_is_not_a_pass(run):
    assert run(("hangs", {"least_seconds": 0}), seconds=3).verdict.value == 3


def test_an_interrupted_run_still_reports(run):
    with interruptible():
        assert statuses(run("passes", "interrupts", "passes")) == ["passed", "skipped", "skipped"]


def test_timed_parts_run_alone_and_others_as_memory_allows(run):
    def part(nap, **settings):
        return "passes", {"arguments": {"nap": nap}} | settings

    large = {"shared": True, "memory": 6 * 2**30}
    report = run(part(2, **large), part(0, **large), part(2, shared=True), part(0.3), part(0, shared=True))
    first, second, small, timed, last = (row.figures for row in report.rows)
    assert small["began"] < first["ended"] < second["began"]
    assert max(second["ended"], small["ended"]) < timed["began"] < timed["ended"] < last["began"]


def test_kernels_that_depend_on_the_batch_fail_the_run(run, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    report = run(("depends_on_the_batch", {"seconds": 600}))
    assert (statuses(report), report.verdict.value) == (["passed", "FAILED"], 1)
    assert "answers differ" in report.rows[1].result


def test_bits_are_compared_exactly_and_need_evidence(gpu):
    answer, other = ([Token(1, -1.0), Token(2, logprob)] for logprob in (-2.0, math.nextafter(-2.0, 0)))
    assert gpu.bits.same_bits("", [answer], [answer], hits=1).status == "passed"
    assert gpu.bits.same_bits("", [answer], [answer], hits=0).status == "FAILED"
    for changed in (other, answer[:1]):
        row = gpu.bits.same_bits("", [answer, answer], [answer, changed], hits=1)
        assert (row.status, row.result) == ("FAILED", "1 of 2 answers differ, first request 1 at token 1")
    for logprobs in ([-1.0] * 4, [-1.0, -2.0, math.nan]):
        completion = SimpleNamespace(tokens=[Token(0, logprob) for logprob in logprobs])
        assert gpu.bits.soundness("", [completion]).status == "FAILED"


def test_the_suite_has_a_row_for_each_folder(gpu, tmp_path):
    bodies = {"good": "def test_a(): pass", "bad": "def test_b(): assert 0", "broken": "import nothing_of_the_kind"}
    bodies["idle"] = "import pytest\ndef test_c(): pytest.skip()"
    for name, body in bodies.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / f"test_{name}.py").write_text(body)
    (tmp_path / "pytest.ini").touch()
    rows = list(gpu.suite.run_tests(tmp_path, {name: Path(name) for name in bodies}, 2, 300))
    assert [row.status for row in rows] == ["passed", "FAILED", "FAILED", "skipped"]
    assert rows[1].result == "1 failed: test_b"


def test_a_profile_counts_overlapping_kernels_once_and_only_within_the_steps(gpu):
    spans = [(0, 120, "_linear"), (110, 150, "void at::native::fill<4>(int)"), (180, 300, "_linear"), (300, 400, "x")]
    assert gpu.profiles.breakdown("", spans, [100, 200]).result == "idle 30%; linear 40%, fill 40%; 3 kernels"


def test_the_floors_have_the_published_sizes(gpu):
    dense, sparse = (gpu.models.Model.named(name, rehearsal=False) for name in ("9B", "35B-A3B"))
    assert (round(dense.decode_bytes / 1e9, 1), dense.kv_bytes, dense.state_bytes) == (15.9, 32768, 48 * 2**20)
    assert (round(sparse.decode_bytes / 2e9), sparse.weight_bytes // 2e9) == (3, 35)


@pytest.mark.parametrize(("gib", "too_large"), [(78, []), (39, ["bits-35B-A3B", "speed-35B-A3B"])])
def test_the_plan_fits_the_card(gpu, card, gib, too_large):
    parts = {part.name: part for part in gpu.plan.choose([], card(gib), {}, None)}
    assert [name for name, part in parts.items() if part.memory > gib * 2**30] == too_large
    assert parts["speed-9B"].arguments["batch"] == (128 if gib > 50 else 8)
    assert [part.name for part in gpu.plan.choose(["speed-9B"], card(gib), {}, None)] == ["compile", "speed-9B"]


def test_random_weights_depend_on_the_name_and_not_on_the_pieces():
    whole = TensorSlice("a.weight", (1100, 4096), range(1100))
    values = RandomWeights().read(whole)
    assert values.equal(torch.cat([RandomWeights().read(part) for part in (whole[:1000], whole[1000:])]))
    assert values[[1099, 3]].equal(RandomWeights().read(TensorSlice(whole.name, whole.shape, [1099, 3])))
    assert not values[0].equal(values[1024])
    assert not values[:1].equal(RandomWeights().read(TensorSlice("b.weight", whole.shape, range(1))))
