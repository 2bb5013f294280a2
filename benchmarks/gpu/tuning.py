"""The sweep of tiles, as a part of the run."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rows import Row, Status, check

_SECONDS_BESIDE_THE_SWEEP = 25
"""For its imports, and for the shape that it is in when its time ends."""


def sweep(out, seconds):
    budget = 1 if os.environ.get("TRITON_INTERPRET") == "1" else seconds - _SECONDS_BESIDE_THE_SWEEP
    table = Path(out or tempfile.gettempdir(), "tiles.json")
    command = [sys.executable, Path(__file__).with_name("sweep.py"), "--seconds", str(budget), "--out", table]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(child.stdout)
    if child.returncode:
        yield check("Sweep", False, f"exited with status {child.returncode}")
        return
    for line in child.stdout.splitlines():
        kernel, _, result = line.partition(": ")
        yield Row(f"Sweep: {kernel}", result, Status.MEASURED)
