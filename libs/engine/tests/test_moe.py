"""Models with experts, and the layouts that they are published in, on random weights."""

import contextlib
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import VOCABULARY, edit_config, hybrid_model, moe_model, next_model, tiny_model, write_checkpoint
from oracle import distances, engine_scores, small_engine
from samebits_engine import CheckpointError, Engine, EngineOptions
from samebits_engine._checkpoint import weight_source
from samebits_engine._runner.cpu.runner import CpuRunner
from stepping import Stepper, bits, request, text

pytestmark = pytest.mark.slow

TOKENS = random.Random(0).choices(range(VOCABULARY), k=600)
FEW = TOKENS[:60]
FUSED = {"save_original_format": False}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
WIDE = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "moe": moe_model,
    "next": next_model,
    "next with raw routing weights in every second layer": lambda: next_model(
        norm_topk_prob=False, decoder_sparse_step=2, mlp_only_layers=[]
    ),
    "next without experts": lambda: next_model(num_experts=0),
    "qwen3": lambda: tiny_model("qwen3_moe"),
    "qwen3 with raw routing weights and a dense layer": lambda: tiny_model(
        "qwen3_moe", norm_topk_prob=False, mlp_only_layers=[0]
    ),
}


@pytest.fixture(scope="module")
def separate(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("separate"), moe_model())


def quantize(folder, to):
    """Write the projections as FP8 with bfloat16 scales, as Qwen does, and leave their exact values in `folder`."""
    plain, stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}, {}
    generator = torch.Generator().manual_seed(0)
    for name, matrix in plain.items():
        if "proj" in name and not name.endswith(("_a.weight", "_b.weight", "_ba.weight")):
            *experts, rows, columns = matrix.shape
            spread = 1 + torch.rand(*experts, -(-rows // 128), -(-columns // 128), generator=generator)
            scales = stored[name + "_scale_inv"] = (spread * matrix.abs().max() / 440).bfloat16()
            factors = scales.float()[..., torch.arange(rows) // 128, :][..., torch.arange(columns) // 128]
            stored[name] = (matrix / factors).to(torch.float8_e4m3fn)
            matrix.copy_(stored[name].float() * factors)
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    save_file(plain | stored, shutil.copytree(folder, to) / "model.safetensors", {"format": "pt"})
    edit_config(to, quantization_config=FP8)
    return to


@pytest.mark.parametrize("name", MODELS)
def test_is_as_close_to_fp32_as_the_oracle_in_bfloat16(name, tmp_path):
    """Rounding sends some rows to other experts, which widens both distances."""
    ours, theirs = distances(write_checkpoint(tmp_path, MODELS[name]()), TOKENS)
    assert 0 < ours <= 1.5 * theirs < 0.4


def test_int8_stays_close(tmp_path):
    quantized, theirs = distances(
        write_checkpoint(tmp_path, moe_model(num_experts_per_tok=12)), TOKENS, quantize="int8"
    )
    assert theirs < quantized < 4 * theirs


def test_fused_experts_in_the_published_layout_read_like_separate_ones(separate, tmp_path):
    stored = load_file(write_checkpoint(tmp_path / "plain", moe_model(), **FUSED) / "model.safetensors")
    assert stored["model.layers.0.mlp.experts.gate_up_proj"].shape == (12, 128, 96)
    assert "model.layers.0.mlp.experts.11.up_proj.weight" in load_file(separate / "model.safetensors")
    published = {name.replace("model.", "model.language_model.", 1): each for name, each in stored.items()}
    save_file(published, tmp_path / "model.safetensors")
    text_config = json.loads((separate / "config.json").read_text()) | {"mlp_only_layers": []}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text_config}))
    assert engine_scores(tmp_path, FEW).equal(engine_scores(separate, FEW))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (hybrid_model, {}),
        (lambda: next_model(**WIDE), {}),
        (lambda: moe_model(**WIDE | {"moe_intermediate_size": 80}), FUSED),
    ],
    ids=["dense", "next", "fused"],
)
def test_fp8_reads_like_its_values_in_bfloat16(model, options, tmp_path, monkeypatch):
    plain = write_checkpoint(tmp_path / "plain", model(), **options)
    quantized = quantize(plain, tmp_path / "fp8")
    expected = engine_scores(plain, FEW)
    assert engine_scores(quantized, FEW).equal(expected)
    monkeypatch.setattr(weight_source, "PIECE_VALUES", 10_000)  # Pieces that begin inside blocks.
    assert engine_scores(quantized, FEW).equal(expected)


