"""The real `Engine` with random weights, requests for it, and a watch on what it compiles and captures."""

import contextlib
import gc
import json
import random
import tempfile
import time
from pathlib import Path
from unittest import mock

import attrs
import torch
import triton
from device import DEVICE, REHEARSAL
from rows import Row, Status, check

from random_weights import RandomWeights
from samebits_engine import Engine, EngineOptions, Request, Sampling

GREEDY = {"temperature": 0}
RECOMMENDED = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
"""By Qwen."""


@attrs.define
class Work:
    """What belongs to start-up."""

    kernels: list[str] = attrs.field(factory=list)
    """Compiled, or loaded from Triton's cache."""
    graphs: int = 0


@attrs.frozen
class Started:
    engine: Engine
    seconds: float
    at_start: Work
    since: Work

    def nothing_late(self, name):
        """The row that says whether any request had to wait for a compiler or a capture."""
        name, early, late = f"{name}: nothing compiled or captured while serving", self.at_start, self.since
        if REHEARSAL:
            return Row(name, "the interpreter does neither", Status.REHEARSED)
        if late != Work():
            return check(name, False, f"{late.graphs} graphs, {len(late.kernels)} kernels {sorted({*late.kernels})}")
        result = f"{len(early.kernels)} kernels and {early.graphs} graphs, all at start-up"
        return check(name, bool(early.kernels), result)


@contextlib.contextmanager
def start(model, **options):
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.empty_cache)
        stack.callback(gc.collect)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps(model.config))
        weights = RandomWeights(DEVICE)
        stack.enter_context(mock.patch("samebits_engine._checkpoint.formats.SafetensorsWeights", return_value=weights))
        if REHEARSAL:  # The self-test and padding have tests of their own, and would take most of the time.
            stack.enter_context(mock.patch("samebits_engine._runner.cuda.device._SMALLEST_BUCKET", 1))
            stack.enter_context(mock.patch("samebits_engine._engine.check_invariance"))
            stack.enter_context(mock.patch("samebits_engine._runner.cuda.runner.check_accuracy"))
        began = time.perf_counter()
        with _watching() as at_start:
            engine = stack.enter_context(Engine(folder, EngineOptions(**options | {"device": "cuda"})))
        yield Started(engine, time.perf_counter() - began, at_start, stack.enter_context(_watching()))


@contextlib.contextmanager
def _watching():
    work, capture_begin = Work(), torch.cuda.CUDAGraph.capture_begin

    def compiled(*, src, **_):
        work.kernels.append(src.name)

    def count_capture(*arguments, **options):
        work.graphs += 1
        return capture_begin(*arguments, **options)

    with (
        mock.patch.object(triton.knobs.compilation, "listener", compiled),
        mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", count_capture),
    ):
        yield work


def prompt(model, length, seed=None):
    return random.Random(seed).choices(range(1, model["vocab_size"]), k=length)


def ask(tokens, count, sampling=GREEDY):
    return Request(tokens, Sampling(max_tokens=count, ignore_eos=True, seed=1, **sampling))


def generate(engine, requests):
    completions = engine.generate(requests)
    for completion in completions:
        if completion.error:
            raise RuntimeError(f"a request failed: {completion.error}")
    return completions
