"""A GGUF file gives the ids, text and prompts of the tokenizer that it was converted from."""

import json
import subprocess
import sys
import unicodedata

import gguf
import pytest
import tokenizers
from gguf import TokenType
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_PATTERN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5_PATTERN

from chat_models import NOT_SPECIAL, SPECIAL, merging_tokenizer, said, template_file, write_chat_model
from samebits_chat_templates import ChatTemplate, Detokenizer, LoadError, from_openai_chat
from samebits_chat_templates._cli import main

PLAIN = ["नमस्ते दुनिया", "สวัสดีครับ 你好 🙂", "I'LL pay  12345 or\n\n½ १२", " camelCase (a.b)/\n/c\r\n\td "]
PLAIN += [unicodedata.normalize(form, "café Việt 한글") for form in ("NFC", "NFD")]
TEXTS = [*PLAIN, "", "a <|im_end|> b<|im_start|>c <think> [PAD900]"]
TEMPLATE = template_file("qwen3_5_think").read_text()


def write_gguf(path, fields, endianess=gguf.GGUFEndian.LITTLE):
    """Keys are given without `tokenizer.ggml.`, unless they start with `tokenizer.`. None leaves a key out."""
    writer = gguf.GGUFWriter(path, "llama", endianess=endianess)
    for key, value in fields.items():
        if value is not None:
            name = key if key.startswith("tokenizer.") else f"tokenizer.ggml.{key}"
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def converted(tokenizer, pre="qwen2", padding=3):
    """What llama.cpp's converter keeps of a byte-level tokenizer."""
    added = tokenizer.get_added_tokens_decoder()
    kinds = {index: TokenType.CONTROL if token.special else TokenType.USER_DEFINED for index, token in added.items()}
    size = tokenizer.get_vocab_size()
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [tokenizer.id_to_token(index) or f"[PAD{index}]" for index in range(size + padding)],
        "token_type": [kinds.get(index, TokenType.NORMAL) for index in range(size)] + [TokenType.UNUSED] * padding,
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        "bos_token_id": tokenizer.token_to_id(SPECIAL[0]),
        "eos_token_id": tokenizer.token_to_id(SPECIAL[2]),
        "tokenizer.chat_template": TEMPLATE,
    }


@pytest.fixture
def load(tmp_path):
    return lambda fields: ChatTemplate.load(write_gguf(tmp_path / "model.gguf", fields))


@pytest.fixture(scope="module")
def fields():
    return converted(merging_tokenizer())


