"""Every GPU test and benchmark: `python benchmarks/gpu`, with the libraries on PYTHONPATH.

Weights are random. Rows that need pytest, transformers or FLA are skipped without them. The exit status is 1 if a test
fails; a missed target is only reported. TRITON_INTERPRET=1 rehearses the script on tiny shapes, and times nothing.
"""

import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import torch
import triton
import triton.testing

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))

import samebits_gdn_kernels.triton as gdn
import samebits_row_kernels.triton as row
from random_weights import RandomWeights
from samebits_engine import EngineOptions, Sampling
from samebits_engine._backend import PoolSizes, SamplingInput, ScheduledChunk
from samebits_engine._runner.cuda.runner import CudaRunner
from samebits_engine._runner.self_test import check_invariance

ROOT = Path(__file__).parents[2]
REHEARSAL = triton.knobs.runtime.interpret
DEVICE = "cpu" if REHEARSAL else "cuda"
TEST_SECONDS = 300


def size(real, rehearsed):
    return rehearsed if REHEARSAL else real


HIDDEN, INTERMEDIATE, VOCABULARY = size((4096, 12288, 248320), (32, 32, 64))
KEY_HEADS, HEADS, HEAD_SIZE = size((16, 32, 128), (1, 1, 16))
QWEN_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": size(32, 2),
    "layer_types": (["linear_attention"] * size(3, 1) + ["full_attention"]) * size(8, 1),
    "num_attention_heads": size(16, 1),
    "num_key_value_heads": size(4, 1),
    "head_dim": size(256, 32),
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": HEADS,
    "linear_key_head_dim": HEAD_SIZE,
    "linear_value_head_dim": HEAD_SIZE,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "eos_token_id": 0,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def milliseconds(run):
    """Replayed in a CUDA graph, so that Python's share is left out on both sides of a comparison."""
    run()
    return torch.nan if REHEARSAL else triton.testing.do_bench_cudagraph(run, return_mode="median")


def compare(name, ours, rival, theirs, limit):
    verdict = "" if REHEARSAL else "met" if ours <= limit * theirs else "MISSED"
    return name, f"{ours:.3f} ms, {ours / theirs:.2f} x {rival} (at most {limit:.2f})", verdict


def whole_model(form, graphs):
    weights, name = RandomWeights(DEVICE), f"9B, {form}, {'graphs' if graphs else 'eager'}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN_9B))
        backend = CudaRunner(Path(folder), EngineOptions(gdn=form, cuda_graphs=graphs), weights=weights)
    with contextlib.closing(backend):
        backend.check_accuracy()
        pools = PoolSizes(pages=256, running=4, snapshots=2, step_tokens=512)
        backend.allocate(pools)
        check_invariance(backend, pools)
        yield f"Self-test: {name}", "reference, repeat, snapshot, cuts, decode, batch", "passed"
        if graphs:
            source = normal(size(2**30, 16))
            bytes_per_millisecond = 2 * source.nbytes / milliseconds(partial(torch.empty_like(source).copy_, source))
            floor = (
                sum(weights.bytes_read.values()) - weights.bytes_read["embed_tokens.weight"]
            ) / bytes_per_millisecond
            yield compare(f"Decode step: {name}", decode_step(backend), "the memory floor", floor, 1.5)


