"""Digests of small models' results. Run as a script, it prints them for the instruction set that numba is told of.

The weights come from a hash, since torch's random numbers differ between processors. They include subnormals.
"""

import hashlib
import json
import struct
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from pinned_shapes import CONFIG, OLMO, OLMO_SHAPES, QWEN3_MOE, QWEN3_MOE_SHAPES, QWEN4, QWEN4_SHAPES, SHAPES
from samebits_engine import Engine, EngineOptions, Image, Request, Sampling

QUANTIZED_TOO = "hybrid", "qwen3_moe"


def write_models(folder):
    write_model(folder / "hybrid")
    write_model(folder / "qwen3_moe", QWEN3_MOE, QWEN3_MOE_SHAPES)
    write_model(folder / "qwen4", QWEN4, QWEN4_SHAPES)
    write_model(folder / "olmo", OLMO, OLMO_SHAPES)


def write_model(folder, config=CONFIG, shapes=SHAPES):
    tensors = {}
    for name, shape in shapes.items():
        values = np.frombuffer(hashlib.shake_128(name.encode()).digest(int(np.prod(shape))), np.int8) / 512
        values[5::7] *= 2.0**-126
        tensors[f"model.{name}"] = torch.from_numpy(values - 3 * name.endswith("A_log")).bfloat16().view(shape)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def digests(folder, threads):
    prompt, found = [byte % 150 for byte in hashlib.shake_128(b"prompt").digest(300)], {}
    sampling = Sampling(max_tokens=20, seed=1, top_k=100, top_p=0.95, top_logprobs=150, repetition_penalty=1.1)
    runs = [(model, None) for model in folder.iterdir()]
    runs += [(folder / name, quantize) for name in QUANTIZED_TOO for quantize in ("int8", "int4", "fp8")]
    for model, quantize in runs:
        with Engine(model, EngineOptions(device="cpu", threads=threads, quantize=quantize, kv_tokens=1024)) as engine:
            tokens, images = prompt, {}
            if engine.vision:  # Its 140 patches span two of the tower's blocks of keys.
                tokens = [*prompt[:30], *[engine.vision.image_token] * 35, *prompt[30:120]]
                images = {30: Image(hashlib.shake_128(b"image").digest(3 * 56 * 40), 56, 40)}
            (completion,) = engine.generate([Request(tokens, sampling, score_prompt=True, images=images)])
        assert len(completion.tokens) == 20
        digest = hashlib.sha256(bytes(completion.token_ids))
        for token in completion.prompt_scores + completion.tokens:
            digest.update(b"".join(struct.pack("<if", *pair) for pair in token.top))
        found[completion.fingerprint] = digest.hexdigest()[:16]
    return found


if __name__ == "__main__":
    print(json.dumps(digests(Path(sys.argv[1]), threads=3)))
