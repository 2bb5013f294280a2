"""Folders with a small tokenizer and a published chat template, made without torch."""

import json
from importlib.metadata import distribution
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
ORIGINAL_TEMPLATES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

_WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+"
_CORPUS = ["system\nuser\nassistant\nthe file is read and the tool answers: 'yes'.\n\nuser\n\n<function=a>\n\n"] * 2


def template_file(name):
    return TEMPLATES / f"{name}.jinja"


def merging_tokenizer(corpus=_CORPUS):
    """Byte-level. Its merges, learnt from the corpus, reach across the borders of messages as real ones do."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        corpus, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in NOT_SPECIAL])
    return tokenizer


def write_chat_model(folder, template="qwen3_5_think", tokenizer=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or merging_tokenizer()).save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": SPECIAL[0], "eos_token": SPECIAL[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    if template:
        (folder / "chat_template.jinja").write_bytes(template_file(template).read_bytes())
    return folder


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(call_id, name="read", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function(name="read", description="Read a file."):
    schema = {
        "type": "object",
        "properties": {"path": {"type": "string", "description": "Where"}},
        "required": ["path"],
    }
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def tool_step(number):
    """A reply with reasoning and a call, and the call's result, in OpenAI's shape."""
    call_id = f"call{number:05}"
    return [
        said("assistant", "", reasoning_content=f"Plan {number}.", tool_calls=[called(call_id, path=f"{number}.txt")]),
        said("tool", f"Result {number}.", tool_call_id=call_id),
    ]
