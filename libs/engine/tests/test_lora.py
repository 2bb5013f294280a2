"""Adapters on real kernels and tiny random checkpoints: close to `peft`, and the same bits in any batch."""

import contextlib
import re

import attrs
import peft
import pytest
import torch

from adapters import adapter_parts, everything, peft_model, write_adapter
from checkpoints import DISTINCT_FAMILIES, FAMILIES, moe_model, next_model, tiny_model, write_checkpoint
from gguf_files import convert, wide_model
from mtp_oracle import PlainMtp, add_mtp
from oracle import small_engine
from quantized_models import QUANTIZED_MODELS
from samebits_engine._layers.quantization import BFLOAT16
from samebits_engine._layers.shard import Shard
from samebits_engine._runner import host_memory, model_weights
from samebits_engine._runner.cpu.runner import CpuRunner
from samebits_engine._runner.graph_runner import Adapted
from stepping import Stepper, bits, request, text

TOKENS = text(1, 60)
SAMPLED = {"temperature": 0.9, "seed": 7, "top_logprobs": 2}
POOLS = {"kv_tokens": 2048, "snapshots": 16, "max_running": 6}


def scores(engine, adapter=None):
    (completion,) = engine.generate([request(TOKENS, 0, score_prompt=True, adapter=adapter)])
    return torch.tensor([token.logprob for token in completion.prompt_scores])


def scores_with(engine, tensors, config):
    engine.load_adapter("tried", tensors, config=config, replace=True)
    return scores(engine, "tried")


@torch.no_grad()
def peft_scores(model):
    ids = torch.tensor(TOKENS)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_each_kind_of_projection_and_all_together_have_pefts_effect(family, tmp_path):
    """Every expert and token is chosen, or rounding would change the choice. Leaving a projection out would give 1."""
    experts = {"num_experts": 3, "num_experts_per_tok": 3} if "num_experts" in FAMILIES[family] else {}
    tokens = {"indexer_budget": 64} if "indexer_budget" in FAMILIES[family] else {}
    folder = write_checkpoint(tmp_path, model := tiny_model(family, **experts, **tokens))
    theirs = peft_model(model, **everything(model))
    whole = {
        name: tensor.clone()
        for name, tensor in peft.get_peft_model_state_dict(theirs, save_embedding_layers=False).items()
    }
    config, base = theirs.peft_config["default"].to_dict(), peft_scores(model.float())
    kinds = {name: re.sub(r".*layers\.\d+\.|\.lora_.*", "", name) for name in whole}
    assert len(set(kinds.values())) >= 8
    with small_engine(folder, threads=1) as engine:
        for kind in [None, *set(kinds.values()) - {"self_attn.indexer.index_qk_proj"}]:
            factor = 7 if tokens else 2  # Qwen4 has many gates, which a smaller change would move less than rounding.
            own = {name: factor * whole[name] for name in whole if kinds[name] == kind} or whole
            peft.set_peft_model_state_dict(theirs, {name: own.get(name, 0 * whole[name]) for name in whole})
            expected = peft_scores(theirs)
            assert (scores_with(engine, own, config) - expected).norm() < 0.15 * (expected - base).norm(), kind


def test_the_layouts_of_adapter_and_base_need_not_match(tmp_path):
    """Qwen3-Next's fused projections and stacked experts, taken apart, give the same bits."""
    folder = write_checkpoint(tmp_path / "model", model := next_model())
    tensors, config = adapter_parts(write_adapter(tmp_path / "adapter", model))
    apart, ranks = {}, {}

    def add(path, a, b):
        apart[f"{path}.lora_A.weight"], apart[f"{path}.lora_B.weight"], ranks[path] = a, b, len(a)

    for path in [name.removesuffix(".lora_A.weight") for name in tensors if "lora_A" in name]:
        a, b = (tensors[f"{path}.lora_{half}.weight"] for half in "AB")
        path = path.removeprefix("base_model.model.")
        if path.endswith("in_proj_qkvz"):
            *qkv, z = (each.flatten(0, 1) for each in b.unflatten(0, (2, -1)).split([16, 16, 64, 64], 1))
            add(path[:-1], a, torch.cat(qkv))
            add(path[:-4] + "z", a, z)
        elif path.endswith("in_proj_ba"):
            for letter, rows in zip("ba", b.unflatten(0, (2, -1)).chunk(2, 1), strict=True):
                add(path[:-2] + letter, a, rows.flatten(0, 1))
        elif ".experts" in path:
            names = ["gate_proj", "up_proj"] if path.endswith("base_layer") else ["down_proj"]
            for expert, own in enumerate(a.chunk(12)):
                for name, rows in zip(names, b[:, expert::12].chunk(len(names)), strict=True):
                    add(f"{path.removesuffix('.base_layer')}.{expert}.{name}", own, rows)
        else:
            add(path, a, b)
    doubled = r"experts\.\d+\.(gate|up)_proj"
    with small_engine(folder, threads=1) as engine:
        expected = scores_with(engine, tensors, config)
        config |= {"rank_pattern": {doubled: 8}, "alpha_pattern": {doubled: 16}}
        assert scores_with(engine, apart, config).equal(expected)

        def without_expert_3(name):
            return ".experts.3." in name

        zeroed = {name: 0 * each if without_expert_3(name) else each for name, each in apart.items()}
        left_out = scores_with(
            engine, {name: each for name, each in apart.items() if not without_expert_3(name)}, config
        )
        assert left_out.equal(scores_with(engine, zeroed, config))
        assert not left_out.equal(expected)


