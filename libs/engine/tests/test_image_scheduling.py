"""Images in the scheduler and the cache, on the back end that hashes its inputs."""

import re
import threading
from concurrent.futures import Future

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from fake_backend import VISION, FakeBackend, fake_image
from samebits_engine import ErrorKind, FinishReason, Image, RequestError, TierOptions, VisionInfo
from samebits_engine._api.images import most_tokens
from samebits_engine._cache import image_keys
from stepping import Stepper, account, bits, request, text
from tier_rig import MemoryStore
from waiting import wait_until

PAD = VISION["vision"].image_token
CAT, DOG, ICON, POSTER = fake_image(1, 8, 5), fake_image(2, 8, 5), fake_image(3, 2, 2), fake_image(4, 20, 20)


def stepper(**options):
    return Stepper(FakeBackend(**VISION), **{"chunk_tokens": 64, "tiers": TierOptions(prefetch_threshold=0)} | options)


def asking(*parts, max_tokens=4, **fields):
    prompt, images = [], {}
    for part in parts:
        if isinstance(part, Image):
            images[len(prompt)] = part
        prompt += [PAD] * (part.width * part.height) if isinstance(part, Image) else part
    return request(prompt, max_tokens, images=images, **fields)


def cold(*requests):
    return [bits(stepper(prefix_cache=False, encoder_cache=0).run(each))[0] for each in requests]


def encoded(completions):
    return [each.cache_report.encoded_images for each in completions]


@pytest.mark.parametrize("tier", ["device", "host", "storage"])
@pytest.mark.parametrize("before", [31, 32, 33, 47])
def test_one_image_is_never_taken_for_another(tier, before):
    """Even if only its first token lies in a cached page, or only its shape differs, or it is mere placeholders."""
    host = TierOptions(host_cache=2**20, prefetch_threshold=0)
    options = {"device": {}, "host": {"tiers": host, "kv_tokens": 128}, "storage": {"store": MemoryStore()}}[tier]
    engine, shown = stepper(**options), [CAT, DOG, fake_image(1, 5, 8), [PAD] * 40]
    requests = [asking(text(1, before), each, text(2, 9), anchors=[32, 48, 64]) for each in shown]
    for repeat in range(2):
        completions = []
        for each in requests:
            engine = stepper(**options) if tier == "storage" else engine
            completions.append(engine.one(each))
            if tier == "storage":
                engine.scheduler.close()
        assert bits(completions) == cold(*requests)
        assert encoded(completions) == ([0, 0, 0, 0] if repeat else [1, 1, 1, 0])
        reused = [each.cache_report.cached_tokens for each in completions]
        assert min(reused) >= 64 if repeat else max(reused) <= before
    assert all(each.cache_report.reused[tier] for each in completions)
    assert len({each.tokens for each in completions}) == len(shown)


def test_an_image_whose_id_was_forgotten_is_a_miss(monkeypatch):
    monkeypatch.setattr(image_keys, "_REMEMBERED_IMAGES", 1)
    engine, requests = stepper(), [asking(each, text(2, 9)) for each in (CAT, DOG, CAT)]
    completions = [engine.one(each) for each in requests]
    assert [each.cache_report.cached_tokens for each in completions] == [0, 0, 0]
    assert bits(completions) == cold(*requests)


def test_text_has_the_same_fingerprint_and_stored_keys_with_a_tower_and_without():
    stores, completions = [MemoryStore(), MemoryStore()], []
    for store, traits in zip(stores, ({}, VISION), strict=True):
        engine = Stepper(FakeBackend(**traits), store=store)
        completions.append(engine.one(request([*text(1, 40), PAD, PAD, *text(2, 20)])))
        engine.scheduler.close()
    assert completions[0] == completions[1]
    assert completions[0].fingerprint == completions[1].fingerprint != stepper().one(asking(CAT)).fingerprint
    assert stores[0].values == stores[1].values != {}


def test_an_agents_screenshots_are_each_encoded_once_even_with_no_encoder_cache():
    engine, parts = stepper(encoder_cache=0), [text(1, 50)]
    for turn in range(4):
        parts += [text(turn, 7), fake_image(turn, 6, 5), text(turn, 3)]
        completion = engine.one(asked := asking(*parts, max_tokens=20))
        assert (completion.cache_report.images, completion.cache_report.encoded_images) == (turn + 1, 1)
        assert account(completion).keys() <= {"device", "alignment", "new"}
        assert bits([completion]) == cold(asked)
        parts.append(completion.token_ids)


