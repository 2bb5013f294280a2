"""Time and peak memory of a weight update, beside reading and hashing the same files. Needs Linux.

    python benchmarks/weight_updates.py [MODEL] [--threads N] [--tensor-parallel N] [--pipeline-parallel N]

MODEL is a folder of safetensors files. Without it, Qwen3.5-0.8B's shape is written with random weights, which needs
6 GB of memory and 1.5 GB of disk. Files come from the page cache, and no digest is remembered. The baseline is SHA-256
on one thread. Exits with 1 if an update takes more than twice that, if it raises the resident memory of all ranks by
more than a fifth of the files' size, or if the bits are not those of a fresh start.
"""

import argparse
import hashlib
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers
from safetensors.torch import load_file, save_file

from samebits_engine import Engine, EngineOptions, Request, Sampling, fetch_checkpoint

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from published_shapes import SHAPES

TIME_TARGET, MEMORY_TARGET, ROUNDS = 2.0, 0.2, 5
ASKED = Request(list(range(1, 20)), Sampling(max_tokens=0), score_prompt=True)


def write_random(folder: Path) -> Path:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SHAPES["0.8B"]))
    tensors = {
        name: torch.empty(each.shape, dtype=torch.bfloat16).normal_(0, each.shape[-1] ** -0.5)
        for name, each in model.named_parameters()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SHAPES["0.8B"]))
    return folder


def read_and_hash(files: list[Path]) -> None:
    for path in files:
        with path.open("rb", buffering=0) as file:
            hashlib.file_digest(file, "sha256")


def measure(function, *arguments) -> tuple[float, int]:
    """Seconds, and by how much the resident memory of this process and its ranks peaked."""
    processes = [Path(f"/proc/{each.pid}") for each in (psutil.Process(), *psutil.Process().children())]

    def peak() -> int:
        return sum(1024 * int(re.findall(r"VmHWM:\s*(\d+)", (each / "status").read_text())[0]) for each in processes)

    for each in processes:
        (each / "clear_refs").write_text("5")  # The peak starts again from the present size.
    before, start = peak(), time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start, peak() - before


def run(folder: Path, options: EngineOptions) -> bool:
    files = sorted(folder.glob("*.safetensors"))
    size = sum(file.stat().st_size for file in files)
    tensors = {name: each.clone() for file in files for name, each in load_file(file).items()}
    with Engine(folder, options) as engine:
        (fresh,) = engine.generate([ASKED])
        engine.update_weights({name: each.flip(0) for name, each in tensors.items()})
        cases = {
            "read and hash": (read_and_hash, files),
            "update from the folder": (engine.update_weights, folder),
            "update from tensors": (engine.update_weights, tensors),
        }
        rounds, same = [], engine.generate([ASKED])[0].prompt_scores != fresh.prompt_scores
        for _ in range(ROUNDS):
            rounds.append({name: measure(*case) for name, case in cases.items()})
            same &= engine.generate([ASKED])[0].prompt_scores == fresh.prompt_scores

    print(f"{size / 1e6:.0f} MB in {len(files)} files; the median time and the highest peak of {ROUNDS} rounds")
    met = same
    for name in cases:
        seconds, peak = statistics.median(each[name][0] for each in rounds), max(each[name][1] for each in rounds)
        ratio = statistics.median(each[name][0] / each["read and hash"][0] for each in rounds)
        print(
            f"{name:24} {seconds:6.2f} s {ratio:5.2f} times   peak +{peak / 1e6:.0f} MB, {peak / size:.1%} of the files"
        )
        met &= ratio <= TIME_TARGET and peak <= MEMORY_TARGET * size
    print("the bits of a fresh start" if same else "THE BITS DIFFER")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--quantize", choices=["int8", "int4", "fp8"])
    parser.add_argument("--threads", type=int)
    for layout in ("--tensor-parallel", "--pipeline-parallel"):
        parser.add_argument(layout, type=int, default=1)
    settings = vars(parser.parse_args())
    model = settings.pop("model")
    options = EngineOptions(kv_tokens=256, snapshots=2, max_running=1, **settings)
    with tempfile.TemporaryDirectory() as scratch:
        return int(not run(fetch_checkpoint(model) if model else write_random(Path(scratch)), options))


if __name__ == "__main__":
    sys.exit(main())
