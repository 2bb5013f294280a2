"""The parts of a run: their order, time limits and memory.

First come those that time nothing, side by side, while Triton compiles what the others will need. The timed ones follow
one at a time, and the sweep gets the time that is left.
"""

import attrs
from harness import GIB, Part
from models import Model

SECONDS = 560
"""For a whole run. The limits of the parts grow in proportion if it gets more."""
_DEFAULT_SHAPES = "9B", "35B-A3B"
_KERNELS = {
    "delta-rule": "beside_fla:delta_rule",
    "linear": "beside_cublas:linear",
    "experts": "beside_cublas:experts",
    "quantized": "beside_bfloat16:quantized",
    "attention": "beside_sdpa:attention",
    "context-attention": "beside_whole:attention_in_parts",
    "sparse-attention": "beside_dense:sparse_attention",
    "sampling": "beside_torch:sampling",
}
_GROUPS = {kind: [f"{kind}-{shape}" for shape in _DEFAULT_SHAPES] for kind in ("bits", "speed")}
_GROUPS["kernels"] = [*_KERNELS]
_DEFAULT = ["compile", "tests", "serve", *(name for group in _GROUPS.values() for name in group), "sweep"]
NAMES = [*_DEFAULT, "bits-0.8B", "speed-0.8B", *_GROUPS]

_TEST_PROCESS_BYTES = 3 * GIB
_BESIDE_WEIGHTS = 8 * GIB
"""For an engine's KV cache, cached snapshots, activations and graphs."""
_FULL_BATCH, _SMALL_BATCH = 128, 8


def choose(names, machine, options, out, seconds=SECONDS):
    """The parts with these names, or the default ones, and whatever warms up for them."""
    chosen = {each for name in names or _DEFAULT for each in _GROUPS.get(name, [name])}
    if not names and _need("9B", _SMALL_BATCH, machine) > machine.free_bytes:
        chosen |= {"bits-0.8B", "speed-0.8B"}
    shapes = [shape for shape in ("0.8B", *_DEFAULT_SHAPES) if {f"bits-{shape}", f"speed-{shape}"} & chosen]
    if not machine.rehearsal and (shapes or "serve" in chosen):
        chosen.add("compile")
    if not machine.rehearsal and len(chosen) > 1:
        chosen |= {f"warm-{name}" for name in chosen}
    parts = _all_parts(machine, options, shapes + ["served"] * ("serve" in chosen) or _DEFAULT_SHAPES, out)
    return [
        attrs.evolve(part, seconds=part.seconds * max(1, seconds / SECONDS)) for part in parts if part.name in chosen
    ]


def _need(shape, batch, machine):
    """A running request has its state, a rolling snapshot and some buffers."""
    model = Model.named(shape, machine.rehearsal)
    return model.weight_bytes + _BESIDE_WEIGHTS + 3 * batch * model.state_bytes


def _all_parts(machine, options, compiled_shapes, out):
    def engine_part(kind, shape, function, **settings):
        batch = _FULL_BATCH if _need(shape, _FULL_BATCH, machine) <= machine.free_bytes else _SMALL_BATCH
        arguments, memory = {"shape": shape, "batch": batch, "options": options}, _need(shape, batch, machine)
        return Part(f"{kind}-{shape}", function, arguments, memory=memory, least_seconds=30, **settings)

    testers = max(1, min(machine.cores * 5 // 8, int(machine.free_bytes / 2 / _TEST_PROCESS_BYTES)))
    kernels = [Part(name, function, seconds=90, memory=5 * GIB) for name, function in _KERNELS.items()]
    build = {"shapes": compiled_shapes, "architecture": machine.architecture, "jobs": machine.cores, "options": options}
    early = {"shared": True, "after": "compile"}
    return [
        Part("compile", "precompile:compile_models", build, seconds=150, shared=True),
        Part(
            "tests",
            "suite:gpu_tests",
            {"processes": testers},
            seconds=230,
            takes_seconds=True,
            memory=testers * _TEST_PROCESS_BYTES,
            shared=True,
        ),
        *(attrs.evolve(each, name=f"warm-{each.name}", seconds=150, shared=True, warm_up=True) for each in kernels),
        engine_part("bits", "9B", "bits:dense", seconds=180, **early),
        engine_part("bits", "0.8B", "bits:dense", seconds=180, **early),
        Part("serve", "serving:audit", {"options": options}, seconds=150, memory=_BESIDE_WEIGHTS, **early),
        engine_part("speed", "9B", "speed:measure", seconds=120),
        engine_part("speed", "0.8B", "speed:measure", seconds=120),
        engine_part("bits", "35B-A3B", "bits:speculative", seconds=150),
        *kernels,
        engine_part("speed", "35B-A3B", "speed:measure", seconds=120),
        Part(
            "sweep",
            "tuning:sweep",
            {"out": out and str(out)},
            seconds=180,
            least_seconds=40,
            takes_seconds=True,
            memory=_BESIDE_WEIGHTS,
        ),
    ]
