"""Programs that end without closing their engine."""

import os
import subprocess
import sys

import pytest

from checkpoints import hybrid_model, write_checkpoint
from samebits_engine import Engine, EngineOptions
from stepping import request, text

pytestmark = pytest.mark.slow

PROMPT = text(1, 390)
POOLS = {"device": "cpu", "kv_tokens": 8192, "snapshots": 8}

GENERATING = f"""
import sys, threading
from samebits_engine import Engine, EngineOptions, Finished
from stepping import request

def listener(events):
    started.set()
    if isinstance(events[-1], Finished):
        print(events[-1].error)

started = threading.Event()
engine = Engine(sys.argv[1], EngineOptions(store=sys.argv[2], tensor_parallel=int(sys.argv[3]), **{POOLS}))
engine.submit([request({PROMPT}, None)], listener)
started.wait()
"""

BLOCKED = """
import os, signal, sys, threading, warnings
from fake_backend import FakeEngine
from samebits_engine._scheduler import engine_core
from stepping import request

engine_core._SECONDS_TO_CLOSE_AT_EXIT = 0.1
engine, started = FakeEngine(), threading.Event()
engine.submit([request([1])], lambda events: (started.set(), threading.Event().wait()))
started.wait()
warnings.filterwarnings("ignore", ".*fork")
engine._core._lock.acquire()  # As when another thread is submitting.
if os.fork() == 0:
    signal.alarm(30)
    sys.exit(3)
engine._core._lock.release()
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def run(script, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    return ended.returncode, ended.stdout, ended.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_engine_that_is_generating_at_exit_is_closed_and_loses_no_write(ranks, tmp_path):
    folder, store = write_checkpoint(tmp_path / "model", hybrid_model()), tmp_path / "store"
    assert run(GENERATING, folder, store, ranks) == (0, "the engine was closed\n", "")
    with Engine(folder, EngineOptions(store=store, **POOLS)) as engine:
        [completion] = engine.generate([request(PROMPT)])
    assert completion.cache_report.cached_tokens == 384


def test_neither_a_blocked_listener_nor_a_fork_keeps_a_process_from_exiting():
    assert run(BLOCKED) == (0, "3\n", "")
