"""The speed of the whole engine, against floors that are measured in the same process. Then where its time goes."""

import statistics
from functools import partial

import floors
import profiles
import torch
from device import REHEARSAL, model_named, size
from engines import RECOMMENDED, start
from harness import GIB
from rows import Row, Status, compare
from workloads import Workload, run

_CONTEXT, _OUTPUT, _PREFILL = size((512, 128, 8192), (2, 3, 17))
_FULL_BATCH = size(128, 2)


def measure(shape, batch, options):
    model, batch = model_named(shape), min(batch, _FULL_BATCH)
    bandwidth, matrices = floors.bytes_per_millisecond(), floors.matrix_milliseconds(model, _PREFILL)
    torch.cuda.empty_cache()
    figures = {"bytes_per_ms": bandwidth, "matrices_ms": matrices}
    result = f"{bandwidth / 1e9:.2f} TB/s; {model.decode_bytes / 1e9:.1f} GB a step; cuBLAS {matrices:.0f} ms a prefill"
    yield Row(f"{shape}: floors", result, Status.MEASURED, figures)

    workloads = _workloads(shape, batch)
    with start(model, **{"max_running": batch} | size({}, {"chunk_tokens": 32, "kv_tokens": 256}) | options) as started:
        engine, at_start = started.engine, torch.cuda.memory_reserved()
        result = f"{started.seconds:.1f} s with the self-test, from compiled kernels"
        yield Row(f"{shape}: start-up", result, Status.MEASURED, {"seconds": started.seconds})
        for workload in workloads:
            name = f"{shape}: {workload.name}"
            runs = [run(engine, model, workload) for _ in range(size(2 if workload.decodes else 4, 1))]
            if None in runs:
                yield Row(name, "the pools do not hold all requests at once", Status.SKIPPED)
                continue
            ours = statistics.median(each.milliseconds for each in runs[size(1, 0) :])  # The first is a warm-up.
            if workload.decodes:
                floor, moved = _bytes_of_a_step(model, workload, runs[-1].kv_tokens)
                yield compare(name, ours, floor, moved / bandwidth, workload.target)
            else:
                yield compare(name, ours, "cuBLAS", matrices, workload.target)
        if shape == "9B" and batch < _FULL_BATCH:
            yield Row(f"{shape}: decode x{_FULL_BATCH}", "the states do not fit the GPU's memory", Status.SKIPPED)
        yield started.nothing_late(shape)
        yield _memory(shape, at_start)
        for workload in workloads[1 : size(4, 2)]:
            yield profiles.profile(f"{shape}: profile of {workload.name}", partial(run, engine, model, workload))


def _bytes_of_a_step(model, workload, kv_tokens):
    """What a decode step must move, and how much that is. A state is read and written."""
    weights = "one token's weights" if model.has_experts else "the weights"
    if workload.requests == 1 and workload.prompt_tokens == _CONTEXT:
        return weights, model.decode_bytes
    caches = kv_tokens * model.kv_bytes + 2 * workload.requests * model.state_bytes
    return f"{weights}, KV and states", model.decode_bytes + caches


def _workloads(shape, batch):
    """The second to the fourth are profiled too."""
    single, crowd, prefill = (1.3, 1.5, 1.4) if shape == "9B" else (None,) * 3
    long_context = size(32768, 3)
    return [
        Workload("decode x1", 1, _CONTEXT, _OUTPUT, target=single),
        Workload("decode x1, sampled", 1, _CONTEXT, _OUTPUT, RECOMMENDED, target=single),
        Workload(f"decode x{batch}", batch, _CONTEXT, _OUTPUT, target=crowd if batch == _FULL_BATCH else None),
        Workload(f"prefill of {_PREFILL:,}", 1, _PREFILL, 1, target=prefill),
        Workload(f"decode x{batch}, sampled", batch, _CONTEXT, _OUTPUT, RECOMMENDED),
        Workload(f"decode x1 after {long_context:,}", 1, long_context, size(48, 3)),
    ]


def _memory(shape, at_start):
    free, total = (0, 0) if REHEARSAL else torch.cuda.mem_get_info()
    figures = {"at_start": at_start, "peak": torch.cuda.max_memory_reserved(), "free": free, "total": total}
    result = "{at_start:.1f} GiB after start-up, {peak:.1f} at the peak; {free:.1f} of {total:.1f} left free"
    in_gib = {name: value / GIB for name, value in figures.items()}
    return Row(f"{shape}: memory", result.format(**in_gib), Status.MEASURED, figures)
