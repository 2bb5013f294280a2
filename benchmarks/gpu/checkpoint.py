"""Writes a checkpoint that a server can load: random weights, a token for each byte, and a ChatML template."""

import json

import safetensors.torch
from device import DEVICE

from random_weights import RandomWeights
from samebits_engine._checkpoint.weight_source import TensorSlice

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(model, folder):
    import tokenizers

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config))
    weights = RandomWeights(DEVICE)
    slices = (TensorSlice(name, shape, range(shape[0])) for name, shape in model.tensors().items())
    safetensors.torch.save_file({each.name: weights.read(each).cpu() for each in slices}, folder / "model.safetensors")

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