@attrs.frozen
class Served:
    """A model with three adapters, and what each request gives alone, with one slot of the smallest rank."""

    path: object
    quantize: str | None
    adapters: dict
    requests: list
    expected: list

    @classmethod
    def of(cls, path, quantize, model, folder):
        settings = {
            "large": {"r": 20, "use_rslora": True} | everything(model),
            "small": {"r": 2, "target_modules": ["v_proj", "in_proj_z", "down_proj"]},
            "other": {"r": 16, "rank_pattern": {"k_proj": 3}},
        }
        adapters = {name: write_adapter(folder / name, model, len(name), **each) for name, each in settings.items()}
        names, requests, expected = [None, *adapters], [], []
        for number, name in enumerate(names * 2):
            prompt = text(1, 40) + text(2, 30) * (number // 4)
            requests.append(request(prompt, 8, sampling=SAMPLED, adapter=name, score_prompt=number < 4))
        with contextlib.closing(CpuRunner(path, 1, quantize)) as backend:
            for each in requests:
                alone = Stepper(
                    backend, prefix_cache=False, kv_tokens=256, max_running=1, max_loras=1, max_lora_rank=20
                )
                if each.adapter:
                    alone.load(each.adapter, adapters[each.adapter])
                expected += bits(alone.run(each))
        assert len({str(each) for each in expected}) == len(requests)
        return cls(path, quantize, adapters, requests, expected)

    @contextlib.contextmanager
    def start(self, threads=2, **options):
        shard = Shard(mtp=options.get("speculate") == "mtp")
        with contextlib.closing(CpuRunner(self.path, threads, self.quantize, shard)) as backend:
            engine = Stepper(backend, **POOLS | options)
            for name, folder in reversed(self.adapters.items()):
                engine.load(name, folder)
            yield engine


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("served"), moe_model()
    add_mtp(write_checkpoint(folder / "model", model), PlainMtp(model))
    return Served.of(folder / "model", None, model, folder)


@pytest.mark.parametrize("options", [{"chunk_tokens": 512}, {"chunk_tokens": 17, "max_lora_rank": 256, "threads": 3}])
def test_mixed_batches_cuts_slots_and_cache_hits_change_no_bit(served, options, monkeypatch):
    with served.start(**options) as engine:
        forward, mixed = engine.backend.forward, []
        monkeypatch.setattr(
            engine.backend, "forward", lambda chunks: mixed.append({each.adapter for each in chunks}) or forward(chunks)
        )
        assert bits(engine.run(*served.requests)) == served.expected
        assert {None, 0, 1, 2} in mixed
        again = engine.run(*served.requests[4:])
        assert [each.cache_report.cached_tokens for each in again] == [64] * 4
        assert bits(again) == served.expected[4:]


def test_one_slot_serves_larger_and_smaller_adapters_in_turn(served):
    with served.start(max_loras=1, kv_tokens=128) as engine:
        assert bits(engine.run(*served.requests)) == served.expected
        assert engine.stats.adapter_swaps > 3


def test_decode_equals_prefill(served):
    with served.start() as engine:
        for each, (tokens, *_) in zip(served.requests, served.expected, strict=True):
            whole = request([*each.prompt, *(token.id for token in tokens)], 0, score_prompt=True, adapter=each.adapter)
            scored = engine.one(whole).prompt_scores[-len(tokens) :]
            assert [token.logprob for token in scored] == [token.logprob for token in tokens]


@pytest.mark.parametrize("speculate", ["mtp", "ngram"])
def test_drafts_change_no_bit(served, speculate):
    biased = SAMPLED | {"logit_bias": {20: 9, 21: 9}}
    requests = [request([20, 21, 21, 20] * 4, 20, sampling=biased, adapter=name) for name in (None, *served.adapters)]
    with served.start() as plain, served.start(speculate=speculate, adaptive_drafts=False) as drafting:
        assert bits(drafting.run(*requests)) == bits(plain.run(*requests))
        assert 0 < drafting.stats.draft_tokens_accepted < drafting.stats.draft_tokens


def test_a_batch_without_adapters_runs_the_bases_graph_and_unread_chunks_the_short_one(served):
    with served.start(chunk_tokens=32) as engine:

        def passes():
            return {compute for compute, _ in engine.backend._graph_runner._graphs}

        model = engine.backend._model
        assert bits(engine.run(served.requests[4])) == served.expected[4:5]
        assert passes() == {model.forward, model.fill_cache}
        assert bits(engine.run(served.requests[5])) == served.expected[5:6]
        assert passes() > {Adapted(model.forward), Adapted(model.fill_cache)}


def test_an_adapter_that_reaches_new_layers_is_loaded_beside_a_running_one(served):
    with contextlib.closing(CpuRunner(served.path, 1)) as backend:
        engine = Stepper(backend, **POOLS)
        engine.load("small", served.adapters["small"])
        running = engine.submit(served.requests[2])
        engine.step(3)
        engine.load("large", served.adapters["large"])
        assert bits(engine.run(served.requests[1]) + running.completions) == served.expected[1:3]


def test_an_adapter_that_does_not_fit_is_refused_and_its_slot_keeps_the_old_one(served, monkeypatch):
    with served.start(max_loras=3) as engine:
        assert bits(engine.run(*served.requests[:4])) == served.expected[:4]
        monkeypatch.setattr(host_memory, "free_memory", lambda: 1 << 20)
        with pytest.raises(ValueError, match=r"needs [2-9] MiB for the adapter, but only 1 MiB"):
            engine.backend.load_adapter(0, engine.backend.read_adapter(served.adapters["large"]))
        assert bits(engine.run(*served.requests[4:])) == served.expected[4:]


def test_adapters_stay_when_the_base_is_updated(served, tmp_path):
    other = attrs.evolve(served, path=write_checkpoint(tmp_path, moe_model(seed=1)))
    with other.start() as engine:
        assert bits(engine.run(*served.requests[:4])) != served.expected[:4]
        swaps = engine.stats.adapter_swaps
        engine.update(served.path)
        assert bits(engine.run(*served.requests)) == served.expected
        assert engine.stats.adapter_swaps == swaps


@pytest.mark.parametrize("name", ["mixed GGUF", "int4", "int8"])
def test_a_quantised_base_is_invariant_and_close_to_its_dequantised_weights(name, tmp_path, monkeypatch):
    """The median, since rounding sends a few tokens to other experts."""
    write, quantize = QUANTIZED_MODELS.get(name) or (QUANTIZED_MODELS["int4"][0], name)
    model = wide_model("qwen3_5_moe_text") if "GGUF" in name else moe_model()
    served = Served.of(write(tmp_path), quantize, model, tmp_path)

    def scored():
        with served.start(chunk_tokens=100) as engine:
            return bits(engine.run(*served.requests))

    assert scored() == served.expected
    monkeypatch.setattr(model_weights, "choose_methods", lambda *_, **__: lambda name: BFLOAT16)
    base, ours, exact = (torch.tensor([each.logprob for each in own[1]]) for own in (*served.expected[:2], scored()[1]))
    assert 0 < (ours - exact).abs().median() < 0.25 * (base - exact).abs().median()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_adapter_fits_a_gguf_file_whose_rows_are_stored_in_another_order(family, tmp_path):
    folder = write_checkpoint(tmp_path / "model", model := tiny_model(family))
    parts, both = adapter_parts(write_adapter(tmp_path / "adapter", model)), []
    for path in (folder, convert(folder, tmp_path / "model.gguf", "BF16")):
        with small_engine(path, threads=1) as engine:
            both.append(scores_with(engine, *parts))
    assert (both[0] - both[1]).abs().mean() < 0.03
