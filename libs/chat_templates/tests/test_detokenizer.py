import hypothesis.strategies as st
import pytest
import tokenizers
from hypothesis import given

from chat_models import merging_tokenizer, write_chat_model
from samebits_chat_templates import ChatError, ChatTemplate, Detokenizer


def pieces(template, text, *stop, **options):
    detokenizer = Detokenizer(template.tokenizer, stop, **options)
    token_ids = template.tokenizer.encode(text)
    return [*map(detokenizer.push, token_ids), detokenizer.finish()], detokenizer.stopped


def test_a_character_is_held_back_until_its_last_byte(qwen):
    assert pieces(qwen, "é🙂") == (["", "é", "", "", "", "🙂", ""], None)
    assert [qwen.tokenizer.token_bytes(token_id) for token_id in qwen.tokenizer.encode("é")] == [b"\xc3", b"\xa9"]


@given(data=st.data())
def test_any_ids_give_the_tokenizers_own_text(qwen, model_folder, data):
    oracle = tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    token_ids = data.draw(st.lists(st.integers(0, qwen.tokenizer.size + 20), max_size=40))
    for skip in (False, True):
        detokenizer = Detokenizer(qwen.tokenizer, skip_special=skip)
        text = "".join([*map(detokenizer.push, token_ids), detokenizer.finish()])
        assert text == qwen.tokenizer.decode(token_ids, skip_special=skip) == oracle.decode(token_ids, skip)


def test_every_byte_has_its_token(qwen):
    singles = {qwen.tokenizer.token_bytes(token_id) for token_id in range(qwen.tokenizer.size)}
    assert {bytes([byte]) for byte in range(256)} <= singles


@pytest.mark.parametrize("token_id", [-1, 100_000, 2**40])
def test_ids_beyond_the_vocabulary_have_no_bytes(token_id, qwen):
    assert qwen.tokenizer.token_bytes(token_id) == b""


def test_only_what_may_be_a_stop_string_is_held_back(qwen):
    assert pieces(qwen, "1213124", "124") == (["", "", "12", "13", "", "", "", ""], "124")
    assert pieces(qwen, "312", "124") == (["3", "", "", "12"], None)


def test_a_stop_string_may_be_kept(qwen):
    assert "".join(pieces(qwen, "the file is read", "e i", include_stop=True)[0]) == "the file i"


@given(
    st.lists(st.sampled_from(["the", " file", "e", "é", " ", "\n\n"])).map("".join),
    st.lists(st.text("the fié\n", min_size=1, max_size=4), max_size=3),
)
def test_the_stop_string_that_is_complete_first_ends_the_text(qwen, text, stops):
    ends = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    expected = next(((text[: end - len(stop)], stop) for end, stop in ends if text[:end].endswith(stop)), (text, None))
    released, stopped = pieces(qwen, text, *stops)
    assert ("".join(released), stopped) == expected


def test_an_empty_stop_string_is_refused(qwen):
    with pytest.raises(ChatError, match=r"^stop: "):
        Detokenizer(qwen.tokenizer, ["a", ""])


@pytest.mark.parametrize("marker", ["</think>", "<function_calls>"])
def test_markers_reach_the_parser_even_where_they_are_special(tmp_path, marker):
    tokenizer = merging_tokenizer()
    tokenizer.add_special_tokens([marker])
    template = ChatTemplate.load(write_chat_model(tmp_path, tokenizer=tokenizer))
    assert template.tokenizer.added_tokens[marker] in template.tokenizer.special_ids
    assert "".join(pieces(template, f"a{marker}b<|im_end|>")[0]) == f"a{marker}b"
