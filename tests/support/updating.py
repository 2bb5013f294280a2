"""What the tests of weight updates share."""

from safetensors.torch import load_file, save_file

from samebits_engine import Engine, EngineOptions
from samebits_engine._layers.recipes import Swiglu
from stepping import bits, request, text

POOLS = {"device": "cpu", "threads": 1, "kv_tokens": 256, "snapshots": 4, "max_running": 2}
ASKED = request(text(1, 40), 6, score_prompt=True)


def save(folder, model, **options):
    """In the model's own type, and without a tokenizer, as a trainer does."""
    model.save_pretrained(folder, **options)
    return folder


def small_engine(path, **options):
    return Engine(path, EngineOptions(**POOLS | options))


def state_of(engine):
    return engine.fingerprint, bits(engine.generate([ASKED]))


def fresh(path, **options):
    with small_engine(path, **options) as engine:
        return state_of(engine)


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def halfway(monkeypatch, action, after=0):
    """Act once, when an update has overwritten some weights and not others: before filling MLP number `after`."""
    fill, turns = Swiglu.fill, [*[None] * after, action]

    def interrupted(*arguments):
        if turns and (turn := turns.pop(0)):
            turn()
        fill(*arguments)

    monkeypatch.setattr(Swiglu, "fill", interrupted)