def decode_step(backend):
    """The median wall time from a chunk to its token, after a prompt of 512."""
    context, times = size(512, 2), []
    sample = SamplingInput(sampling=Sampling(temperature=0), seed=0, choice=0, prompt=[], output=[])
    backend.begin(0, None)
    backend.forward([ScheduledChunk(slot=0, start=0, tokens=[1] * context, pages=range(64))])
    for position in range(context, context + size(100, 1)):
        began = time.perf_counter()
        list(backend.forward([ScheduledChunk(slot=0, start=position, tokens=[1], pages=range(64), sample=sample)]))
        times.append(1000 * (time.perf_counter() - began))
    return torch.nan if REHEARSAL else sorted(times)[len(times) // 2]


def linear_layers():
    for outputs, inputs in ((INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)):
        matrix = normal(outputs, inputs)
        weight = row.Weight.pack(matrix, device=DEVICE)
        for rows in size([1, 512, 4096], [1]):
            x, out = normal(rows, inputs), normal(rows, outputs)
            ours = milliseconds(partial(row.linear, x, weight, out=out))
            theirs = milliseconds(partial(torch.mm, x, matrix.T, out=out))
            yield compare(f"Linear: {rows} x {inputs} to {outputs}", ours, "cuBLAS", theirs, 1 / 0.85)


def delta_rule(count, length, rival, limit):
    q, k = normal(2, count, length, KEY_HEADS, HEAD_SIZE)
    g, beta = normal(2, count, length, HEADS, dtype=torch.float32).sigmoid()
    v, g = normal(count, length, HEADS, HEAD_SIZE), g * -0.03
    states = normal(count, HEADS, HEAD_SIZE, HEAD_SIZE, dtype=torch.float32)
    batch = gdn.StateBatch(ints(range(count + 1)) * length, ints(range(count)), ints([-1] * count * length))
    packed = *(each.flatten(0, 1) for each in (q, k, v, g, beta)), states, batch
    chunks = gdn.OpenChunks.empty(count, KEY_HEADS, HEADS, HEAD_SIZE, HEAD_SIZE, device=DEVICE)
    positions = batch.slots * (length == 1)  # In decode, one sequence in 64 completes a chunk.
    out = torch.empty_like(packed[2])
    forms = {
        "recurrent": partial(gdn.gated_delta_rule, *packed, out=out),
        "chunked": partial(gdn.chunked_delta_rule, *packed, chunks, positions, batch.slots, out=out),
    }
    theirs = None
    if not REHEARSAL and importlib.util.find_spec("fla"):
        function = getattr(importlib.import_module("fla.ops.gated_delta_rule"), f"{rival}_gated_delta_rule")
        options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        theirs = milliseconds(partial(function, q, k, v, g=g, beta=beta, **options))
    for form, run in forms.items():
        name, ours = f"GDN {count} x {length}: {form}", milliseconds(run)
        yield compare(name, ours, f"FLA's {rival}", theirs, limit) if theirs else (name, f"{ours:.3f} ms", "no FLA")


def start_tests(log):
    """One process for each library, all at once, since they mostly wait for the compiler."""
    for library in ("row_kernels", "gdn_kernels", "engine"):
        needs = ["pytest", *["transformers"] * (library == "engine")]
        if REHEARSAL or not all(map(importlib.util.find_spec, needs)):
            yield library, None
        else:
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "not kernels_fit"]
            with Path(log, library).open("w") as output:
                yield library, subprocess.Popen([*command, f"libs/{library}/tests/gpu"], cwd=ROOT, stdout=output)


def tests():
    deadline = time.monotonic() + TEST_SECONDS
    with tempfile.TemporaryDirectory() as log:
        for library, process in list(start_tests(log)):
            if process is None:
                yield f"Tests: {library}", "", "skipped"
                continue
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            failed, lines = process.wait(), Path(log, library).read_text().splitlines() or [""]
            if failed:
                print(*lines, sep="\n", file=sys.stderr)
            yield f"Tests: {library}", lines[-1], "FAILED" if failed else "passed"


def main():
    if not (REHEARSAL or torch.cuda.is_available()):
        return "There is no GPU. `hatch run test:triton` checks what can be checked without one."
    card = "Rehearsal" if REHEARSAL else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, triton {triton.__version__}")
    models = [whole_model(form, graphs) for form in ("recurrent", "chunked") for graphs in size([False, True], [True])]
    prefill, decode = size((5, 2048), (1, 4)), (size(256, 2), 1)
    kernels = linear_layers(), delta_rule(*prefill, "chunk", 1.5), delta_rule(*decode, "fused_recurrent", 1.2)
    verdicts = []
    for part in (tests(), *models, *kernels):
        try:
            for name, result, verdict in part:
                print(f"{name:40} {result:64} {verdict}", flush=True)
                verdicts.append(verdict)
        except Exception:  # Time on a GPU is scarce, so the other parts still run.
            traceback.print_exc()
            verdicts.append("FAILED")
    return int("FAILED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
