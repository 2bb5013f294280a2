"""Reading PEFT's adapters: what `peft` writes is read as `peft` reads it, and all else is refused by name."""

import json
import pickle
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from adapters import STACKED_EXPERTS, adapter_parts, peft_model, write_adapter
from checkpoints import FAMILIES, moe_model
from samebits_engine import CheckpointError
from samebits_engine._models.adapters import read_adapter
from samebits_engine._models.registry import read_config

LAYER = "base_model.model.model.layers.1."
Q_A, Q_B = (f"{LAYER}self_attn.q_proj.lora_{half}.weight" for half in "AB")
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture(scope="module")
def base():
    return moe_model()


@pytest.fixture(scope="module")
def model(base, tmp_path_factory):
    base.config.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return read_config(folder)


@pytest.fixture(scope="module")
def folder(base, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), base, target_parameters=STACKED_EXPERTS)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_each_module_has_pefts_own_difference_to_the_base(base, model, use_rslora):
    ranks = {"q_proj": 7, r"layers\.0\..*": 2, "gate.weight": 3, "gate_up_proj": 5}
    alphas = {"^model.layers.1.self_attn.k_proj": 0.3, "experts.down_proj": 50, "gate.weight": 99}
    settings = {"rank_pattern": ranks, "alpha_pattern": alphas, "use_rslora": use_rslora}
    theirs = peft_model(base, target_parameters=STACKED_EXPERTS, **settings)
    ours = read_adapter(peft.get_peft_model_state_dict(theirs), theirs.peft_config["default"].to_dict(), model)
    merged, before = theirs.merge_and_unload().model.state_dict(), base.model.state_dict()
    changed = {name.removesuffix(".weight"): merged[name] - before[name] for name in before}
    assert set(ours.modules) == {name for name, difference in changed.items() if difference.any()}
    for name, module in ours.modules.items():
        torch.testing.assert_close(module.scaling * module.b @ module.a, changed[name], msg=name)
    assert ours.rank == 7


def test_the_digest_covers_what_changes_a_bit_and_nothing_else(folder, model):
    tensors, config = adapter_parts(folder)

    def digest(tensors=tensors, **changes):
        return read_adapter(tensors, config | changes, model).digest

    first = read_adapter(folder, None, model)
    renamed = {
        name.replace("base_model.model.model.", "model.language_model.").replace(".weight", ".default.weight"): tensor
        for name, tensor in reversed(tensors.items())
    }
    same = [
        pickle.loads(pickle.dumps(first)).digest,
        digest(renamed, base_model_name_or_path="elsewhere", lora_dropout=0.1, init_lora_weights="gaussian"),
        digest({name: tensor.bfloat16() for name, tensor in tensors.items()}),
        digest({name: tensor.double() for name, tensor in tensors.items()}, r=4.0),
        digest({name: tensor / (2 if "lora_B" in name else 1) for name, tensor in tensors.items()}, lora_alpha=16),
    ]
    assert same == [first.digest] * len(same)
    moved = {name.replace("layers.1.self", "layers.x.self"): tensor for name, tensor in tensors.items()}
    moved = {name.replace("layers.3.self", "layers.1.self").replace(".x.", ".3."): each for name, each in moved.items()}
    others = [digest(lora_alpha=9), digest(use_rslora=True), digest(tensors | {Q_A: -tensors[Q_A]}), digest(moved)]
    assert len({first.digest, *others}) == 5


def test_an_adapter_keeps_its_values_when_the_trainer_goes_on(folder, model):
    tensors, config = adapter_parts(folder)
    adapter = read_adapter(tensors, config, model)
    kept = tensors[Q_A].clone()
    tensors[Q_A].zero_()
    assert adapter.modules["layers.1.self_attn.q_proj"].a.equal(kept)


def test_the_vision_tower_of_a_multimodal_model_is_skipped(model, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
    config = transformers.Qwen3_5MoeConfig(text_config=dict(FAMILIES["qwen3_5_moe_text"]), vision_config=vision)
    write_adapter(tmp_path, transformers.Qwen3_5MoeForConditionalGeneration(config))
    names = adapter_parts(tmp_path)[0]
    text = [name for name in names if ".language_model." in name]
    assert 2 * len(read_adapter(tmp_path, None, model).modules) == len(text) < len(names)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"use_dora": True}, "use_dora is True, but DoRA is not supported"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "bias is 'lora_only'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [0]}, "Activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"kasa_config": {}}, "kasa_config"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
        *(({"init_lora_weights": each}, "changed base weights") for each in ("pissa_niter_4", "olora", "loftq")),
        ({"r": None}, "r is missing"),
        ({"r": 0}, "r must be an integer from 1"),
        ({"r": 8}, r"has the shape \[.*\], but the model and a rank of 8 call for"),
        ({"lora_alpha": "8"}, "lora_alpha must be a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"use_rslora": "false"}, "use_rslora must be True or False"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern must be a Mapping"),
        ({"rank_pattern": {"q_proj": -1}}, r"rank_pattern\['q_proj'\] must be an integer"),
        ({"alpha_pattern": {"[": 1}}, "no regular expression"),
    ],
)
def test_settings_are_refused_by_name(folder, model, changes, cause):
    tensors, config = adapter_parts(folder)
    with pytest.raises(CheckpointError, match=cause):
        read_adapter(tensors, config | changes, model)


