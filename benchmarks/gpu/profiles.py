"""Where a step's time goes: to which kernels, and for how long the GPU is idle."""

import re
from collections import Counter

import torch
from device import REHEARSAL, size
from rows import Row, Status
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

_LISTED = 7


def profile(name, run_workload):
    """Covers the steps that the workload times. The profiler slows the host, so the idle share is an upper bound."""
    activity = size(ProfilerActivity.CUDA, ProfilerActivity.CPU)
    if activity not in torch.profiler.supported_activities():
        return Row(name, "torch's profiler cannot trace this GPU", Status.SKIPPED)
    # A rehearsal follows torch's operations on the CPU, which are in the engine's thread.
    threads = {"experimental_config": torch.profiler._ExperimentalConfig(profile_all_threads=True)} if REHEARSAL else {}
    with torch.profiler.profile(activities=[activity], **threads) as trace:
        run = run_workload()
    if run is None:
        return Row(name, "the pools do not hold all requests at once", Status.SKIPPED)
    spans = [
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in trace.profiler.kineto_results.events()
        if event.device_type() == size(DeviceType.CUDA, DeviceType.CPU)
    ]
    return breakdown(name, spans, run.stamps)


def breakdown(name, spans, stamps):
    """`spans` are (start, end, kernel), and `stamps` the borders of the steps, all in nanoseconds."""
    first, last, steps = stamps[0], stamps[-1], len(stamps) - 1
    spent, calls, busy, busy_until = Counter(), Counter(), 0, first
    for start, end, kernel in sorted(spans):
        start, end = max(start, first), min(end, last)
        if start < end:
            spent[kernel] += end - start
            calls[kernel] += 1
            busy += max(0, end - max(start, busy_until))
            busy_until = max(busy_until, end)
    if not spent:
        return Row(name, f"the profiler saw {len(spans)} kernels, and none within the steps", Status.SKIPPED)
    print(f"{name}: microseconds and calls in a step")
    shares = Counter()
    for kernel, nanoseconds in spent.most_common():
        print(f"{nanoseconds / steps / 1000:12.1f} {calls[kernel] / steps:8.1f}  {kernel[:150]}")
        shares[_short_name(kernel)] += nanoseconds / (last - first)
    idle = 1 - busy / (last - first)
    listed = ", ".join(f"{kernel} {share:.0%}" for kernel, share in shares.most_common(_LISTED))
    result = f"idle {idle:.0%}; {listed}; {calls.total() / steps:.0f} kernels"
    return Row(name, result, Status.MEASURED, {"idle": idle} | shares)


def _short_name(kernel):
    """Without C++'s namespaces and template arguments."""
    plain = re.split(r"[<(]", kernel.replace("(anonymous namespace)", ""))[0]
    return plain.rpartition("::")[2].removeprefix("void ").strip(" _")[:24]
