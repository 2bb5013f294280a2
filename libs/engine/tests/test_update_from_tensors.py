"""New weights from a trainer's tensors, on tiny models. The reference is a fresh start on the saved checkpoint."""

import gc
import math
import weakref

import pytest
import torch

from checkpoints import DISTINCT_FAMILIES, hybrid_model, llama_model, tiny_model
from samebits_engine import CheckpointError
from updating import fresh, halfway, save, small_engine, state_of

LAST = "model.layers.3.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return save(tmp_path_factory.mktemp("old"), hybrid_model().bfloat16())


@pytest.fixture(scope="module")
def serving(old):
    """An engine that is only ever offered what it must refuse."""
    with small_engine(old, prefix_cache=False) as engine:
        yield engine, state_of(engine)


@pytest.mark.parametrize("model_type", DISTINCT_FAMILIES)
def test_every_family_gets_the_bits_of_its_saved_fp32_checkpoint(model_type, tmp_path):
    model = tiny_model(model_type, 1)
    with small_engine(save(tmp_path / "old", tiny_model(model_type).bfloat16())) as engine:
        fingerprint = engine.update_weights(model.named_parameters())
        assert state_of(engine) == (fingerprint, fresh(save(tmp_path / "new", model))[1])
        assert engine.update_weights(model.state_dict()) == fingerprint


@pytest.mark.parametrize(
    ("dtype", "quantize"), [(torch.bfloat16, None), (torch.float16, "int8"), (torch.float32, "int4")]
)
def test_other_types_and_quantised_engines(old, tmp_path, dtype, quantize):
    model = hybrid_model(1).to(dtype)
    with small_engine(old, quantize=quantize) as engine:
        engine.update_weights(model.state_dict())
        assert state_of(engine)[1] == fresh(save(tmp_path, model), quantize=quantize)[1]


def test_the_fingerprint_follows_the_contents_alone(tmp_path):
    tensors = llama_model(1).state_dict()
    alike = [
        dict(reversed(tensors.items())),
        {f"module._orig_mod.{name}": each for name, each in tensors.items()},
        {name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): each for name, each in tensors.items()},
        {name: each.t().contiguous().t() for name, each in tensors.items()},
        {name: torch.stack([each, each], -1).requires_grad_()[..., 0] for name, each in tensors.items()},
        {name: each.double() for name, each in tensors.items()},
        {name: each for name, each in tensors.items() if name != "lm_head.weight"},
        {name: each for name, each in tensors.items() if "embed_tokens" not in name},
        tensors | {"model.visual.merger.weight": torch.ones(3), "model.rotary_emb.inv_freq": torch.ones(8)},
    ]
    with torch.inference_mode():
        alike.append({name: each.clone() for name, each in tensors.items()})
    with small_engine(save(tmp_path, llama_model()), prefix_cache=False) as engine:
        engine.update_weights(tensors)
        expected = state_of(engine)
        for each in alike:
            engine.update_weights(each)
            assert state_of(engine) == expected

        keys, values = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "kv")
        nudged = tensors[keys].clone()
        nudged[-1, -1] += 1e-6
        unlike = [{keys: nudged}, {keys: tensors[values], values: tensors[keys]}, {}]
        assert len({engine.update_weights(tensors | each) for each in unlike}) == len(unlike)


def test_the_engine_keeps_no_hold_on_the_tensors(old):
    tensors = {name: each.clone() for name, each in hybrid_model(1).state_dict().items()}
    with small_engine(old, prefix_cache=False) as engine:
        engine.update_weights(tensors)
        before, storages = state_of(engine), [weakref.ref(each.untyped_storage()) for each in tensors.values()]
        while tensors:
            tensors.popitem()[1].zero_()
        assert state_of(engine) == before
        gc.collect()
        assert not any(each() is not None for each in storages)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({LAST: ...}, r"needs a tensor layers.3.mlp.down_proj.weight of \[96, 176\]"),
        ({LAST: torch.ones(176, 96)}, r"must have the shape \[96, 176\], not \[176, 96\]"),
        ({LAST: torch.ones(96, 176, dtype=torch.int32)}, "must hold floats, not torch.int32"),
        ({LAST: torch.ones(96, 176, device="meta")}, "must be a dense tensor that holds its values"),
        ({LAST: torch.ones(96, 176).to_sparse()}, "must be a dense tensor"),
        ({LAST: torch.tensor(1.0)}, r"has the shape \[\]"),
        ({LAST: [1.0]}, "must be a tensor, not list"),
        ({LAST: torch.full((96, 176), math.nan)}, "down_proj.weight holds NaN"),
        ({"model.norm.weight": torch.full((96,), -1e300, dtype=torch.float64)}, "norm.weight holds NaN, infinity"),
        ({3: torch.ones(3)}, "name must be a string, not 3"),
        ({f"module.{LAST}": torch.ones(96, 176)}, "is given twice"),
        ({"score.weight": torch.ones(1, 96)}, "no place for 1 of the tensors, such as score.weight"),
    ],
)
def test_a_fault_is_refused_before_anything_is_written(serving, new_tensors, monkeypatch, changes, message):
    engine, before = serving
    monkeypatch.setattr("samebits_engine._runner.model_weights.ModelWeights.write", lambda *_: pytest.fail("written"))
    with pytest.raises(CheckpointError, match=message):
        engine.update_weights({name: each for name, each in (new_tensors | changes).items() if each is not ...})
    assert state_of(engine) == before


@pytest.fixture(scope="module")
def new_tensors():
    return hybrid_model(1).state_dict()


def test_tensors_that_change_halfway_are_undone_if_the_old_weights_have_files(old, monkeypatch):
    tensors = hybrid_model(1).state_dict()
    with small_engine(old, prefix_cache=False) as engine:
        before = state_of(engine)
        halfway(monkeypatch, tensors[LAST].neg_)
        with pytest.raises(CheckpointError, match=r"down_proj\.weight changed while .* have been restored"):
            engine.update_weights(tensors)
        assert state_of(engine) == before

        engine.update_weights(tensors)
        halfway(monkeypatch, tensors[LAST].neg_)
        with pytest.raises(RuntimeError, match="old weights are lost: they came as tensors"):
            engine.update_weights(tensors)
        assert not engine.healthy