def byte_level(pre_tokenizer, normalizer=None):
    """Its merges cross every boundary, so that any other split gives other ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(PLAIN, trainer)
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in NOT_SPECIAL])
    return tokenizer


def split(pattern):
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])


def llama3():
    tokenizer = byte_level(split(TikTokenConverter().pattern))
    tokenizer.model.ignore_merges = True
    bos = SPECIAL[0], tokenizer.token_to_id(SPECIAL[0])
    tokenizer.post_processor = processors.TemplateProcessing(f"{SPECIAL[0]} $A", special_tokens=[bos])
    return tokenizer


ORIGINALS = {
    "qwen2": lambda: byte_level(split(QWEN2_PATTERN), normalizers.NFC()),
    "deepseek-r1-qwen": lambda: byte_level(split(QWEN2_PATTERN), normalizers.NFC()),
    "qwen35": lambda: byte_level(split(QWEN3_5_PATTERN), normalizers.NFC()),
    "llama-bpe": llama3,
    "gpt-2": lambda: byte_level(pre_tokenizers.ByteLevel(False)),
    "smollm": lambda: byte_level(
        pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    ),
}


@pytest.mark.parametrize("pre", ORIGINALS)
def test_a_byte_level_tokenizer_is_as_its_original(pre, load, tmp_path):
    original = ORIGINALS[pre]()
    ours, folder = load(converted(original, pre)), ChatTemplate.load(write_chat_model(tmp_path, tokenizer=original))
    assert [ours.tokenizer.encode(text) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]
    for name in ("size", "added_tokens", "special_ids", "eos_id"):
        assert getattr(ours.tokenizer, name) == getattr(folder.tokenizer, name)
    every_id = range(ours.tokenizer.size + 5)
    assert list(map(ours.tokenizer.token_bytes, every_id)) == list(map(folder.tokenizer.token_bytes, every_id))
    chat = from_openai_chat({"messages": [said("user", text) for text in TEXTS]})
    assert (ours.render(chat), ours.stop_ids, ours.syntax) == (folder.render(chat), folder.stop_ids, folder.syntax)


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("tekken", ["camel", "Case", " I", "'LL", " ", "1", "2", ")/\n/", "c"]),
        ("default", ["camelCase", " I", "'", "LL", " ", "123", "45", "$.", "c"]),
        ("deepseek-coder", ["a", " b", "\n", "\n", "1", "2", " (", "c"]),
        ("seed-coder", ["I", "'LL", " ", "1", "2", ".", "\n\n"]),
        ("minicpm5", ["a", "  ", "123", "4", ".\n\n"]),
    ],
)
def test_text_is_split_as_the_name_says(pre, pieces, fields, load):
    splitter = tokenizers.Tokenizer.from_str(load(fields | {"pre": pre}).tokenizer.json).pre_tokenizer
    text = "".join(pieces)
    assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == pieces


def test_only_some_tokenizers_take_a_whole_word_that_no_merge_leads_to(fields, load):
    size = len(fields["tokens"])
    fields = fields | {"tokens": [*fields["tokens"], "zq"], "token_type": [*fields["token_type"], TokenType.NORMAL]}
    assert load(fields | {"pre": "llama-bpe", "add_bos_token": False}).tokenizer.encode("zq") == [size]
    tokenizer = load(fields).tokenizer
    assert tokenizer.encode("zq") == [fields["tokens"].index(letter) for letter in "zq"]
    assert (tokenizer.size, tokenizer.decode([size - 1, size])) == (size + 1, "zq")  # The unused token has no text.


def test_the_files_flags_win_over_the_names_defaults(fields, load):
    bos, eos, letter = fields["bos_token_id"], fields["eos_token_id"], fields["tokens"].index("z")
    tokenizer = load(fields | {"add_bos_token": True, "add_eos_token": True, "normalizer.nfc": False}).tokenizer
    assert tokenizer.encode("z") == [bos, letter, eos]
    assert tokenizer.decode(tokenizer.encode("e\u0301", add_special_tokens=False)) == "e\u0301"
    tokenizer = load(fields | {"pre": "gpt-2", "normalizer.nfc": True}).tokenizer
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "\u00e9"


def test_an_unmarked_end_token_is_special_but_a_stray_id_makes_no_word_special(fields, load):
    stray = {"token_type": None, "bos_token_id": fields["tokens"].index("z"), "padding_token_id": -1}
    assert load(fields | stray).tokenizer.special_ids == {fields["eos_token_id"]}


PIECES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁abc": -4.0, "▁▁": -8.0}
SENTENCEPIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES, "[INST]"],
    "scores": [*[0.0] * 259, *PIECES.values(), 0.0],
    "token_type": [2, 3, 3, *[6] * 256, *[1] * len(PIECES), 4],
}


@pytest.mark.parametrize(
    ("settings", "text", "pieces"),
    [
        ({}, "abc cabc", "<s> ▁abc ▁ c a bc"),
        ({}, " cé</s>a[INST]a", "<s> ▁▁ c <0xC3> <0xA9> </s> ▁a [INST] ▁a"),
        ({"scores": None}, "abc", "<s> ▁ ab c"),  # Equal scores leave the order of the ids.
        ({"metaspace.prepend_scheme": "first"}, " c</s>a", "<s> ▁ c </s> a"),
        ({"add_space_prefix": False, "add_bos_token": False}, "abc a", "a bc ▁a"),
    ],
)
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(settings, text, pieces, load):
    tokenizer = load(SENTENCEPIECE | settings).tokenizer
    assert [SENTENCEPIECE["tokens"][index] for index in tokenizer.encode(text)] == pieces.split()


def test_sentencepiece_detokenizes_and_keeps_a_users_control_tokens_plain(load):
    template = load(SENTENCEPIECE | {"tokenizer.chat_template": "{{ bos_token + messages[0].content + eos_token }}"})
    ids = template.render(from_openai_chat({"messages": [said("user", "a 🙂</s>")]})).token_ids
    assert (ids[0], ids.index(2), template.stop_ids) == (1, len(ids) - 1, {2})
    assert "".join(map(Detokenizer(template.tokenizer).push, ids)) == " a 🙂</s>"


def test_the_default_of_named_templates_is_used_unless_a_file_replaces_it(fields, tmp_path):
    named = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    chat = from_openai_chat({"messages": [said("user", "Hi")]})
    for key in ("tokenizer.chat_template", "tokenizer.chat_template.default"):
        path = write_gguf(tmp_path / "m.gguf", fields | named | {"tokenizer.chat_template": None} | {key: "usual"})
        assert ChatTemplate.load(path).render(chat).text == "usual"
    assert "<|im_start|>user\nHi" in ChatTemplate.load(path, template=template_file("qwen3")).render(chat).text


def test_any_part_of_a_split_set_any_name_and_either_byte_order_load_alike(fields, load, tmp_path):
    write_gguf(tmp_path / "m-00001-of-00002.gguf", fields)
    paths = [write_gguf(tmp_path / "m-00002-of-00002.gguf", {}), write_gguf(tmp_path / "blob", fields)]
    write_gguf(tmp_path / "M-00001-of-00002.GGUF", fields)
    paths.append(write_gguf(tmp_path / "M-00002-of-00002.GGUF", {}))
    paths.append(write_gguf(tmp_path / "big.gguf", fields, gguf.GGUFEndian.BIG))
    assert {ChatTemplate.load(path).fingerprint for path in paths} == {load(fields).fingerprint}


def test_the_fingerprint_follows_all_that_changes_a_token_and_not_the_padding(fields, load):
    tokens, types = fields["tokens"], fields["token_type"]
    changes = [
        {},
        {"pre": "qwen35"},
        {"pre": "dbrx"},
        {"pre": "llama-bpe", "add_bos_token": False},
        {"normalizer.nfc": False},
        {"add_bos_token": True},
        {"merges": fields["merges"][::-1]},
        {"tokens": [tokens[1], tokens[0], *tokens[2:]]},
        {"token_type": [TokenType.USER_DEFINED, *types[1:]]},
        SENTENCEPIECE,
        SENTENCEPIECE | {"scores": None},
    ]
    assert len({load(fields | change).fingerprint.tokenizer for change in changes}) == len(changes)
    assert load(converted(merging_tokenizer(), padding=9)).fingerprint == load(fields).fingerprint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "new\nname"}, r"pre is 'new\\nname'; supported are .*qwen35"),
        ({"pre": None}, "no tokenizer.ggml.pre"),
        ({"pre": 1}, "pre must be of type str"),
        ({"model": "t5"}, "model is 't5'"),
        ({"model": None}, "no tokenizer.ggml.model.*mmproj"),
        ({"tokens": None}, "no tokenizer.ggml.tokens"),
        ({"tokens": [1]}, "tokens must be an array of str"),
        ({"tokens": ["a", "a"], "token_type": None}, "has 'a' twice"),
        ({"token_type": [1]}, "token_type has 1 entries"),
        ({"merges": None}, "no tokenizer.ggml.merges"),
        ({"merges": ["z q"]}, "merges has 'z q'"),
        ({"merges": ["user"]}, "merges has 'user'"),
        ({"merges": ["<tool_response> </tool_response>"]}, "merges has '<tool_response> "),
        (SENTENCEPIECE | {"scores": [0.0]}, "scores has 1 entries"),
        (SENTENCEPIECE | {"metaspace.prepend_scheme": "last"}, "prepend_scheme is 'last'"),
    ],
)
def test_an_unknown_or_inconsistent_tokenizer_is_refused_by_name(changes, message, fields, load):
    with pytest.raises(LoadError, match=rf"\Acannot load the tokenizer of \S+model.gguf: .*{message}.*\Z"):
        load(fields | changes)


def test_a_file_cut_anywhere_is_refused_and_a_damaged_one_never_crashes(tmp_path):
    small = {"model": "gpt2", "pre": "qwen2", "token_type": [1, 1, 1], "eos_token_id": 0}
    path = write_gguf(tmp_path / "m.gguf", small | {"tokens": ["a", "b", "ab"], "merges": ["a b"]})
    assert ChatTemplate.load(path).tokenizer.encode("aba") == [2, 0]
    whole, errors = path.read_bytes(), []
    for index in range(len(whole)):
        path.write_bytes(whole[:index])
        with pytest.raises(LoadError, match="is truncated" if index >= 4 else "is not a GGUF file"):
            ChatTemplate.load(path)
        for byte in (b"\n", b"\x09", b"\xff"):
            path.write_bytes(whole[:index] + byte + whole[index + 1 :])
            try:
                ChatTemplate.load(path)
            except LoadError as error:
                errors.append(str(error))
    assert len(errors) > len(whole)
    assert all(error.isprintable() and str(path) in error for error in errors)


def test_what_is_not_a_gguf_file_says_what_to_give(tmp_path):
    write_gguf(tmp_path / "m-00002-of-00002.gguf", {})
    for model, message in [
        ("acme/tiny-GGUF:Q4_K_M", "download it .* and give its path"),
        (tmp_path, "give the path of its .gguf file"),
        ("absent.gguf", "cannot read absent.gguf: No such file"),
        (tmp_path / "m-00002-of-00002.gguf", "cannot read .*m-00001-of-00002.gguf: No such file"),
    ]:
        with pytest.raises(LoadError, match=message):
            ChatTemplate.load(model)


def test_the_command_renders_with_a_file_as_with_its_folder(tmp_path, capsys):
    original = ORIGINALS["qwen35"]()
    path = write_gguf(tmp_path / "m.gguf", converted(original, "qwen35"))
    folder = write_chat_model(tmp_path / "folder", tokenizer=original)
    (tmp_path / "request.json").write_text(json.dumps({"messages": [said("user", PLAIN[0])]}))
    assert [main(["render", str(model), str(tmp_path / "request.json")]) for model in (path, folder)] == [0, 0]
    first, second = capsys.readouterr().out.splitlines()
    assert first == second


def test_a_folder_loads_without_gguf_or_numpy(model_folder):
    code = "import sys, samebits_chat_templates as t; t.ChatTemplate.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, model_folder], text=True).split()
    assert {"tokenizers", "gguf", "numpy"}.intersection(modules) == {"tokenizers"}
