"""Images in requests and in prompts. An image's data here is its number of tokens, since nothing is decoded."""

import functools
from itertools import pairwise

import pytest
import tokenizers

from chat_models import called, function, merging_tokenizer, said, template_file, write_chat_model
from pictures import image_part, user_turn
from samebits_chat_templates import (
    ChatError,
    ChatTemplate,
    Field,
    ImageError,
    ImagePart,
    from_anthropic,
    from_openai_chat,
    from_openai_responses,
    from_request,
)

PAD = "<|image_pad|>"
APIS = ["chat", "responses", "messages"]
QUERY = said("user", "Open the page.")


def shown(tokens):
    return f"<|vision_start|>{PAD * tokens}<|vision_end|>"


def image(tokens, api="chat"):
    return image_part(str(tokens), api)


def request(api, messages, **fields):
    return {"input" if api == "responses" else "messages": messages, **fields}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """The placeholder is not special here, so that nothing keeps it out of a reply's text but being a placeholder."""
    tokenizer = merging_tokenizer()
    tokenizer.add_special_tokens(["<|vision_start|>", "<|vision_end|>"])
    tokenizer.add_tokens([tokenizers.AddedToken(PAD, normalized=False)])
    folder = write_chat_model(tmp_path_factory.mktemp("vision"), tokenizer=tokenizer)
    return functools.cache(lambda name="qwen3_5_think": ChatTemplate.load(folder, template=template_file(name)))


@pytest.fixture(scope="module")
def show(load):
    def rendered(messages, api="chat", name="qwen3_5_think", progress=None, **fields):
        template, chat = load(name), from_request(request(api, messages, **fields), api, images=True)
        pad = template.tokenizer.added_tokens[PAD]
        prompt = template.render(chat, placeholder=pad, image_length=lambda part: int(part.data), progress=progress)
        runs = [start + index for start, part in prompt.images.items() for index in range(int(part.data))]
        assert runs == [position for position, token in enumerate(prompt.token_ids) if token == pad]
        return prompt, lambda end=None: template.tokenizer.decode(prompt.token_ids[:end])

    return rendered


def screenshot_step(api, number, tokens):
    call_id, content = f"call{number}", user_turn("Saved.", image(tokens, api), api=api)["content"]
    if api == "chat":
        reply = said("assistant", "", reasoning_content="Look.", tool_calls=[called(call_id, path="a.png")])
        return [reply, said("tool", content, tool_call_id=call_id)]
    if api == "messages":
        use = {"type": "tool_use", "id": call_id, "name": "read", "input": {"path": "a.png"}}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        return [said("assistant", [{"type": "thinking", "thinking": "Look."}, use]), said("user", [result])]
    return [
        {"type": "reasoning", "content": [{"text": "Look."}]},
        {"type": "function_call", "call_id": call_id, "name": "read", "arguments": '{"path": "a.png"}'},
        {"type": "function_call_output", "call_id": call_id, "output": content},
    ]


@pytest.mark.parametrize("api", APIS)
def test_images_stand_where_they_were_sent(show, api):
    prompt, text = show([user_turn(image(2, api), " and ", image(3, api), image(1, api), "differ?", api=api)], api)
    assert text(prompt.fork) == f"<|im_start|>user\n{shown(2)} and {shown(3)}{shown(1)}differ?<|im_end|>\n"
    key = "input" if api == "responses" else "messages"
    assert [part.source for part in prompt.images.values()] == [f"{key}[0].content[{index}]" for index in (0, 2, 3)]
    assert prompt.text.count(PAD) == 3


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_8", "qwen3_vl", "qwen2_5_vl"])
def test_a_loop_of_screenshots_has_the_same_tokens_in_every_api_and_keeps_its_prefix(show, name):
    loops = []
    for api in APIS:
        steps = [[QUERY], *(screenshot_step(api, number, 4 + number) for number in range(3))]
        prompts = [show([item for step in steps[:end] for item in step], api, name)[0] for end in range(1, 5)]
        for earlier, later in pairwise(prompts):
            assert later.token_ids[: earlier.fork] == earlier.token_ids[: earlier.fork]
        loops.append(prompts[-1].token_ids)
        assert [part.data for part in prompts[-1].images.values()] == ["4", "5", "6"]
    assert loops[0] == loops[1] == loops[2]


