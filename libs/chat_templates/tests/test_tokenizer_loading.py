"""Tokenizers load to the ids that `transformers`' `AutoTokenizer` gives, whichever class it picks."""

import functools
import itertools
import json
import unicodedata

import pytest
import tokenizers
import transformers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_PATTERN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5_PATTERN

from chat_models import NOT_SPECIAL, SPECIAL, said, write_chat_model
from samebits_chat_templates import ChatTemplate, LoadError, from_openai_chat

HINDI = "नमस्ते दुनिया, आप कैसे हैं?"
SCRIPTS = [HINDI, "สวัสดีครับ ที่นี่", "مَرْحَبًا 你好 🙂", "I'LL pay  12345 or\n\n½ १२", " a  b\r\n\tc "]
SCRIPTS += [unicodedata.normalize(form, "café Việt 한글") for form in ("NFC", "NFD")]
TEXTS = [*SCRIPTS, "a <|im_end|> b<|im_start|>c <think> <late> <pad> <|endoftext|></s>d <s>"]
QWEN_TYPES = ["qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]
CLASSES = [None, "TokenizersBackend", "Qwen2TokenizerFast", "Qwen3_5Tokenizer", "LlamaTokenizerFast"]


@functools.cache
def trained(byte_level):
    """A BPE model whose merges cross every boundary, so that any other split gives other ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    whole_text = pre_tokenizers.ByteLevel(False, use_regex=False), pre_tokenizers.Metaspace(split=False)
    tokenizer.pre_tokenizer = whole_text[0] if byte_level else whole_text[1]
    start = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()} if byte_level else {}
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, **start)
    tokenizer.train_from_iterator([*SCRIPTS, "a  b  c  \n\n\n\n"], trainer)
    saved = json.loads(tokenizer.to_str())
    if not byte_level:
        vocab = saved["model"]["vocab"]
        for piece in ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]:
            vocab[piece] = len(vocab)
        saved["model"] |= {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True}
    return json.dumps(saved)


def tokenizer_file(pre_tokenizer, normalizer=None, *, byte_level=True):
    tokenizer = tokenizers.Tokenizer.from_str(trained(byte_level))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel() if byte_level else decoders.ByteFallback()
    tokenizer.add_special_tokens(SPECIAL if byte_level else [*SPECIAL, "<unk>", "<s>", "</s>"])
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in NOT_SPECIAL])
    return tokenizer


def qwen_file(pattern):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, trim_offsets=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return tokenizer_file(pre_tokenizers.Sequence([split, byte_level]), normalizers.NFC())


def gpt2_file():
    return tokenizer_file(pre_tokenizers.ByteLevel(add_prefix_space=False))


def smollm2_file():
    return tokenizer_file(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]))


def llama2_file():
    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer_file(None, spaces, byte_level=False)


def metaspace_file():
    return tokenizer_file(pre_tokenizers.Metaspace(prepend_scheme="first", split=False), byte_level=False)


def write(folder, tokenizer, model_type, tokenizer_class, **config):
    config.setdefault("unk_token", None)
    write_chat_model(folder, "qwen2_5", tokenizer, tokenizer_class=tokenizer_class, pad_token=SPECIAL[0], **config)
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def ids(tokenizer):
    return [tokenizer.encode(text) for text in TEXTS]


def file_ids(file):
    return [encoding.ids for encoding in ids(file)]


def assert_as_transformers(folder):
    template, oracle = ChatTemplate.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert ids(template.tokenizer) == ids(oracle)
    assert template.tokenizer.added_tokens == oracle.get_added_vocab()
    special = {index for index, token in oracle.added_tokens_decoder.items() if token.special}
    assert (template.tokenizer.special_ids, template.tokenizer.eos_id) == (special, oracle.eos_token_id)
    messages = [said("user", text) for text in SCRIPTS]
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert template.render(from_openai_chat({"messages": messages})).token_ids == expected
    return template.tokenizer


def test_a_qwen3_5_tokenizer_saved_with_qwen2s_pattern_keeps_hindi_words_whole(tmp_path):
    saved = qwen_file(QWEN2_PATTERN)
    tokenizer = assert_as_transformers(write(tmp_path, saved, "qwen3_5", "Qwen2Tokenizer"))
    assert tokenizer.encode(HINDI) == qwen_file(QWEN3_5_PATTERN).encode(HINDI).ids != saved.encode(HINDI).ids


@pytest.mark.parametrize("model_type", [*QWEN_TYPES, "llama", None])
def test_the_class_is_chosen_as_in_transformers(model_type, tmp_path):
    """GPT-2's pipeline is neither of Qwen's, so each of the three outcomes gives its own ids."""
    for tokenizer_class in CLASSES:
        assert_as_transformers(write(tmp_path, gpt2_file(), model_type, tokenizer_class))


def test_the_class_may_be_declared_in_the_models_config(tmp_path):
    write(tmp_path, gpt2_file(), None, None)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "tokenizer_class": "Qwen2Tokenizer"}))
    assert ids(assert_as_transformers(tmp_path)) != file_ids(gpt2_file())


def test_a_config_with_remote_code_keeps_its_declared_class(tmp_path):
    remote = {"AutoTokenizer": ["tokenization.Own", None]}
    assert_as_transformers(write(tmp_path, gpt2_file(), "qwen3_5", "Qwen2Tokenizer", auto_map=remote))


@pytest.mark.parametrize("tokenizer_class", ["TokenizersBackend", "Qwen2Tokenizer", "GPT2Tokenizer"])
def test_add_prefix_space_and_bpe_options(tokenizer_class, tmp_path):
    file = gpt2_file()
    file.normalizer, file.model.ignore_merges, file.model.unk_token = normalizers.Lowercase(), True, "a"
    assert_as_transformers(write(tmp_path, file, "llama", tokenizer_class, add_prefix_space=True))


def test_a_byte_level_class_supplies_the_decoder(tmp_path):
    file = qwen_file(QWEN2_PATTERN)
    file.decoder = None
    tokenizer = assert_as_transformers(write(tmp_path, file, "qwen3", "Qwen2Tokenizer"))
    assert tokenizer.decode(tokenizer.encode(HINDI)) == HINDI


def test_llamas_prefix_space_follows_the_config(tmp_path):
    for legacy, prefix_space in itertools.product([True, False], [True, False, None]):
        for file in [metaspace_file(), *([llama2_file()] if False in (legacy, prefix_space) else [])]:
            options = {"legacy": legacy, "add_prefix_space": prefix_space}
            assert_as_transformers(write(tmp_path, file, "llama", "LlamaTokenizer", **options))


@pytest.mark.parametrize("tokenizer_class", ["TokenizersBackend", "LlamaTokenizer"])
@pytest.mark.parametrize("file_adds_bos", [True, False])
def test_the_file_decides_on_a_bos_token_whatever_the_config_says(tokenizer_class, file_adds_bos, tmp_path):
    file = metaspace_file()
    bos = file.token_to_id("<s>")
    if file_adds_bos:
        file.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    options = {"bos_token": "<s>", "add_bos_token": not file_adds_bos, "add_eos_token": True}
    tokenizer = assert_as_transformers(write(tmp_path, file, "llama", tokenizer_class, **options))
    assert (tokenizer.encode("a")[0] == bos) is file_adds_bos


def listing(file, **changes):
    """The file's added tokens as `added_tokens_decoder` lists them, and one more."""
    listed = {index: token.__getstate__() for index, token in file.get_added_tokens_decoder().items()}
    listed = {index: entry | changes for index, entry in listed.items()}
    return listed | {file.get_vocab_size(): {"content": "<late>", "special": False}}


ADDED_TOKENS = {
    "listed in the config alone": lambda file: {"added_tokens_decoder": listing(file)},
    "listed with other flags": lambda file: {"added_tokens_decoder": listing(file, rstrip=True, special=False)},
    "listed in the file alone": lambda file: {"added_tokens_decoder": dict(list(listing(file).items())[:3])},
    "named but not listed": lambda _: {"image_token": "<late>", "mask_token": "<pad>", "sep_token": "<think>"},
    "named with flags": lambda _: {"mask_token": {"__type": "AddedToken", "content": "<pad>", "lstrip": True}},
    "additional": lambda _: {"additional_special_tokens": ["<late>", "<think>", "~"]},
    "extra, by name": lambda _: {"extra_special_tokens": {"image_token": "<late>"}},
}


@pytest.mark.parametrize("tokenizer_class", ["TokenizersBackend", "Qwen2Tokenizer", "Qwen3_5Tokenizer"])
@pytest.mark.parametrize("case", ADDED_TOKENS)
def test_added_tokens_of_the_config(case, tokenizer_class, tmp_path):
    file = gpt2_file()
    assert_as_transformers(write(tmp_path, file, None, tokenizer_class, **ADDED_TOKENS[case](file)))


@pytest.mark.parametrize("lists_tokens", [True, False])
def test_the_older_files_count_only_if_the_config_lists_no_tokens(lists_tokens, tmp_path):
    file = gpt2_file()
    write(tmp_path, file, "qwen3", None, **({"added_tokens_decoder": listing(file)} if lists_tokens else {}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": SPECIAL[0]}}))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<pad>": file.get_vocab_size()}))
    assert ("<pad>" in assert_as_transformers(tmp_path).added_tokens) is not lists_tokens


