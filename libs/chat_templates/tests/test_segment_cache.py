"""A cache changes no prompt, and spares only what the same tokenizer has read under the same salt."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chat_models import function, merging_tokenizer, said, tool_step, write_chat_model
from samebits_chat_templates import ChatTemplate, SegmentCache, from_request
from samebits_chat_templates._tokenizer.prompt_encoder import PromptEncoder
from samebits_chat_templates._tokenizer.windows import WINDOW

LOOP = [said("user", "Read the file."), *tool_step(1), *tool_step(2)]
TEXTS = st.lists(st.sampled_from(["the", " file", "\n", " ", "user", "<|im_end|>", "</think>", "e\u0301", "\ud800"]))


def chat(messages):
    return from_request({"messages": messages, "tools": [function()]})


def tokenized(template, messages, **options):
    """All the text that reaches the tokenizer."""
    texts, steps = [], PromptEncoder._steps
    with mock.patch.object(PromptEncoder, "_steps", lambda self, bodies: texts.extend(bodies) or steps(self, bodies)):
        template.render(chat(messages), **options)
    return "".join(texts)


@pytest.mark.parametrize("capacity", [1000, 2**20])
@given(st.lists(TEXTS.map("".join), min_size=1, max_size=4))
def test_every_turn_is_rendered_as_without_a_cache(qwen, capacity, texts):
    cache, messages = SegmentCache(capacity), []
    for text in texts:
        messages.append(said("user", text))
        assert qwen.render(chat(messages), cache=cache) == qwen.render(chat(messages))
        messages.append(said("assistant", text, reasoning_content=text))
    assert 0 < cache.used <= capacity


def test_only_what_is_new_under_a_salt_is_tokenized(qwen):
    cache = SegmentCache(2**20)
    assert "Result 1" in tokenized(qwen, LOOP[:3], cache=cache, cache_salt="a")
    later = tokenized(qwen, LOOP, cache=cache, cache_salt="a")
    assert ("Result 1" in later, "Result 2" in later) == (False, True)
    assert "Result 1" in tokenized(qwen, LOOP, cache=cache, cache_salt="b")
    cache.clear()
    assert cache.used == 0
    assert "Result 1" in tokenized(qwen, LOOP, cache=cache, cache_salt="a")


def test_templates_that_share_a_cache_keep_their_own_tokens(tmp_path):
    """This template starts with plain text, which no added token sets apart."""
    (source := tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    cache, hello, prompts = SegmentCache(2**20), from_request({"messages": [said("user", "hello")]}), []
    for corpus in ("hello", "world"):
        folder = write_chat_model(tmp_path / corpus, tokenizer=merging_tokenizer([corpus] * 2))
        prompts.append(ChatTemplate.load(folder, template=source).render(hello, cache=cache).token_ids)
    assert list(map(len, prompts)) == [1, 5]


def test_known_tokens_count_as_progress_and_a_stopped_render_keeps_nothing_partial(qwen):
    def stop(tokens, share):
        if tokens:
            raise TimeoutError(tokens)

    cache, first = SegmentCache(2**22), [said("user", "1" * 3 * WINDOW)]
    longer = chat([*first, said("assistant", "Yes."), said("user", "2" * 2 * WINDOW)])
    qwen.render(chat(first), cache=cache)
    with pytest.raises(TimeoutError) as stopped:
        qwen.render(longer, cache=cache, progress=stop)
    assert stopped.value.args[0] > 3 * WINDOW
    assert qwen.render(longer, cache=cache) == qwen.render(longer)
