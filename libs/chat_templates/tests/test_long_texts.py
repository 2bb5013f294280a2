"""A text that is tokenized in windows has the tokens of the whole text, and its caller can stop the work."""

import random

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from chat_models import said, write_chat_model
from samebits_chat_templates import ChatError, ChatTemplate, Tokenizer, from_request
from samebits_chat_templates._tokenizer import prompt_encoder, windows
from samebits_chat_templates._tokenizer import tokenizer as raw_tokenizer

WINDOW = 1024
LLAMA_3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PIECES = [
    "a",
    "ab",
    " ",
    "\n",
    "\n ",
    "1",
    "12",
    "٣",
    "😀",
    "中文",
    "e\u0301",
    "it's ",
    "the file ",
    "<|im_end|>",
    ".\n",
]


def random_text(seed, longest_run, pieces=40):
    draw = random.Random(seed)
    return "".join(draw.choice(PIECES) * draw.choice([1, 2, draw.randrange(longest_run)]) for _ in range(pieces))


def trained(kind):
    unigram = kind == "unigram"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram() if unigram else tokenizers.models.BPE())
    if kind == "split":
        words = pre_tokenizers.Split(tokenizers.Regex(LLAMA_3), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif kind == "prefix space":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.UnigramTrainer if unigram else tokenizers.trainers.BpeTrainer
    options = {"unk_token": "<unk>"} if unigram else {"max_token_length": 12}
    corpus = [random_text(seed, 20) for seed in range(40)] + ["\n" + " " * 20 + "\n"] * 40
    tokenizer.train_from_iterator(corpus, trainer(vocab_size=400, show_progress=False, **options))
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    named = [(token, tokenizer.token_to_id(token)) for token in ("<|endoftext|>", "<|im_end|>")]
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A <|im_end|>", special_tokens=named)
    return tokenizer


def use_small_windows(monkeypatch):
    for module in (windows, raw_tokenizer, prompt_encoder):
        monkeypatch.setattr(module, "WINDOW", WINDOW)
    monkeypatch.setattr(windows, "_OVERLAP", 256)
    monkeypatch.setattr(windows, "_SHIFTS", 16)


@pytest.mark.parametrize("kind", ["split", "prefix space", "one word", "unigram"])
def test_windows_give_the_tokens_of_the_whole_text(kind, monkeypatch):
    use_small_windows(monkeypatch)
    whole, reports = trained(kind), []
    texts = [random_text(seed, longest_run) for seed in range(8) for longest_run in (150, 1500)]
    texts += [f"x{piece * 5000}y" for piece in PIECES]
    texts += ["x\n" + " " * 5000 + "\ny", "1" + "٣" * 3000 + "12" * 2000]
    for index, text in enumerate(texts):
        special = index % 2 == 0
        tokens = Tokenizer(whole).encode(text, add_special_tokens=special, progress=lambda *at: reports.append(at))
        assert tokens == whole.encode(text, add_special_tokens=special).ids
    assert (len(reports) > 5 * len(texts)) == (kind != "unigram")


@pytest.mark.parametrize("piece", ["a", " ", "\n", "1", "😀"])
def test_a_run_of_one_character_needs_no_larger_window(piece, monkeypatch):
    use_small_windows(monkeypatch)
    text = "x\n" + piece * 10 * WINDOW + "\n"
    ends = [0, *(read for _, read in windows.encode_in_windows(trained("split"), text))]
    assert max(map(int.__sub__, ends[1:], ends)) <= WINDOW


def test_a_chat_in_windows_is_the_same_prompt(tmp_path, monkeypatch):
    template = ChatTemplate.load(write_chat_model(tmp_path, tokenizer=trained("split")))
    turns = [said(role, random_text(seed, 10 + 100 * seed)) for seed in range(6) for role in ("assistant", "user")]
    chat, reports = from_request({"messages": [said("system", random_text(9, 900)), *turns[1:]]}), []
    whole = template.render(chat)
    use_small_windows(monkeypatch)
    assert template.render(chat, progress=lambda *at: reports.append(at)) == whole
    assert len(reports) > 10
    assert all(tokens < len(whole.token_ids) and share < 1 for tokens, share in reports)


@pytest.mark.parametrize(
    ("messages", "in_template"),
    [
        ([said("user", "word " * 200_000)], False),
        ([said("user", f"{number} " * 2000) for number in range(100)], False),
        ([said("user", "a")] * 10_000, True),
    ],
    ids=["one long message", "many messages", "a long loop in the template"],
)
def test_progress_can_stop_a_rendering_early(qwen, messages, in_template):
    def stop(tokens, share):
        if tokens or in_template:
            raise TimeoutError(tokens, share)

    with pytest.raises(TimeoutError) as caught:
        qwen.render(from_request({"messages": messages}), progress=stop)
    tokens, share = caught.value.args
    assert (tokens == 0) == in_template
    assert share < 0.2


def test_a_chat_may_spell_only_so_many_added_tokens(render, monkeypatch):
    monkeypatch.setattr(prompt_encoder, "_MAX_ESCAPES", 4)
    messages = [said("user", "<think>" * 2), said("assistant", "<|im_end|>" * 2), said("user", "Go on.")]
    assert render(messages) == render(messages)
    with pytest.raises(ChatError, match="spells more than 4 of the model's added tokens"):
        render([*messages, said("user", "<think>")])
