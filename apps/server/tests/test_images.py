"""Images through a real server, on a tiny hybrid with a vision tower and random weights."""

import contextlib
import io
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import pytest
import transformers
from PIL import Image

from chat_models import called, function, said
from dictation import dictating
from image_traffic import CHAT, GREEDY, MAX_IMAGES, ask, last_cause, refusal
from pictures import data_url, image_part, picture, png, saved, user_turn
from samebits_server import cli
from samebits_server._images import reader
from scripted import call
from servers import serve
from vision_checkpoints import IMAGE_PAD, VISION_END, VISION_START
from vision_files import convert_language_model, convert_mmproj
from waiting import wait_until

ROUTES = {"chat": CHAT, "responses": "/v1/responses", "messages": "/v1/messages"}
LARGE = saved(Image.new("RGB", (2000, 2000)))  # It is scaled to 256 tokens.


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@contextlib.contextmanager
def decoding_nothing():
    with mock.patch.object(reader, "upright_rgb", side_effect=AssertionError):
        yield


class Processor(transformers.Qwen3VLProcessor):
    """Without its video processor, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None):
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids([self.image_token, self.video_token])
        self.vision_start_token, self.vision_end_token = "<|vision_start|>", "<|vision_end|>"
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


@pytest.mark.parametrize("numbered", [False, True])
def test_the_engine_gets_the_tokens_and_pixels_of_transformers(seeing, vision_model, numbered):
    files = [png(700, 450), saved(picture(9, 13, channels=4)), saved(picture(111, 50), "JPEG")]

    def chat(part):
        result = [{"type": "text", "text": " Saved.\n"}, part(files[2])]
        query = user_turn(part(files[0]), " beside ", part(files[1]), "? ")
        reply = said("assistant", "", reasoning_content="Look.", tool_calls=[called("a", path="a.png")])
        return [said("system", "Be brief."), query, reply, said("tool", result, tool_call_id="a")]

    tokenizer = transformers.AutoTokenizer.from_pretrained(vision_model)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(vision_model)
    theirs = Processor(images, tokenizer, tokenizer.chat_template).apply_chat_template(
        chat(lambda file: {"type": "image", "image": Image.open(io.BytesIO(file))}),
        tools=[function()],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        add_vision_id=numbered,
    )
    body = {"messages": chat(image_part), "tools": [function()], "chat_template_kwargs": {"add_vision_id": numbered}}
    with decoding_nothing():
        assert seeing.post("/tokenize", **body, cache_salt="unseen")["tokens"] == theirs["input_ids"][0].tolist()
    engine = seeing.service.engine
    with mock.patch.object(engine, "submit", wraps=engine.submit) as submit:
        seeing.post(CHAT, **body, max_tokens=1, cache_salt=uuid.uuid4().hex)
    [request] = submit.call_args.args[0]
    assert list(request.prompt) == theirs["input_ids"][0].tolist()
    ours = [Image.frombytes("RGB", (each.width, each.height), each.pixels) for each in request.images.values()]
    assert images(ours, do_resize=False, return_tensors="pt")["pixel_values"].equal(theirs["pixel_values"])


SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}}


def chat_step(server, history, screenshot):
    tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
    reply = server.openai.chat.completions.create(model="any", messages=history, tools=tools)
    message, usage = reply.choices[0].message, reply.usage
    history += [message, said("tool", [image_part(screenshot)], tool_call_id=message.tool_calls[0].id)]
    return usage.prompt_tokens, usage.completion_tokens, reply.cache_report


def attaching_chat_step(server, history, screenshot):
    """OpenAI itself takes no image in a tool message, so opencode adds a user message."""
    counts = chat_step(server, history, screenshot)
    history[-1]["content"] = "Image read successfully"
    history.append(user_turn("Attached media from tool result:", screenshot))
    return counts


def responses_step(server, history, screenshot):
    tools = [{"type": "function", "name": "look", "parameters": SCHEMA}]
    reply = server.openai.responses.create(model="any", input=history, tools=tools)
    output = [image_part(screenshot, "responses")]
    history += [*reply.output, {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": output}]
    return reply.usage.input_tokens, reply.usage.output_tokens, reply.cache_report


def messages_step(server, history, screenshot):
    request = {"model": "any", "messages": history, "tools": [{"name": "look", "input_schema": SCHEMA}]}
    counted = server.anthropic.messages.count_tokens(**request).input_tokens
    with server.anthropic.messages.stream(max_tokens=500, **request) as stream:
        [report] = [event.cache_report for event in stream if event.type == "message_delta"]
        reply = stream.get_final_message()
    content = user_turn("Saved.", screenshot, api="messages")["content"]
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": content}
    history += [said("assistant", reply.content), said("user", [result])]
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
    return counted, reply.usage.output_tokens, report


@pytest.mark.parametrize("step", [chat_step, attaching_chat_step, responses_step, messages_step])
def test_an_agent_with_screenshots_reuses_its_whole_prefix_and_encodes_each_once(seeing, step):
    seeing.post("/flush_cache")
    before = [seeing.metric(name) for name in ("encoded_images_total", "decoded_images_total")]
    history, steps = [said("user", "Find the button.")], []
    for number, page in enumerate([1, 2, 1, 3, 4]):  # The third screenshot is the first again.
        with dictating(seeing, f"Step {number}.\n</think>\n\n", call("look", page=page)):
            steps.append(step(seeing, history, png(210, 170, seed=[page, len(step.__name__)])))
    for (prompt, output, _), (_, _, report) in pairwise(steps):
        assert sum(report["reused"].values()) == (prompt + output - 1) // 16 * 16
        assert "divergence" not in report
    assert [(report.get("images"), report.get("encoded_images")) for *_, report in steps] == [
        (None, None),
        (1, 1),
        (2, 1),
        (3, 0),
        (4, 1),
    ]
    assert [seeing.metric(name) for name in ("encoded_images_total", "decoded_images_total")] == [n + 3 for n in before]


def test_a_known_image_is_decoded_again_only_for_the_tower(seeing):
    salt, before = uuid.uuid4().hex, seeing.metric("decoded_images_total")
    first = ask(seeing, png(), salt=salt)
    ask(seeing, "After other text: ", png(), salt=salt)
    assert seeing.metric("decoded_images_total") == before + 1
    seeing.service.engine.flush_cache()
    again = ask(seeing, png(), salt=salt)
    assert (again["choices"], again["cache_report"]["encoded_images"]) == (first["choices"], 1)
    assert seeing.metric("decoded_images_total") == before + 2


def test_another_image_is_a_divergence_and_never_a_hit(seeing, caplog):
    caplog.set_level("INFO")
    head, tail, salt = "Look at this. " * 5, "What is it? " * 5, uuid.uuid4().hex
    first, second = (ask(seeing, head, png(seed=seed), tail, salt=salt, return_token_ids=True) for seed in (1, 2))
    assert first["prompt_token_ids"] == second["prompt_token_ids"]
    assert first["choices"] != second["choices"]
    assert second["choices"] == ask(seeing, head, png(seed=2), tail, return_token_ids=True)["choices"]
    position, report = second["prompt_token_ids"].index(IMAGE_PAD), second["cache_report"]
    assert report["divergence"] == {
        "position": position,
        "end": position,
        "cause": "image",
        "field": "messages[0].content[1]",
    }
    assert sum(report["reused"].values()) <= position
    wait_until(lambda: f"images 1 (encoded 1), diverged at {position} (image in messages[0].content[1])" in caplog.text)
    # Another file with the same pixels is the same image.
    again = ask(seeing, head, saved(picture(seed=2), "WEBP", lossless=True), tail, salt=salt)["cache_report"]
    assert sum(again["reused"].values()) > position
    assert "divergence" not in again


def test_a_changed_screenshot_is_found_among_others(seeing):
    def turn(*seeds):
        messages = [said("user", "Compare them.")]
        for number, seed in enumerate(seeds):
            messages += [said("assistant", f"Next {number}."), user_turn(png(seed=seed))]
        return seeing.post(CHAT, messages=messages, max_tokens=1, cache_salt="changed", return_token_ids=True)

    turn(1, 2, 3)
    reply = turn(1, 9, 3, 4)
    starts = [index + 1 for index, token in enumerate(reply["prompt_token_ids"]) if token == VISION_START]
    divergence = reply["cache_report"]["divergence"]
    assert (divergence["position"], divergence["field"]) == (starts[1], "messages[4].content[0]")
    assert starts[2] < divergence["end"] < starts[3]


def test_a_reply_with_images_names_the_tower_in_its_fingerprint(seeing):
    plain, shown = ask(seeing, "Hello.")["system_fingerprint"], ask(seeing, png())["system_fingerprint"]
    assert plain == seeing.service.engine.fingerprint != shown
    events = seeing.events(CHAT, messages=[user_turn(png())], **GREEDY)
    assert {event["system_fingerprint"] for event in events} == {shown}


def test_truncation_drops_a_divided_image_whole(seeing):
    pieces = png(seed=1), "and", png(seed=2), "differ."
    whole = ask(seeing, *pieces, return_token_ids=True)["prompt_token_ids"]
    start, end = whole.index(IMAGE_PAD), whole.index(VISION_END)
    cuts = [
        ("left", len(whole) - start - 1, whole[end:], 1),
        ("left", len(whole) - start, whole[start:], 2),
        ("right", end - 1, whole[:start], None),
        ("right", end + 1, whole[: end + 1], 1),
    ]
    for side, count, kept, images in cuts:
        reply = ask(seeing, *pieces, return_token_ids=True, truncate_prompt_tokens=count, truncation_side=side)
        assert (reply["prompt_token_ids"], reply["cache_report"].get("images")) == (kept, images)


def test_generate_takes_image_data_with_one_placeholder_or_all(seeing):
    files = [png(seed=1), png(64, 128, seed=2)]
    chat = ask(seeing, files[0], "or", files[1], return_token_ids=True)
    ids, urls = chat["prompt_token_ids"], list(map(data_url, files))
    text = seeing.post("/detokenize", tokens=ids)["prompt"].replace("<|image_pad|>" * 8, "<|image_pad|>")
    text = text.replace("<|image_pad|>" * 6, "<|image_pad|>")
    settings = {"sampling_params": {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}, "return_logprob": True}
    assert (
        seeing.post("/generate", text=text, image_data=urls)["meta_info"]["weight_version"]
        == (seeing.http.get("/get_weight_version").json()["weight_version"])
    )
    seeing.service.live.set_version("seventh")
    replies = [
        seeing.post("/generate", text=text, image_data=urls, **settings),
        seeing.post("/generate", input_ids=ids, image_data=urls, **settings),
        seeing.post("/generate", text=["Hi", text], image_data=[None, urls], **settings)[1],
    ]
    for reply in replies:
        scores = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert scores == [entry["logprob"] for entry in chat["choices"][0]["logprobs"]["content"]]
        assert reply["meta_info"]["weight_version"] == "seventh"
    for images, error in ((urls[0], "but has more"), ([*urls, urls[0]], "but has 2 for 3")):
        assert error in refusal(seeing, route="/generate", text=text, image_data=images)["message"]


@pytest.mark.parametrize("api", ROUTES)
def test_a_damaged_image_is_refused_by_its_place(seeing, api):
    key = "input" if api == "responses" else "messages"
    body = {key: [user_turn("See", png(), png(seed=1)[:500], api=api)], "max_tokens": 1}
    response = seeing.http.post(ROUTES[api], json=body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{key}[0].content[2]: the image is a damaged PNG file")
    cause = last_cause(seeing)
    assert (cause["field"], cause["detail"]) == (f"{key}[0].content[2]", "the image is a damaged PNG file")


def test_limits_and_the_context_are_checked_before_decoding(seeing):
    with decoding_nothing():
        error = refusal(seeing, *[LARGE] * (MAX_IMAGES + 1))
        assert (error["param"], last_cause(seeing)["detail"]) == (
            f"messages[0].content[{MAX_IMAGES}]",
            error["message"],
        )
        assert error["message"] == "the number of images is 21, but the limit is 20; --limit-mm-per-prompt raises it"
        count = seeing.post("/tokenize", messages=[user_turn(*[LARGE] * 16)])["count"]
        assert refusal(seeing, *[LARGE] * 16)["message"].startswith(f"prompt is too long: {count} tokens > 4095")
        assert "--request-memory raises it" in refusal(seeing, saved(Image.new("1", (5000, 5000))))["message"]
    assert ask(seeing, *[LARGE] * 16, truncate_prompt_tokens=300)["cache_report"]["images"] == 1


def test_each_prompt_of_a_batch_has_its_own_limit(seeing, monkeypatch):
    prompts = {"text": ["<|image_pad|>"] * (MAX_IMAGES + 1), "sampling_params": {"max_new_tokens": 1}}
    assert len(seeing.post("/generate", image_data=data_url(png()), **prompts)) == MAX_IMAGES + 1
    monkeypatch.setattr(reader, "BATCH_IMAGES", 1)
    different = [data_url(png(seed=seed)) for seed in range(MAX_IMAGES + 1)]
    assert "different images" in refusal(seeing, route="/generate", image_data=different, **prompts)["message"]


def test_a_model_that_reads_no_images_says_why(server, vision_model, tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{{ messages[-1].content }}")
    with serve(vision_model, "--language-model-only") as blind, serve(vision_model, "--template", template) as plain:
        causes = {server: "no vision tower", blind: "--language-model-only", plain: "template prints no images"}
        for each, cause in causes.items():
            error = refusal(each, "See", png())
            assert (error["param"], cause in error["message"]) == ("messages[0].content[1]", True)
            assert cause in last_cause(each)["detail"]
        assert "--language-model-only" in refusal(blind, route="/generate", text="a", image_data="AA")["message"]


def test_a_gguf_file_reads_images_through_its_mmproj(seeing, vision_model, tmp_path):
    convert_mmproj(vision_model, tower := tmp_path / "tower.gguf")
    flags = "--mmproj", tower, "--image-min-tokens", 2, "--image-max-tokens", 256, "--encoder-cache", "1M"
    with serve(convert_language_model(vision_model, tmp_path / "model.gguf"), *flags) as gguf:
        ours, theirs = (ask(each, "See", png(), return_token_ids=True) for each in (gguf, seeing))
    assert ours["prompt_token_ids"] == theirs["prompt_token_ids"]
    assert ours["cache_report"]["encoded_images"] == 1


def test_no_shape_of_an_image_is_an_internal_error(seeing):
    for junk in (1, True, [], [[1]], {}, {"url": 1}, {"type": []}, "", "é", "data:", "http://", "http://[", "x:"):
        parts = [
            {"type": "image_url", "image_url": junk},
            {"type": "image", "source": junk},
            {"type": "image", "source": {"type": "base64", "data": junk, "media_type": junk}},
        ]
        for part in parts:
            assert refusal(seeing, part)["param"].startswith("messages[0].content[0]")
        if junk:
            refusal(seeing, route="/generate", text="<|image_pad|>", image_data=junk)


def test_a_handoff_carries_images_and_changes_no_bit(seeing, vision_model, store, host):
    flags = "--store", store, "--threads", 1, "--prefetch-threshold", 16
    with serve(vision_model, "--role", "prefill", *flags) as prefill:
        flags += "--role", "decode", "--prefill-url", prefill.url, "--prefill-threshold", 64
        flags += "--allowed-media-domains", "127.0.0.1"
        with serve(vision_model, *flags) as decode, serve(vision_model, *flags, "--image-max-tokens", 64) as smaller:
            chats = [("Look. " * 20, png(300, 200, seed), "and", png(seed=5), "Why? " * 9) for seed in (1, 2)]
            with ThreadPoolExecutor() as pool:
                replies = list(pool.map(lambda pieces: ask(decode, *pieces, salt="handoff"), chats))
            for pieces, reply in zip(chats, replies, strict=True):
                alone, report = ask(seeing, *pieces), reply["cache_report"]
                assert (report["handoff"], report["images"], report["encoded_images"]) == ("complete", 2, 0)
                assert (reply["choices"], reply["system_fingerprint"]) == (
                    alone["choices"],
                    alone["system_fingerprint"],
                )
            assert (prefill.metric("encoded_images_total"), decode.metric("encoded_images_total")) == (3, 0)

            # Two of these files exceed a client's body, and twelve would exceed a handoff's.
            session = [image_part(f"{host.url}/padded/{number % 2}") for number in range(12)]
            reply, alone = ask(decode, *session), ask(seeing, *[png(seed=0), png(seed=1)] * 6)
            assert (reply["cache_report"]["handoff"], reply["choices"]) == ("complete", alone["choices"])

            assert ask(smaller, *chats[0])["cache_report"]["handoff"] == "mismatch"
            assert ask(smaller, "Only text. " * 20)["cache_report"]["handoff"] == "complete"

            scaled = reader.scaled_pixels
            others = iter([scaled, lambda *arguments: scaled(*arguments)[::-1]])  # As another Pillow might.
            with mock.patch.object(reader, "scaled_pixels", lambda *arguments: next(others)(*arguments)):
                reply = ask(decode, *chats[0][:2])
            assert reply["cache_report"]["handoff"] == "mismatch"
            assert reply["choices"] == ask(seeing, *chats[0][:2])["choices"]


def test_the_audit_checks_images(seeing, capsys):
    assert cli.main(["verify", seeing.url, "--only", "images", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["checks"]["images"]["verdict"] == "passed"