@pytest.mark.parametrize(("model", "quantized"), [(moe_model, None), (next_model, None), (moe_model, "int8")])
def test_the_same_bits_alone_batched_cut_preempted_and_cached(model, quantized, tmp_path):
    folder, sampling = write_checkpoint(tmp_path, model()), {"temperature": 0.9, "seed": 7, "top_logprobs": 3}
    requests = [request(text(1, 70) + text(n, 3 + 17 * n), 30, sampling=sampling) for n in range(6)]
    alone = EngineOptions(device="cpu", prefix_cache=False, threads=1, max_running=1, kv_tokens=512, quantize=quantized)
    with Engine(folder, alone) as engine:
        expected = bits(engine.generate(requests))
    with contextlib.closing(CpuRunner(folder, 3, quantized)) as backend:
        stepper = Stepper(backend, kv_tokens=352, snapshots=32, max_running=6, chunk_tokens=37)
        rounds = stepper.run(*requests), stepper.run(*requests[::-1])[::-1]
    assert min(stepper.stats.prefill_cuts, stepper.stats.preemptions) > 0
    assert min(each.cache_report.cached_tokens for each in rounds[1]) >= 64
    assert [bits(completions) for completions in rounds] == [expected] * 2


def test_the_fingerprint_follows_the_routing(separate, tmp_path):
    edit_config(shutil.copytree(separate, tmp_path / "model"), num_experts_per_tok=2)
    with small_engine(separate) as three, small_engine(tmp_path / "model") as two:
        assert three.fingerprint != two.fingerprint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": 16}, r"mlp.gate.weight the shape \[16, 96\], but in model.safetensors it has \[12, 96\]"),
        ({"num_experts": 5000}, "num_experts must be an integer from 1 to 4096, not 5000"),
        ({"num_experts_per_tok": 13}, r"num_experts_per_tok \(13\) is more than num_experts \(12\)"),
        ({"moe_intermediate_size": 2**24}, r"experts.0.gate_proj.weight the shape \[16777216, 96\]"),
        ({"shared_expert_intermediate_size": None}, "shared_expert_intermediate_size is missing"),
        ({"norm_topk_prob": False}, "norm_topk_prob is False"),
        ({"model_type": "qwen3_next", "mlp_only_layers": "1"}, "mlp_only_layers must be a list of integers"),
        ({"model_type": "qwen3_5", "intermediate_size": 64}, "calls for a tensor layers.0.mlp.gate_proj"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(separate, tmp_path, changes, message):
    edit_config(shutil.copytree(separate, tmp_path / "model"), **changes)
    with pytest.raises(CheckpointError, match=message):
        small_engine(tmp_path / "model")


DOWN = "model.layers.2.mlp.experts.5.down_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({DOWN: None}, "calls for a tensor layers.2.mlp.experts.5.down_proj.weight"),
        ({DOWN: torch.zeros(96, 64, dtype=torch.float8_e4m3fn)}, "have no .*down_proj.weight_scale_inv"),
        ({DOWN: torch.zeros(96, 64, dtype=torch.float8_e5m2)}, "is F8_E5M2"),
        ({DOWN: torch.zeros(96, 64, dtype=torch.float8_e4m3fn), DOWN + "_scale_inv": torch.ones(96, 1)}, r"\[1, 1\]"),
        ({DOWN + "_scale_inv": torch.ones(1, 1)}, "no place, such as .*weight_scale_inv"),
        ({"model.layers.2.mlp.experts.down_proj": torch.zeros(12, 96, 64)}, "no place, such as .*experts.down_proj"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(separate, tmp_path, changes, message):
    shutil.copy(separate / "config.json", tmp_path)
    stored = load_file(separate / "model.safetensors") | changes
    save_file({name: each for name, each in stored.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        small_engine(tmp_path)