@pytest.mark.parametrize("tokenizer_class", ["Qwen2Tokenizer", "Qwen3_5Tokenizer", "GPT2Tokenizer", "LlamaTokenizer"])
def test_a_class_has_default_special_tokens(tokenizer_class, tmp_path):
    write(tmp_path, metaspace_file() if tokenizer_class == "LlamaTokenizer" else gpt2_file(), "llama", None)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    assert assert_as_transformers(tmp_path).eos_id is not None


@pytest.mark.parametrize(
    ("file", "model_type", "tokenizer_class", "same_in_transformers"),
    [
        (functools.partial(qwen_file, QWEN2_PATTERN), "qwen2", "Qwen2Tokenizer", True),
        (functools.partial(qwen_file, QWEN2_PATTERN), "qwen3_next", "Qwen2Tokenizer", True),
        (functools.partial(qwen_file, QWEN3_5_PATTERN), "qwen3_5", "Qwen2Tokenizer", True),
        (functools.partial(qwen_file, QWEN3_5_PATTERN), "qwen3_5_text", "Qwen2Tokenizer", False),
        (functools.partial(qwen_file, QWEN3_5_PATTERN), None, "Qwen2Tokenizer", False),
        (metaspace_file, "llama", "LlamaTokenizer", True),
        (llama2_file, "llama", "LlamaTokenizer", False),
        (smollm2_file, "llama", "GPT2Tokenizer", False),
    ],
)
def test_a_published_tokenizer_loads_unchanged(file, model_type, tokenizer_class, same_in_transformers, tmp_path):
    """Its JSON is what the fingerprint digests. In some cases `transformers` drops a step of the file."""
    write(tmp_path, file(), model_type, tokenizer_class)
    tokenizer = ChatTemplate.load(tmp_path).tokenizer
    assert (tokenizer.json, ids(tokenizer)) == (file().to_str(), file_ids(file()))
    assert (ids(transformers.AutoTokenizer.from_pretrained(tmp_path)) == ids(tokenizer)) is same_in_transformers


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"split_special_tokens": True}, "sets split_special_tokens"),
        ({"added_tokens_decoder": ["<late>"]}, "added_tokens_decoder must be an object"),
        ({"added_tokens_decoder": {"one": {"content": "a"}}}, "added_tokens_decoder must be an object"),
        ({"added_tokens_decoder": {"1": {"special": True}}}, "needs text as its content"),
        ({"added_tokens_decoder": {"1": {"content": "a", "special": "yes"}}}, "boolean flags"),
        ({"additional_special_tokens": "<late>"}, "must be a list or an object"),
        ({"chat_template": ["{{ a }}"]}, "needs a name and a template"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_its_cause(config, reason, tmp_path):
    with pytest.raises(LoadError, match=reason):
        ChatTemplate.load(write_chat_model(tmp_path, None, gpt2_file(), **config))


def test_a_class_that_needs_bpe_refuses_another_model(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    with pytest.raises(LoadError, match="holds a WordLevel model, but Qwen2Tokenizer needs BPE"):
        ChatTemplate.load(write(tmp_path, words, "qwen2", None))


def test_a_tokenizer_in_the_older_format_is_refused_with_the_remedy(tmp_path):
    gpt2_file().model.save(str(tmp_path))
    with pytest.raises(LoadError, match=r"vocab\.json is not read, so save the tokenizer again"):
        ChatTemplate.load(tmp_path)