def test_an_image_after_other_text_comes_from_the_encoder_cache_if_the_salt_is_the_same():
    engine = stepper()
    requests = [asking(text(n, 20), CAT, CAT, cache_salt=salt) for n, salt in enumerate(["", "", "other"])]
    completions = [engine.one(each) for each in requests]
    assert (encoded(completions), engine.stats.encoded_images, engine.stats.encoder_cache_hits) == ([1, 0, 1], 2, 1)
    assert bits(completions) == cold(*requests)
    engine.flush()
    assert encoded(engine.run(requests[0])) == [1]


def test_the_encoder_cache_evicts_the_least_recently_used():
    engine, third = stepper(prefix_cache=False, encoder_cache=2 * 8 * 40), fake_image(9, 8, 5)
    completions = [engine.one(asking(each)) for each in (CAT, DOG, CAT, third, CAT, DOG, POSTER, DOG)]
    assert encoded(completions) == [1, 1, 0, 1, 0, 1, 1, 0]


def test_requests_that_arrive_together_share_an_encoding():
    engine, requests = stepper(encoder_cache=0), [asking(text(n, 5), POSTER) for n in range(3)]
    assert sum(encoded(engine.run(*requests))) == engine.stats.encoded_images == 1


def test_a_stream_gets_a_token_at_every_step_of_an_encoding():
    engine = stepper(paced_tokens=32)
    stream = engine.submit(request(text(1, 5), 500))
    engine.step()
    engine.submit(asking(POSTER))
    steps = 0
    while not engine.stats.encoded_images:
        engine.step()
        assert len(stream.choices[0].output) == 1 + (steps := steps + 1)
    assert steps == 2 * 400 // 16


def test_small_images_neither_wait_for_a_large_one_nor_starve_it():
    engine = stepper(chunk_tokens=16)
    large = engine.submit(asking(POSTER))
    engine.step(2)
    small = engine.submit(asking(ICON))
    engine.step(8)
    assert (small.finished, engine.stats.encoded_images) == (True, 1)
    for shade in range(10, 200):
        engine.submit(asking(fake_image(shade, 2, 2), max_tokens=1))
        engine.step()
    assert large.finished


def test_a_cancelled_encoding_is_dropped_unless_another_request_needs_it():
    engine = stepper()
    first, second = (engine.submit(asking(text(n, 3), POSTER)) for n in range(2))
    engine.step(2)
    engine.cancel(first)
    assert engine.backend.encodings
    engine.cancel(second)
    assert not engine.backend.encodings


def test_an_encoding_outlasts_a_preemption():
    engine = stepper(max_running=1)
    ticket = engine.submit(asked := asking(POSTER, priority=1))
    engine.step(3)
    engine.submit(request(text(1, 5)))
    engine.step()
    ((_, work_left, _),) = engine.backend.encodings.values()
    assert (engine.stats.preemptions, work_left) == (1, 800 - 4 * 64)
    engine.drain()
    assert bits(ticket.completions) == cold(asked)


def test_a_failed_encoding_ends_only_the_requests_that_need_it():
    def fail(image):
        if image == DOG:
            raise MemoryError("no room")

    engine, requests = stepper(), [asking(text(1, 40), DOG), asking(CAT), request(text(2, 9))]
    engine.backend.before_encoding = fail
    failed, *others = engine.run(*requests)
    assert (failed.error_kind, failed.error) == (ErrorKind.STEP_FAILED, "the step failed: MemoryError: no room")
    assert bits(others) == cold(*requests[1:])


def test_pixels_are_loaded_only_for_the_tower_and_hold_up_no_stream():
    engine, gate, loads = stepper(), threading.Event(), []
    light = [each.without_pixels(lambda own=each: loads.append(gate.wait(30)) or own.pixels) for each in (CAT, DOG)]
    ticket = engine.submit(*(asking(each) for each in light))
    engine.submit(request(text(1, 5), 3))
    engine.step(5)
    assert (engine.stats.generated_tokens, engine.control.busy, engine.control.runnable) == (3, True, False)
    gate.set()
    wait_until(lambda: engine.step() or ticket.finished)
    assert bits(ticket.completions) == cold(asking(CAT), asking(DOG))
    assert (encoded(engine.run(asking(text(2, 9), *light))), loads) == ([0], [True, True])


@pytest.mark.parametrize(("load", "cause"), [(lambda: DOG.pixels, "are not those"), (lambda: 1 / 0, "by zero")])
def test_pixels_that_are_lost_or_other_fail_their_request(load, cause):
    engine = stepper()
    ticket = engine.submit(asking(CAT.without_pixels(load)))
    wait_until(lambda: engine.step() or ticket.finished)
    assert cause in ticket.completions[0].error
    assert bits(engine.run(asking(CAT))) == cold(asking(CAT))


