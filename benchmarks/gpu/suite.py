"""The libraries' tests for GPUs, with a row for each library."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from rows import Row, Status

_ROOT = Path(__file__).resolve().parents[2]
_NEEDS = {library: ["pytest", "transformers"] for library in ("engine", "training")}
_SECONDS_TO_REPORT = 12


def gpu_tests(processes, seconds):
    """A rehearsal only collects them, since `hatch run test:triton` runs them."""
    folders = {}
    for folder in sorted(_ROOT.glob("libs/*/tests/gpu")):
        library = folder.parents[1].name
        if missing := [name for name in _NEEDS.get(library, ["pytest"]) if not importlib.util.find_spec(name)]:
            yield Row(f"Tests: {library}", f"{missing[0]} is not installed", Status.SKIPPED)
        else:
            folders[library] = folder.relative_to(_ROOT)
    if folders and os.environ.get("TRITON_INTERPRET") == "1":
        status = _pytest(["--collect-only", *folders.values()], _ROOT, 1, seconds)
        yield Row("Tests", "collected", Status.FAILED if status else Status.REHEARSED)
    elif folders:
        yield from run_tests(_ROOT, folders, processes, seconds - _SECONDS_TO_REPORT)


def run_tests(root, folders, processes, seconds):
    """`folders` are relative to `root`, and listed by the name of their row."""
    with tempfile.TemporaryDirectory() as temporary:
        report = Path(temporary, "junit.xml")
        status = _pytest([f"--junit-xml={report}", *folders.values()], root, processes, seconds)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failures = 0
    for name, folder in folders.items():
        own = [case for case in cases if _path(case).startswith(".".join(folder.parts))]
        counts = Counter(map(_outcome, own))
        result = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "none ran"
        if failed := [case.get("name") for case in own if _outcome(case) == "failed"]:
            failures += len(failed)
            yield Row(f"Tests: {name}", f"{result}: {', '.join(failed[:2])}", Status.FAILED)
        else:
            yield Row(
                f"Tests: {name}", result, Status.PASSED if counts["passed"] and status in (0, 1) else Status.SKIPPED
            )
    if status is None:
        yield Row("Tests", f"stopped after {seconds:.0f} s", Status.FAILED)
    elif status and not failures:
        yield Row("Tests", f"pytest exited with status {status}", Status.FAILED)


def _pytest(arguments, root, processes, seconds):
    """The exit status, or None if it had to be interrupted.

    The suite makes errors of warnings, which holds only for the versions that it pins and without others' plug-ins.
    """
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", "--durations=10", "-p", "no:cacheprovider"]
    command += ["--ignore=libs/engine/tests/gpu/test_cuda_builds.py"]
    command += [
        "-W",
        "default",
        "--disable-warnings",
        "--continue-on-collection-errors",
        "-o",
        "faulthandler_timeout=100",
    ]
    if processes > 1 and importlib.util.find_spec("xdist"):
        command += ["-p", "xdist.plugin", "-n", str(processes), "--dist", "worksteal"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "2"}
    with subprocess.Popen([*command, *arguments], cwd=root, env=environment) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # It then reports the tests that have ended.
            return None


def _path(case):
    """A module that could not be collected has a name and no class."""
    return case.get("classname") or case.get("name", "")


def _outcome(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