def pair(path, outputs, inputs=96):
    return {f"{path}.lora_A.weight": torch.ones(4, inputs), f"{path}.lora_B.weight": torch.ones(outputs, 4)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({Q_B: None}, "lacks model.layers.1.self_attn.q_proj.lora_B"),
        ({Q_A: torch.ones(96, 4)}, r"q_proj.lora_A has the shape \[96, 4\]"),
        ({Q_B: torch.ones(128, 4)}, r"call for \[256, 4\]"),
        ({f"{LAYER}mlp.experts.lora_A.weight": torch.ones(())}, r"experts.lora_A has the shape \[\]"),
        ({Q_A: torch.ones(4, 96, dtype=torch.int32)}, "must be a tensor of floats"),
        ({Q_A: [1.0]}, "must be a tensor of floats"),
        ({Q_A: torch.ones(4, 96).to_sparse()}, "must be a tensor of floats"),
        ({7: torch.ones(1)}, "no place for the adapter's 7"),
        ({Q_A: torch.full((4, 96), torch.nan)}, "q_proj.lora_A has values that are not finite"),
        ({Q_B: torch.full((256, 4), 3e38)}, "lora_B, once scaled, has values that are not finite"),
        ({Q_A.replace(".weight", ".other.weight"): torch.ones(4, 96)}, "twice"),
        (pair("layers.1.self_attn.q_proj", 256), "twice"),
        (pair("layers.4.self_attn.q_proj", 256), "no place for the adapter's layers.4.self_attn.q_proj"),
        (pair("layers.0.self_attn.q_proj", 256), "no place"),
        (pair("layers.0.linear_attn.in_proj_ba", 8), "both layers.0.linear_attn.in_proj_[ab] and .*in_proj_ba"),
        (pair("layers.0.mlp.experts.3.up_proj", 64), "both layers.0.mlp.experts.3.up_proj and .*gate_up_proj"),
        ({f"{LAYER}self_attn.q_proj.lora_magnitude_vector": torch.ones(256)}, "DoRA is not supported"),
        ({f"{LAYER}self_attn.q_proj.lora_B.bias": torch.ones(256)}, "biases cannot"),
        ({"model.embed_tokens.lora_embedding_A": torch.ones(4, 300)}, "the embedding cannot"),
        ({"base_model.model.lm_head.base_layer.weight": torch.ones(300, 96)}, "save_embedding_layers=False"),
    ],
)
def test_tensors_are_refused_by_name(folder, model, changes, cause):
    tensors, config = adapter_parts(folder)
    with pytest.raises(CheckpointError, match=cause):
        read_adapter({name: each for name, each in (tensors | changes).items() if each is not None}, config, model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda at: (at / CONFIG).unlink(), f"{CONFIG} cannot be read"),
        (lambda at: (at / CONFIG).write_text("{"), "not valid JSON"),
        (lambda at: (at / CONFIG).write_text(json.dumps([])), "must hold a JSON object"),
        (lambda at: (at / WEIGHTS).rename(at / "adapter_model.bin"), "adapter_model.bin is in a format that is not"),
        (lambda at: (at / WEIGHTS).write_bytes((at / WEIGHTS).read_bytes()[:-1]), "cut short"),
        (lambda at: (at / WEIGHTS).write_bytes(b""), "cut short"),
        (lambda at: safetensors.torch.save_file({}, at / WEIGHTS), "no tensors for the language model"),
    ],
)
def test_damaged_folders_are_refused(folder, model, tmp_path, damage, cause):
    damage(copy := shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(CheckpointError, match=cause):
        read_adapter(copy, None, model)


def test_a_config_goes_with_tensors_and_not_with_a_folder(folder, model):
    tensors, config = adapter_parts(folder)
    for source, given in ((tensors, None), (folder, config)):
        with pytest.raises(CheckpointError, match="either a folder"):
            read_adapter(source, given, model)
