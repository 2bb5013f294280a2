"""The thread pool, which runs a list of kernel launches without returning to Python between them.

Threads claim a launch's tasks from an atomic counter, and start on the next launch when all of them are done. They wait
for tasks and never for threads, so a worker that wakes late, or not at all, only makes the run slower.
"""

import atexit
import ctypes
import functools
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from ..._cores import available_cores
from ..simd import target
from ..simd.memory import Floats, Longs, allocate
from ..simd.vector import I32, I64, emit_call, inline, instruction
from .kernel import SCRATCH_FLOATS, Kernel, Launch

# Each launch counts its claimed tasks and, on the next cache line, its finished and its failed ones.
_COUNTER_WORDS = 16
_DONE, _FAILED = 8, 9
_SPINS_BEFORE_YIELDING = 2000
_DEFAULT_FLOAT_MODE = 0x1F80 if target.X86 else 0
"""Round to nearest, keep subnormals and trap nothing, in x86's MXCSR or Arm's FPCR."""


def _emit_task(builder: Any, function: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(I64, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)


def _emit_pause(builder: Any) -> None:
    if target.X86:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif target.ARM:  # Most cores ignore the `yield` hint. An instruction barrier waits about as long as x86's pause.
        emit_call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


def _emit_swap_float_mode(builder: Any, mode: Any) -> Any:
    """Set the floating-point mode and return the old one. Another library may have turned on flush-to-zero."""
    if target.ARM:
        before = emit_call(builder, "llvm.aarch64.get.fpcr", I64)
        emit_call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return before
    if not target.X86:
        return mode
    place = builder.alloca(I32)
    emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), place)
    before = builder.load(place)
    builder.store(builder.trunc(mode, I32), place)
    emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), place)
    return builder.zext(before, I64)


_run_task = instruction(types.int64, _emit_task)
_atomic_add = instruction(
    types.int64, lambda builder, place, amount: builder.atomic_rmw("add", place, amount, "acq_rel")
)
_atomic_load = instruction(types.int64, lambda builder, place: builder.load_atomic(place, "acquire", 8))
_pause = instruction(types.void, _emit_pause)
_yield = instruction(types.void, lambda builder: emit_call(builder, "sched_yield", I32))
_swap_float_mode = instruction(types.int64, _emit_swap_float_mode)


@inline
def _spin_until(place: Longs, value: int) -> None:
    spins = 0
    while _atomic_load(place) < value:
        spins += 1
        if spins < _SPINS_BEFORE_YIELDING:
            _pause()
        else:
            _yield()


@Kernel
def _work(launches: int, scratch: Floats, table: Longs, counters: Longs) -> int:
    """Run launches on this thread. Returns the number, from 1, of the first that met a bad index, or 0."""
    mode, failed = _swap_float_mode(_DEFAULT_FLOAT_MODE), 0
    for index in range(launches):
        function, tasks, words = table[3 * index], table[3 * index + 1], table + table[3 * index + 2]
        counter, done = counters + index * _COUNTER_WORDS, 0
        task = _atomic_add(counter, 1)
        while task < tasks:
            if _run_task(function, task, scratch, words):
                _atomic_add(counter + _FAILED, 1)
            task, done = _atomic_add(counter, 1), done + 1
        _atomic_add(counter + _DONE, done)
        _spin_until(counter + _DONE, tasks)
        if _atomic_load(counter + _FAILED):
            failed = index + 1
            break
    _swap_float_mode(mode)
    return failed


def _launch_table(launches: Sequence[Launch]) -> NDArray[np.int64]:
    """The table that `_work` reads: (function, tasks, argument offset) for each launch, then all the arguments."""
    headers: list[int] = []
    words: list[int] = []
    for launch in launches:
        headers += launch.kernel.address, launch.tasks, 3 * len(launches) + len(words)
        words += launch.words
    return np.array(headers + words, np.int64)


