"""How a model's settings are spelled in its fingerprint. A setting that it missed would let two models share state."""

import json

import attrs
import pytest

from checkpoints import FAMILIES
from samebits_engine._backend import fingerprint_of
from samebits_engine._models.fingerprint import config_numerics
from samebits_engine._models.registry import read_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def config(tmp_path):
    def read(model_type, **changes):
        (tmp_path / "config.json").write_text(json.dumps(FAMILIES[model_type] | changes | {"model_type": model_type}))
        return read_config(tmp_path)

    return read


def parts(value):
    """Every config object within a model's, the model's own included."""
    if isinstance(value, tuple):
        return {part for each in value for part in parts(each)}
    return {value} | parts(attrs.astuple(value, recurse=False)) if attrs.has(type(value)) else set()


def replaced(value, old, new):
    if isinstance(value, tuple):
        return tuple(replaced(each, old, new) for each in value)
    if not attrs.has(type(value)):
        return value
    fields = attrs.asdict(value, recurse=False).items()
    return new if value == old else type(value)(**{name: replaced(each, old, new) for name, each in fields})


@pytest.mark.parametrize("rope", [{}, YARN, LLAMA3], ids=["plain", "yarn", "llama3"])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_setting_but_the_context_length_changes_it(config, model_type, rope):
    model, unseen = config(model_type, rope_parameters=rope), set()
    for part in parts(model):
        for name, value in attrs.asdict(part, recurse=False).items():
            if isinstance(value, int | float | str):
                other = attrs.evolve(part, **{name: not value if isinstance(value, bool) else value * 2 or 1})
                if config_numerics(replaced(model, part, other)) == config_numerics(model):
                    unseen.add(name)
    assert unseen - {"mtp"} == {"max_positions"}  # No layer of the model itself is the MTP module's.


@pytest.mark.parametrize(
    ("model_type", "changes", "expected"),
    [
        ("qwen2", {}, "sb_bd570273036180a887f998ff09d3e323"),
        ("qwen3", {}, "sb_f8a5318688692960882805abb75ab65b"),
        ("qwen3", {"rope_parameters": YARN}, "sb_0fd669d60a9cb013e8ac70bf8856e267"),
        ("qwen3_moe", {}, "sb_0ed9c994477373a3f8718b5f339cf32f"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "sb_a827370d692060852ae293889ad46164"),
    ],
)
def test_the_spelling_stays_so_that_stores_keep_their_hits(config, model_type, changes, expected):
    """`tests/released` holds the other families' whole fingerprints."""
    assert fingerprint_of(config_numerics(config(model_type, **changes))) == expected