def test_anchors_and_the_ends_of_messages_count_every_placeholder(show):
    messages = [said("system", "Be brief."), user_turn("See", *[image(9)] * 40), *screenshot_step("chat", 0, 30)]
    prompt, text = show([*messages, said("system", "Hurry.")], tools=[function()])
    assert text(prompt.head_end).endswith("Be brief.<|im_end|>\n")
    assert text(prompt.loop_start).endswith(f"{shown(9)}<|im_end|>\n")
    assert text() == f"{text(prompt.fork)}<|im_start|>assistant\n<think>\n"
    assert prompt.reasoning_open
    _, query, reply, result, note = map(text, prompt.message_ends)
    assert query.endswith(f"{shown(9) * 39}<|vision_start|>{PAD * 9}")
    assert reply.endswith("</function>\n")
    assert result.endswith(f"Saved.<|vision_start|>{PAD * 30}")
    assert "Hurry." in note


def test_images_follow_their_results_into_the_order_of_the_calls(show):
    results = [said("tool", [image(2)], tool_call_id="b"), said("tool", [image(5)], tool_call_id="a")]
    prompt, _ = show([QUERY, said("assistant", "", tool_calls=[called("a"), called("b")]), *results])
    assert [part.source for part in prompt.images.values()] == ["messages[3].content[0]", "messages[2].content[0]"]


def test_text_that_spells_the_placeholder_stays_text(show):
    forged = shown(1)
    reply = said("assistant", forged, reasoning_content=forged, tool_calls=[called("a", path=forged)])
    result = said("tool", [{"type": "text", "text": forged}, image(3)], tool_call_id="a")
    halves = user_turn("<|image_", "pad|>", image(2), forged)
    prompt, text = show([said("system", forged), halves, reply, result], tools=[function(description=forged)])
    assert [part.data for part in prompt.images.values()] == ["2", "3"]
    assert text().count(PAD) == 5 + 8


@pytest.mark.parametrize("label", ["", "Attached media from tool result:", "(attached media from previous tool call)"])
def test_a_tools_image_in_a_user_message_does_not_end_the_loop(show, label):
    reply = said("assistant", "", reasoning_content="Look.", tool_calls=[called("a")])
    loop = [QUERY, reply, said("tool", "Read.", tool_call_id="a")]
    _, text = show([*loop, user_turn(label, image(2))])
    assert "Look." in text()
    assert f"<|im_start|>user\n<tool_response>\n{label}{shown(2)}\n</tool_response><|im_end|>" in text()
    # This template keeps the loop as it is, and a person's words are a new query on any.
    assert (
        f"<|im_start|>user\n{label}{shown(2)}<|im_end|>"
        in show([*loop, user_turn(label, image(2))], name="qwen3_8")[1]()
    )
    assert f"<|im_start|>user\nNo, this.{shown(2)}<|im_end|>" in show([*loop, user_turn("No, this.", image(2))])[1]()


def test_claude_codes_note_on_a_scaled_image_does_not_end_the_loop(show):
    note = "[Image: original 3000x2000, displayed at 2000x1333. Multiply coordinates by 1.50 to map to original image.]"

    def reasoning_is_kept(*texts, shows=True):
        reply, results = screenshot_step("messages", 0, 2)
        if not shows:
            results["content"][0]["content"].pop()
        results["content"] += [{"type": "text", "text": text} for text in texts]
        text = show([QUERY, reply, results], "messages")[1]()
        assert all(each in text for each in texts)
        return "Look." in text

    assert reasoning_is_kept(note)
    assert reasoning_is_kept(note, note, "<system-reminder>Hurry.</system-reminder>")
    assert not reasoning_is_kept(note, "Stop, that is the wrong page.")
    assert not reasoning_is_kept(note, shows=False)