class Team:
    """A thread pool for kernels: the calling thread and `threads - 1` workers. Their number changes no result.

    By default there are `available_cores()` threads.
    """

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"a team needs at least 1 thread, not {threads}")
        self.threads = threads or available_cores()
        self._work = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(_work.address)
        self._lock = threading.Lock()
        self._scratch = allocate((SCRATCH_FLOATS,))
        self._workspace = allocate((0,))
        self._queues: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(self.threads - 1)]
        self._workers = [
            threading.Thread(target=self._worker_loop, args=(jobs,), name="samebits-kernels", daemon=True)
            for jobs in self._queues
        ]
        self._current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None
        self._avoided_core = -1
        for worker in self._workers:
            worker.start()
        _teams.add(self)

    def close(self) -> None:
        """Stop the workers. Kernels that are submitted later run on the calling thread."""
        with self._lock:
            while self._workers:
                self._queues.pop().put(None)
                self._workers.pop().join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _worker_loop(self, jobs: queue.SimpleQueue[Any]) -> None:
        scratch = allocate((SCRATCH_FLOATS,))
        while (job := jobs.get()) is not None:
            self._work(job[0], scratch.data_ptr(), job[1])

    def _move_workers_off_this_core(self) -> None:
        """Linux tends to wake a thread on its waker's core, and in a virtual machine may leave it there for seconds."""
        if self._current_core is None or (core := self._current_core()) == self._avoided_core:
            return
        self._avoided_core, allowed = core, os.sched_getaffinity(0)
        for worker in self._workers:
            if worker.is_alive() and worker.native_id:  # A forked process has no workers.
                os.sched_setaffinity(worker.native_id, allowed - {core} or allowed)

    def _reserve_workspace(self, floats: int) -> torch.Tensor:
        """Memory for the intermediate results of launches that are submitted together. The next call reuses it."""
        buffer = self._workspace
        if floats > len(buffer):
            buffer = self._workspace = allocate((2 * floats,))
        return buffer

    def _submit(self, *launches: Launch) -> None:
        self._run(launches, _launch_table(launches))

    def _run(self, launches: Sequence[Launch], table: NDArray[np.int64]) -> None:
        # Each run has its own counters, so a worker that wakes after it finds every task taken and touches no tensor.
        counters = np.zeros(len(launches) * _COUNTER_WORDS, np.int64)
        job = len(launches), (ctypes.c_int64 * 2)(table.ctypes.data, counters.ctypes.data), table, counters
        with self._lock:
            self._move_workers_off_this_core()
            for jobs in self._queues[: max((launch.tasks for launch in launches), default=0) - 1]:
                jobs.put(job)
            failed = self._work(job[0], self._scratch.data_ptr(), job[1])
        if failed:
            raise IndexError(f"{launches[failed - 1].kernel.name}: an index tensor holds a value that is out of range")


_teams = weakref.WeakSet[Team]()
os.register_at_fork(after_in_child=_teams.clear)  # The child has no workers, and may inherit a lock that is held.


@atexit.register
def _close_teams() -> None:
    """Python ends daemon threads wherever they are when it exits. If one is inside torch, the process aborts."""
    for team in list(_teams):
        team.close()


class Graph:
    """Records kernel calls and replays them on the same tensors, like a CUDA graph. A replay releases the GIL."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._launches: list[Launch] = []
        self._table: NDArray[np.int64] | None = None
        self._segments: list[Callable[[], None]] = []

    def call(self, function: Callable[[], None]) -> None:
        """Record a Python function, which each replay calls at this point between two kernels."""
        self._segments += functools.partial(self._team._run, self._launches, _launch_table(self._launches)), function
        self._launches, self._table = [], None

    def replay(self) -> None:
        for segment in self._segments:
            segment()
        if self._table is None:
            self._table = _launch_table(self._launches)
        self._team._run(self._launches, self._table)

    def _submit(self, *launches: Launch) -> None:
        self._launches += launches
        self._table = None


Runner = Team | Graph | None
"""Where a kernel runs: at once on a team, later from a graph, or with None at once on the process's default team."""


@functools.cache
def _shared_team() -> Team:
    return Team()


def team_of(on: Runner) -> Team:
    return on._team if isinstance(on, Graph) else on or _shared_team()


def submit(on: Runner, *launches: Launch) -> None:
    """Run the launches in order on a team (None is the default team), or record them in a graph."""
    (on or _shared_team())._submit(*launches)


def workspace(on: Runner, floats: int) -> torch.Tensor:
    return team_of(on)._reserve_workspace(floats)