def test_a_new_tower_starts_an_encoding_again_and_reuses_only_the_text():
    engine, seen = stepper(), asking(text(1, 40), CAT, text(2, 9), anchors=[32])
    old = engine.one(seen)
    ticket = engine.submit(large := asking(POSTER))
    engine.step(2)
    engine.update("tower 2")
    new = engine.one(seen)
    assert (new.cache_report.cached_tokens, encoded([new])) == (32, [1])
    assert old.fingerprint != new.fingerprint
    fresh = stepper()
    fresh.update("tower 2")
    assert bits([new, *ticket.completions]) == bits(fresh.run(seen, large)) != bits([old, *ticket.completions])


def test_a_handoff_whose_cut_lies_in_an_image_encodes_nothing_on_the_side_that_decodes():
    store = MemoryStore()
    engine, prefiller = stepper(store=store), stepper(store=store)

    def prefill(asked):
        ticket = prefiller.submit(asked)
        prefiller.drain()
        (answer := Future()).set_result(ticket.events[-1].published)
        return answer

    engine.scheduler.prefetcher.use_prefiller(prefill, 16)
    completion = engine.one(asked := asking(text(1, 20), CAT, text(2, 3), DOG, text(3, 5), fork=105))
    report = completion.cache_report
    assert (report.handoff, report.cached_tokens, report.encoded_images) == ("complete", 96, 0)
    assert prefiller.stats.encoded_images == 2
    assert bits([completion]) == cold(asked)


def test_the_engine_sleeps_while_it_only_waits_for_stored_embeddings():
    store = MemoryStore()
    engine = stepper(store=store, tiers=TierOptions())
    store.open.clear()
    ticket = engine.submit(asking(CAT))
    engine.step()
    assert (engine.control.busy, engine.control.runnable) == (True, False)
    store.open.set()
    engine.drain()
    assert ticket.completions[0].finish_reason is FinishReason.LENGTH


@pytest.mark.parametrize(
    ("prompt", "images", "message"),
    [
        ([PAD] * 3, {0: ICON}, "the image at position 0 needs token 4 there 4 times"),
        ([PAD, PAD, 9, PAD, PAD], {0: ICON}, "needs token 4 there 4 times"),
        ([PAD] * 8, {2**70: ICON}, "needs token 4"),
        ([PAD] * 8, {3: ICON, 0: ICON}, "position 3 overlaps the one before it, which ends at 4"),
        ([PAD] * 900, {0: fake_image(0, 30, 30)}, "is 30 x 30, but"),
        ([PAD] * 4, {0: b"pixels"}, "images[0] must be an Image"),
        ([PAD] * 4, [ICON], "images must be a Mapping"),
    ],
)
def test_images_that_do_not_fit_the_prompt_are_refused(prompt, images, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        stepper().submit(request(prompt, images=images))


def test_images_are_refused_with_a_cause():
    for options, cause in (({}, "no vision tower is loaded"), ({"language_model_only": True}, "language_model_only")):
        with pytest.raises(RequestError, match=cause):
            Stepper(FakeBackend(), **options).submit(asking(ICON))
    coarse = VISION | {"vision": attrs.evolve(VISION["vision"], token_pixels=2)}
    with pytest.raises(RequestError, match="is 8 x 5, but its sides must be multiples of 2"):
        Stepper(FakeBackend(**coarse)).submit(asking(CAT))
    with pytest.raises(RequestError, match="of 2 x 2 has 12 bytes, not 4"):
        Image(b"grey", 2, 2)


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 5000), st.integers(0, 3) | st.integers(0, 20_000))
def test_sizes_are_those_of_transformers_and_are_never_refused(width, height, least, more):
    limits = {"min_pixels": least * 1024, "max_pixels": (least + more) * 1024}
    vision = VisionInfo(image_token=0, token_pixels=32, fingerprint="", **limits)
    if max(width, height) > 200 * min(width, height):
        with pytest.raises(RequestError, match="at most 200 times"):
            vision.size_for(width, height)
        return
    new_width, new_height = vision.size_for(width, height)
    assert (new_height, new_width) == smart_resize(height, width, 32, **limits)
    assert new_width * new_height // 1024 <= most_tokens(vision)


def test_the_stored_key_of_an_image_never_changes():
    key = image_keys.image_key(Image(b"rgb", 1, 1), VISION["vision"], "pepper")
    assert key == "172b29c4cd04a4addc11d1883c713aef752c0eb8ba3e1d90b65db02796e4db85"