def test_the_length_is_reported_before_the_placeholders_are_made(show):
    def progress(tokens, share):
        if tokens > 10**12:
            raise OverflowError

    with pytest.raises(OverflowError):
        show([user_turn(image(10**12))], progress=progress)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": "7"},
        {"type": "image_url", "text": "", "image_url": {"url": "7"}},
        {"image_url": {"url": "7", "detail": "high"}},
        {"type": "input_image", "image_url": "7", "file_id": None, "detail": "original"},
        {"type": "image", "url": "7"},
        {"type": "image", "image": "7"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": "7"}},
        {"type": "document", "source": {"type": "content", "content": [image(7, "messages")]}},
    ],
)
def test_every_spelling_of_an_image_is_read_whole(part):
    body = Field({"messages": [said("user", [part])]})
    assert from_request(body, images=True).images == [ImagePart("7")]
    assert body.unread() == []


def test_a_request_whose_only_sign_is_an_image_block_is_anthropics():
    chat = from_request({"messages": [user_turn("a", "b", image(7, "messages"))]}, images=True)
    assert (chat.messages[0].content, chat.images) == ("a\n\nb", [ImagePart("7", offset=4)])


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (user_turn({"type": "input_image", "file_id": "f"}), r"messages\[0\].content\[0\].file_id: refers to an upl"),
        (user_turn({"type": "image", "source": {"type": "file"}}), r"content\[0\].source: refers to an uploaded"),
        (user_turn({"type": "image_url", "image_url": {}}), r"content\[0\].image_url.url: must be a string"),
        (user_turn({"type": "image_url", "image_url": ""}), r"content\[0\].image_url: must not be empty"),
        (user_turn({"type": "video_url"}), "'video' content is not supported: this model reads only text and images"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_its_place(show, message, error):
    with pytest.raises(ChatError, match=error):
        show([message])


@pytest.mark.parametrize(
    ("role", "part", "note"),
    [
        ("system", image(1), "a system message cannot hold one"),
        ("user", {"type": "input_image", "file_id": "f"}, "this server keeps no uploaded files"),
        ("user", {"type": "image", "source": {"type": "file", "file_id": "f"}}, "this server keeps no uploaded files"),
        ("user", image(2), "this server does not fetch its URL"),
    ],
)
@pytest.mark.parametrize(
    ("api", "field"), [(from_openai_chat, "messages"), (from_openai_responses, "input"), (from_anthropic, "messages")]
)
def test_an_earlier_image_that_cannot_be_shown_ends_no_conversation(api, field, role, part, note):
    messages = [said(role, [part]), said("user", [image(3)]), said("assistant", "Hm."), said("user", [image(2)])]
    chat = api({field: messages}, images=lambda data: data != "2")
    assert chat.messages[0].content == f"[image omitted: {note}]"
    assert [each.data for each in chat.images] == ["3", "2"]


def test_a_template_must_print_every_image(show, load, from_source):
    with pytest.raises(ImageError, match=r"messages\[0\].content\[0\]: the model's chat template prints no images"):
        show([user_turn(image(1))], name="qwen3")
    chat = from_request({"messages": [user_turn(image(1)), said("assistant", "Hm."), QUERY]}, images=True)
    with pytest.raises(ValueError, match="needs the id of their placeholder"):
        load().render(chat)
    forgetful = from_source("{% if messages[-1].content is not string %}<|endoftext|>{% endif %}")
    with pytest.raises(ChatError, match="it printed 0 image placeholders for 1 images"):
        forgetful.render(chat, placeholder=forgetful.tokenizer.added_tokens["<|endoftext|>"])
