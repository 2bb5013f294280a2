"""Images through the whole engine on Triton kernels, with async scheduling and graphs, and random weights."""

import contextlib

import torch

from triton_rig import INTERPRETED  # isort: skip

import cuda_doubles
from checkpoints import VOCABULARY
from image_prompts import oracle_scores, picture, showing
from samebits_engine import EngineOptions
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cuda.runner import CudaRunner
from samebits_engine._runner.image_encodings import VisionOptions
from smallest_hybrid import SMALLEST
from stepping import Stepper, text
from vision_checkpoints import vision_model, write_vision_checkpoint

POOLS = {"device": "cuda", "kv_tokens": 1024, "snapshots": 4, "max_running": 2, "chunk_tokens": 64, "gdn": "chunked"}
SHAPE = (SMALLEST if INTERPRETED else {}) | {"vocab_size": VOCABULARY}


def test_images_match_transformers_and_have_the_same_bits_after_a_hit_within_one(tmp_path, monkeypatch):
    if INTERPRETED:
        cuda_doubles.use_graphs(monkeypatch)
    folder = write_vision_checkpoint(tmp_path, vision_model(tower={"depth": 1} if INTERPRETED else {}, **SHAPE))
    asked = showing(text(1, 56), picture(5, 2), text(2, 3), max_tokens=3, score_prompt=True)
    unscored, other = (
        showing(text(1, 56), picture(5, 2), text(2, 3), max_tokens=3),
        showing(picture(1, 2), max_tokens=2),
    )
    with contextlib.closing(CudaRunner(folder, EngineOptions(**POOLS), Shard(), vision=VisionOptions())) as backend:
        engine = Stepper(backend, **POOLS)
        first = engine.one(asked)
        again, _ = engine.run(unscored, other)
    assert (again.cache_report.cached_tokens, again.cache_report.encoded_images) == (64, 0)
    assert again.tokens == first.tokens
    ours = torch.tensor([token.logprob for token in first.prompt_scores + first.tokens])
    exact, rough = (oracle_scores(folder, asked, first.token_ids, each) for each in (torch.float32, torch.bfloat16))
    distance, bound = ((each - exact)[56:].square().mean().sqrt().item() for each in (ours, rough))
    assert 0 < distance <= 1.5 * bound < 0.1
