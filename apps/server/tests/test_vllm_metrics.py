"""The load routes and vLLM's metrics, against traffic whose numbers are known."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from samebits_server._observability import vllm_requests
from servers import send_raw, serve
from stepping import request, text
from trainer_traffic import APIS, COMPLETIONS, FLAGS, body_for, half_done, sample
from waiting import wait_until

MODEL = 'a "model",\\\n{}\udcff'
PAGES, SLOTS = 32, 4


class Scrape:
    """The metrics at one moment. Call it with a name after `vllm:` for the sum of the samples that have the labels."""

    def __init__(self, server):
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        self.samples = [each for family in families for each in family.samples]

    def __call__(self, name, **labels):
        found = [each for each in self.samples if each.name == f"vllm:{name}" and labels.items() <= each.labels.items()]
        assert found, name
        return sum(each.value for each in found)

    def labels(self, name):
        [only] = [each.labels for each in self.samples if each.name == name]
        return only


def load(server):
    """Running choices, waiting choices and open requests, on which the routes and the metrics must agree."""
    scrape, [loads] = Scrape(server), server.http.get("/v1/loads").json()["loads"]
    choices = scrape("num_requests_running"), scrape("num_requests_waiting")
    agreed = choices == (loads["num_running_reqs"], loads["num_waiting_reqs"])
    agreed &= server.http.get("/get_load").json() == {"load": sum(choices)}
    return agreed and (*choices, server.http.get("/load").json()["server_load"])


def wait_until_idle(server):
    wait_until(lambda: load(server) == (0, 0, 0))


@contextlib.contextmanager
def growth(server):
    """Yields a function for how much a metric has grown. Call it after the block."""
    wait_until_idle(server)
    scrapes = [Scrape(server)]
    yield lambda name, **labels: scrapes[1](name, **labels) - scrapes[0](name, **labels)
    wait_until_idle(server)
    scrapes.append(Scrape(server))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def small(random_model, store):
    flags = "--kv-tokens", PAGES * 16, "--max-running", SLOTS, "--store", store, "--prefetch-threshold", 16
    with serve(random_model, *FLAGS, *flags, "--served-model-name", MODEL, "--role", "prefill") as running:
        yield running


def complete(server, prompt, tokens, **fields):
    return server.post(COMPLETIONS, **body_for(COMPLETIONS, tokens, prompt=prompt, **fields))


def test_the_labels_are_vllms_and_a_name_stays_text(small):
    scrape, name = Scrape(small), MODEL.replace("\udcff", "\\udcff")
    for each in scrape.samples:
        if each.name.startswith("vllm:") and not each.name.endswith("_info"):
            assert (each.labels["model_name"], each.labels["engine"]) == (name, "0")
    pool = {"block_size": "16", "num_gpu_blocks": str(PAGES), "kv_cache_size_tokens": str(PAGES * 16)}
    assert scrape.labels("vllm:cache_config_info") == pool | {"engine": "0", "enable_prefix_caching": "True"}
    bounds = [each.labels["le"] for each in scrape.samples if each.name == "vllm:request_prompt_tokens_bucket"]
    assert bounds == ["1.0", "2.0", "5.0", "10.0", "20.0", "50.0", "100.0", "200.0", "500.0", "+Inf"]


def test_tokens_are_counted_by_their_source(small):
    prompt = text(1, 100)
    with growth(small) as grown:
        reports = [complete(small, prompt, 3)["cache_report"] for _ in range(2)]
        small.post("/flush_cache")
        reports.append(complete(small, prompt, 3)["cache_report"])
    assert [(each["reused"]["device"], each["reused"]["storage"]) for each in reports] == [(0, 0), (96, 0), (0, 96)]
    expected = {"prompt_tokens": 300, "generation_tokens": 9, "prompt_tokens_cached": 192}
    expected |= {"prefix_cache_queries": 300, "prefix_cache_hits": 96}
    expected |= {"external_prefix_cache_queries": 204, "external_prefix_cache_hits": 96}
    assert {name: grown(f"{name}_total") for name in expected} == expected
    sources = {"local_compute": 108, "local_cache_hit": 96, "external_kv_transfer": 96}
    assert {name: grown("prompt_tokens_by_source_total", source=name) for name in sources} == sources
    tiers = {"device": 96, "host": 0, "disk": 96, "external_unspecified": 0}
    assert {name: grown("prompt_tokens_cached_by_source_total", source=name) for name in tiers} == tiers
    assert (grown("request_prompt_tokens_sum"), grown("request_prefill_kv_computed_tokens_sum")) == (300, 108)


def test_each_choice_is_a_request_with_vllms_finish_reason(live):
    letter = live.service.tokenizer.encode("a")[0]
    with growth(live) as grown:
        complete(live, [text(2, 10), text(3, 20)], 5, n=3)
        complete(live, text(4, 10), 8000, allowed_token_ids=[letter], stop="aa")
        complete(live, text(5, 10), 9000, allowed_token_ids=[letter], stop_token_ids=[letter])
        live.http.post(COMPLETIONS, json={"prompt": "a", "allowed_token_ids": [letter], "guided_regex": "b"})
        live.http.post(COMPLETIONS, json={"prompt": "refused", "top_p": 2})
    reasons = {"length": 6, "stop": 2, "error": 1, "abort": 0}
    assert {name: grown("request_success_total", finished_reason=name) for name in reasons} == reasons
    assert grown("request_generation_tokens_sum") == 6 * 5 + 2 + 1
    assert grown("request_max_num_generation_tokens_sum") == 2 * 5 + 2 + 1
    assert (grown("request_params_n_count"), grown("request_params_n_sum")) == (5, 9)
    assert grown("request_params_max_tokens_sum") == 6 * 5 + 8000 + (8192 - 10)


def test_an_abort_is_counted_and_a_client_that_leaves_is_not(live):
    with growth(live) as grown, half_done(live, [lambda: sample(live, tokens=2000)]):
        with send_raw(live, COMPLETIONS, {"prompt": "a"}):
            wait_until(lambda: load(live) == (1, 1, 2))
        wait_until(lambda: load(live) == (1, 0, 1))
        assert Scrape(live)("engine_sleep_state", sleep_state="awake") == 0
        live.service.engine.pause("abort")
    assert grown("request_success_total") == grown("request_success_total", finished_reason="abort") == 1


def test_the_phases_are_timed_at_the_engine_and_add_up(live):
    """The reply is not streamed, so its tokens reach the event loop in batches."""
    engine = live.service.engine
    with growth(live) as grown, ThreadPoolExecutor() as threads:
        engine.pause()
        began, reply = time.monotonic(), threads.submit(complete, live, text(6, 50), 20)
        wait_until(lambda: engine.stats().waiting)
        queued = time.monotonic()
        wait_until(lambda: load(live) == (0, 1, 1))
        held = time.monotonic() - queued
        engine.resume()
        reply.result()
        whole = time.monotonic() - began
    queue, prefill, decode, inference = (
        grown(f"request_{phase}_time_seconds_sum") for phase in ("queue", "prefill", "decode", "inference")
    )
    first = grown("time_to_first_token_seconds_sum")
    assert held < queue < queue + prefill < first < first + decode <= grown("e2e_request_latency_seconds_sum") + 1e-9
    assert grown("e2e_request_latency_seconds_sum") < whole
    assert grown("inter_token_latency_seconds_count") == 19
    assert grown("inter_token_latency_seconds_sum") == pytest.approx(decode)
    assert grown("request_time_per_output_token_seconds_sum") == pytest.approx(decode / 19)
    assert inference == pytest.approx(prefill + decode)


def test_a_request_waits_from_its_first_byte_and_during_a_long_step(live):
    engine, stuck, go_on = live.service.engine, threading.Event(), threading.Event()
    wait_until_idle(live)
    with send_raw(live, f"{COMPLETIONS}/render", {"prompt": "a"}, withheld=1), contextlib.ExitStack() as stack:
        stack.enter_context(send_raw(live, COMPLETIONS, {"prompt": "a"}, withheld=1))
        wait_until(lambda: load(live) == (0, 1, 1))
        stack.callback(go_on.set)
        stack.callback(engine.submit([request([5], 1000)], lambda events: (stuck.set(), go_on.wait(60))).cancel)
        assert stuck.wait(60)
        stack.enter_context(send_raw(live, COMPLETIONS, {"prompt": "a", "n": 3}))
        wait_until(lambda: load(live) == (1, 4, 2))
        assert engine.stats().waiting == 0
    wait_until_idle(live)


def test_a_busy_server_reuses_its_histograms_for_a_while(live, monkeypatch):
    wait_until_idle(live)
    before = Scrape(live)
    monkeypatch.setattr(vllm_requests, "_REUSED_SECONDS", 3600)
    with send_raw(live, COMPLETIONS, {"prompt": "a"}, withheld=1):
        wait_until(lambda: load(live) == (0, 1, 1))
        sample(live)
        wait_until(lambda: load(live) == (0, 1, 1))
        names = "generation_tokens_total", "request_generation_tokens_sum"
        assert [Scrape(live)(name) - before(name) for name in names] == [6, 0]
        monkeypatch.setattr(vllm_requests, "_REUSED_SECONDS", 0.01)
        wait_until(lambda: [Scrape(live)(name) - before(name) for name in names] == [6, 6])


def test_usage_counts_neither_what_is_only_cached_nor_a_full_batch(small):
    def usage(*requests):
        """As of their first token."""
        stuck, go_on = threading.Event(), threading.Event()
        job = small.service.engine.submit(requests, lambda events: (stuck.set(), go_on.wait(60)))
        try:
            assert stuck.wait(60)
            scrape = Scrape(small)
        finally:
            job.cancel()
            go_on.set()
        wait_until_idle(small)
        assert scrape("gpu_cache_usage_perc") == scrape("kv_cache_usage_perc")
        return scrape("kv_cache_usage_perc")

    assert usage(request(text(7, 24 * 16 - 5), 5)) == 24 / PAGES
    wait_until(lambda: Scrape(small)("kv_cache_usage_perc") == 0)
    assert small.metric("pages_used") >= 23
    assert usage(*(request([token], 5) for token in range(SLOTS))) == SLOTS / PAGES


def test_preemptions_are_counted(small):
    with growth(small) as grown:
        complete(small, [text(seed, 200) for seed in (8, 9)], 70)
    assert grown("num_preemptions_total") > 0
    assert (grown("prompt_tokens_total"), grown("time_to_first_token_seconds_count")) == (400, 2)


def test_a_handoff_is_a_request_of_the_prefill_server(small):
    identity = small.http.get("/handoff").json()["identity"]
    with growth(small) as grown:
        small.post("/handoff", identity=identity, token_ids=text(10, 40))
    assert (grown("request_success_total", finished_reason="length"), grown("request_prompt_tokens_sum")) == (1, 40)


def test_adapters_are_listed_while_requests_use_them(live, adapters):
    def listed():
        labels = Scrape(live).labels("vllm:lora_requests_info")
        return labels["running_lora_adapters"], labels["waiting_lora_adapters"], labels["max_lora"]

    names = ['say "a,b"\n', "plain", "later"]
    for name in names:
        live.post("/v1/load_lora_adapter", lora_name=name, lora_path=adapters[0])
    calls = [lambda name=name: sample(live, tokens=2000, model=name) for name in names[:2]]
    with half_done(live, calls), send_raw(live, COMPLETIONS, {"prompt": "a", "model": "later"}):
        wait_until(lambda: listed() == ('plain,say "a%2Cb"\n', "later", "8"))
        live.service.engine.pause("abort")
    assert listed() == ("", "", "8")
    before = time.time()
    assert before <= Scrape(live)("lora_requests_info") <= time.time()


def test_the_tokens_of_a_draft_come_in_one_step(random_model):
    with serve(random_model, *FLAGS, "--speculate", "ngram") as server, growth(server) as grown:
        complete(server, [7] * 30, 40, allowed_token_ids=[7])
    drafts, tokens, accepted = (
        grown(f"spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 0 < drafts < accepted == tokens
    assert grown("inter_token_latency_seconds_count") == 39 - accepted
    assert grown("external_prefix_cache_queries_total") == 0


def test_an_unhealthy_replica_refuses_a_stream_with_its_status(live):
    with mock.patch.object(type(live.service.engine), "healthy", False):
        assert {live.http.post(api, json=body_for(api, stream=True)).status_code for api in APIS} == {503}
    wait_until_idle(live)


def test_a_replica_names_its_fingerprint_and_its_health(live, other_model):
    before = Scrape(live).labels("samebits_info")
    live.post("/update_weights_from_disk", model_path=str(other_model))
    fingerprint = live.service.engine.fingerprint
    assert Scrape(live).labels("samebits_info") == before | {"fingerprint": fingerprint} != before
    assert live.metric("healthy") == 1
    with mock.patch.object(type(live.service.engine), "healthy", False):
        assert live.metric("healthy") == 0
