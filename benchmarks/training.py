"""A training step of `Policy` beside one of `transformers`, in its fastest mode, in the same run:

    python benchmarks/training.py [MODEL ...] [--sequences 8 --tokens 128] [--lora]

A model is a hub name, a folder, or `dense` or `moe`: four layers of Qwen3.5 with random weights. A step is the forward
and backward passes of a loss on every token, and fused AdamW. All sequences are of one length, so that `transformers`
pads nothing. It exits with 1 if a step takes more than 1.3 times as long as theirs.
"""

import argparse
import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

from samebits_training import LoraConfig, Policy

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from policies import oracle_logprobs, random_sequences
from published_shapes import SHAPES

TARGET = 1.3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A sixth of 0.8B's layers, and so a sixth of its vocabulary. The MoE has 64 of 35B-A3B's experts, at 0.8B's width.
_DENSE = SHAPES["0.8B"] | {"num_hidden_layers": 4, "vocab_size": 41392}
_EXPERTS = {
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
RANDOM = {"dense": _DENSE, "moe": _DENSE | _EXPERTS | {"model_type": "qwen3_5_moe_text"}}


def stepper(model, logprobs, autocast):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-6, fused=True)

    def seconds(sequences):
        start = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            loss = -torch.cat(logprobs(sequences)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for a GPU.
        return time.perf_counter() - start

    return seconds


def ours(model, lora, mode):
    policy = Policy.load(model, lora=LoraConfig(r=16) if lora else None)
    return stepper(policy, policy.logprobs, mode == "autocast")


def theirs(model, lora, mode):
    dtype = torch.bfloat16 if mode == "bf16" else torch.float32
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(DEVICE).train()
    if lora:
        linear = {name for name, each in loaded.named_modules() if isinstance(each, torch.nn.Linear)} - {"lm_head"}
        loaded = peft.get_peft_model(loaded, peft.LoraConfig(r=16, target_modules=linear))
    return stepper(loaded, functools.partial(oracle_logprobs, loaded), mode == "autocast")


def fastest(make, modes, sequences):
    """A CPU without bfloat16 instructions tries only 8 tokens, since a whole batch would take it minutes."""
    trial = sequences if DEVICE == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16") else [sequences[0][:8]]
    times = {}
    for mode in modes:
        step = make(mode)
        times[mode] = min(step(trial) for _ in range(2))
    return min(times, key=times.get)


def compare(model, flags):
    sequences = random_sequences(*[flags.tokens] * flags.sequences, vocabulary=40000)
    sides = {ours: ("fp32", "autocast"), theirs: ("fp32", "autocast", "bf16")}
    modes = [fastest(functools.partial(side, model, flags.lora), each, sequences) for side, each in sides.items()]
    steps = [side(model, flags.lora, mode) for side, mode in zip(sides, modes, strict=True)]
    rounds = [[step(sequences) for step in steps] for _ in range(1 + flags.rounds)][1:]
    return modes, [statistics.median(each) for each in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct", *RANDOM])
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lora", action="store_true", help="rank 16 on every linear layer, against PEFT")
    flags = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print("| Model | samebits, s | transformers, s | Ratio |\n| --- | --- | --- | --- |")
    ratios = []
    for name in flags.models:
        with tempfile.TemporaryDirectory() as folder:
            if name in RANDOM:
                config = transformers.AutoConfig.for_model(**RANDOM[name])
                transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
            modes, (own, other) = compare(folder if name in RANDOM else name, flags)
        ratios.append(own / other)
        print(f"| {name} | {own:.2f} ({modes[0]}) | {other:.2f} ({modes[1]}) | {ratios[-1]:.2f} |", flush=True)
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
