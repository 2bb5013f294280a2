"""Runs each part in a process of its own, so that a crash, a hang or a CUDA error costs only that part.

Parts start in order. Those that time nothing share the machine as far as the GPU's memory allows; the others have it
to themselves. Whatever happens to a part, it leaves at least one row, and the rows that it had yielded are kept.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import attrs
from rows import Row, Status

GIB = 2**30
_GRACE_SECONDS = 2


@attrs.frozen
class Part:
    name: str
    function: str
    """`module:name` of a generator of rows."""
    arguments: dict = attrs.field(factory=dict)
    seconds: float = attrs.field(default=60, kw_only=True)
    """Its time limit, which is lowered to what is left of the run's."""
    least_seconds: float = attrs.field(default=10, kw_only=True)
    """It is skipped if less time than this is left."""
    takes_seconds: bool = attrs.field(default=False, kw_only=True)
    """The function is told its limit, as the argument `seconds`."""
    memory: float = attrs.field(default=0, kw_only=True)
    """The bytes of GPU memory that it needs."""
    shared: bool = attrs.field(default=False, kw_only=True)
    after: str | None = attrs.field(default=None, kw_only=True)
    """An earlier part that must have ended, well or not."""
    warm_up: bool = attrs.field(default=False, kw_only=True)
    """It runs only to fill the compiler's cache, so its rows are dropped."""


@attrs.frozen
class Result:
    name: str
    rows: list[Row]
    log: str = ""
    seconds: float = 0


def run(parts, folder, free_bytes, deadline):
    """A result for each part, in their order. After Ctrl-C, those that had not ended are reported as skipped."""
    waiting, running, results = list(parts), [], {}
    try:
        while waiting or running:
            for process in list(running):
                if result := process.poll():
                    running.remove(process)
                    results[result.name] = result
                    print(f"{result.name} ended after {result.seconds:.0f} s", file=sys.stderr)
            if part := _next(waiting, [process.part for process in running], free_bytes):
                left = deadline - time.monotonic() - _GRACE_SECONDS
                if reason := _obstacle(part, free_bytes, left):
                    results[part.name] = _skipped(part, reason)
                else:
                    running.append(_Process(part, folder / part.name, min(part.seconds, left)))
                waiting.remove(part)
            else:
                time.sleep(0.05)
    except KeyboardInterrupt:
        for process in running:
            results[process.part.name] = process.end(Row(process.part.name, "interrupted", Status.SKIPPED))
    finally:
        for process in running:
            process.stop()
    return [results.get(part.name) or _skipped(part, "interrupted") for part in parts]


def _next(waiting, running, free_bytes):
    """The part to start or to skip now, if there is one."""
    if not running:
        return waiting[0] if waiting else None
    if not all(part.shared for part in running):
        return None
    unfinished, room = {part.name for part in waiting + running}, free_bytes - sum(part.memory for part in running)
    for part in waiting:
        if not part.shared:
            break
        if part.after not in unfinished and part.memory <= room:
            return part
    return None


def _obstacle(part, free_bytes, seconds_left):
    if part.memory > free_bytes:
        return f"needs {part.memory / GIB:.0f} GiB of GPU memory, and {free_bytes / GIB:.0f} GiB are free"
    return "no time was left" if seconds_left < part.least_seconds else None


def _skipped(part, reason):
    return Result(part.name, [] if part.warm_up else [Row(part.name, reason, Status.SKIPPED)])


class _Process:
    def __init__(self, part, folder, seconds):
        self.part, self._folder, self._seconds, self._began = part, folder, seconds, time.monotonic()
        (folder / "tmp").mkdir(parents=True)
        (folder / "rows.jsonl").touch()
        arguments = part.arguments | ({"seconds": seconds} if part.takes_seconds else {})
        (folder / "call.json").write_text(json.dumps({"function": part.function, "arguments": arguments}))
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("worker.py"), folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(folder / "tmp"), "PYTHONUNBUFFERED": "1"},
                process_group=0,
            )

    def poll(self):
        """The result, once there is one."""
        name, status = self.part.name, self._process.poll()
        if status is None:
            if time.monotonic() - self._began < self._seconds:
                return None
            if self._seconds < self.part.seconds:
                return self.end(Row(name, f"the run's time was up after {self._seconds:.0f} s of it", Status.SKIPPED))
            return self.end(Row(name, f"stopped at its limit of {self._seconds:.0f} s", Status.FAILED))
        if status:
            cause = f"died: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
            return self.end(Row(name, cause, Status.FAILED))
        return self.end(None if self._rows() else Row(name, "reported nothing", Status.FAILED))

    def end(self, last_row):
        self.stop()
        rows = [] if self.part.warm_up else [*self._rows(), *filter(None, [last_row])]
        log = (self._folder / "log").read_text(errors="replace")
        shutil.rmtree(self._folder, ignore_errors=True)
        return Result(self.part.name, rows, log, time.monotonic() - self._began)

    def stop(self):
        """With any process that the part has started, which would keep the GPU's memory."""
        for stop in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._process.pid, stop)
                self._process.wait(_GRACE_SECONDS / 2 if stop == signal.SIGTERM else 10)

    def _rows(self):
        *whole_lines, _ = (self._folder / "rows.jsonl").read_text().split("\n")
        return [Row(**json.loads(line)) for line in whole_lines]
