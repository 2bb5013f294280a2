"""Fills Triton's cache on all cores. An engine would compile the same kernels one after another."""

import os

from models import Model
from rows import Row, Status

_TRITON_ONLY = {"attention": "triton", "store": None, "store_size": None}
"""FlashInfer and the tiers cannot work on meta tensors."""


def compile_models(shapes, architecture, jobs, options):
    """A rehearsal compiles one kernel. It works on meta tensors, so it needs no GPU either way."""
    rehearsal = os.environ.get("TRITON_INTERPRET") == "1"
    os.environ.update(TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    import triton_build  # Only now, since Triton reads its settings on import.

    launches = {}
    for shape in shapes[:1] if rehearsal else shapes:
        model = Model.named(shape, rehearsal=False)
        settings = ({"speculate": "mtp"} if model.has_experts else {}) | options | _TRITON_ONLY
        launches |= triton_build.launches_of(model.config, architecture, **settings)[0]
    built = triton_build.compile_all([*launches.values()][: 1 if rehearsal else None], jobs)
    print(*built, sep="\n")
    worst = max(built, key=lambda each: each.stack_bytes)
    result = f"{len(built)} kernels for sm_{architecture}; the largest stack: {worst.stack_bytes} bytes, {worst.name}"
    yield Row("Compile", result, Status.REHEARSED if rehearsal else Status.PASSED)
