"""The engine's gauges and totals under vLLM's names, for gateways, autoscalers and trainers. Read at each scrape.

Each has the meaning that it has in vLLM. The host tier and the store are what vLLM calls an external cache.
"""

import time
from collections.abc import Iterable, Iterator, Mapping

import attrs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebits_engine import Engine, Stats

from .engine_metrics import PAGE_TOKENS, kind_of_store, label_value
from .load import Load

_Family = type[GaugeMetricFamily] | type[CounterMetricFamily]


def vllm_labels(model: str) -> dict[str, str]:
    """There is one engine, however many ranks it has."""
    return {"model_name": label_value(model), "engine": "0"}


def kv_usage(stats: Stats) -> float:
    """Readers take a value near 1 for preemptions to come, and prime-rl then cancels episodes.

    So a hybrid's state slots do not count: they are all in use whenever the batch is full, and that only queues.
    """
    return (stats.pages_used - stats.pages_evictable) / stats.pages_total


@attrs.frozen(eq=False)
class VllmEngineCollector(Collector):
    engine: Engine
    load: Load
    labels: Mapping[str, str]

    def collect(self) -> Iterator[Metric]:
        stats = self.engine.stats()
        yield from self._load(stats)
        yield from self._tokens(stats)
        yield from self._settings(stats)
        if self.engine.options.speculate:
            yield self._counter("spec_decode_num_drafts", "Drafts that were verified", stats.drafts)
            yield self._counter("spec_decode_num_draft_tokens", "Their tokens", stats.draft_tokens)
            yield self._counter("spec_decode_num_accepted_tokens", "Those accepted", stats.draft_tokens_accepted)

    def _load(self, stats: Stats) -> Iterator[Metric]:
        yield self._gauge("num_requests_running", "Choices in the running batch", stats.running)
        yield self._gauge("num_requests_waiting", "Choices that have arrived and do not run", self.load.waiting(stats))
        usage = "The share of KV pages that cannot be evicted, from 0 to 1"
        yield self._gauge("kv_cache_usage_perc", usage, kv_usage(stats))
        yield self._gauge("gpu_cache_usage_perc", "The former name of vllm:kv_cache_usage_perc", kv_usage(stats))
        yield self._counter("num_preemptions", "Choices that were preempted and queued again", stats.preemptions)
        sleep = {"awake": not stats.paused, "weights_offloaded": 0, "discard_all": 0}
        yield self._split(GaugeMetricFamily, "engine_sleep_state", "A paused engine is not awake", "sleep_state", sleep)

    def _tokens(self, stats: Stats) -> Iterator[Metric]:
        options, prompt, reused = self.engine.options, stats.prompt_tokens, stats.reused
        local, external = reused["device"], reused["host"] + reused["storage"]
        queried = prompt if options.prefix_cache else 0
        missed = queried - local if options.store is not None or stats.tiers.host_capacity else 0
        yield self._counter("prompt_tokens", "Tokens of prompts, reused or not", prompt)
        yield self._counter("generation_tokens", "Tokens generated", stats.generated_tokens)
        yield self._counter("prefix_cache_queries", "Prompt tokens looked up on the device", queried)
        yield self._counter("prefix_cache_hits", "Prompt tokens reused from the device", local)
        yield self._counter("external_prefix_cache_queries", "Prompt tokens left to the host tier and store", missed)
        yield self._counter("external_prefix_cache_hits", "Prompt tokens reused from the host tier or store", external)
        yield self._counter("prompt_tokens_cached", "Prompt tokens reused from any tier", local + external)
        sources = {
            "local_compute": prompt - local - external,
            "local_cache_hit": local,
            "external_kv_transfer": external,
        }
        yield self._split(CounterMetricFamily, "prompt_tokens_by_source", "Tokens of prompts", "source", sources)
        tiers = {"device": local, "host": reused["host"], "disk": 0, "p2p": 0, "external_unspecified": 0}
        tiers["disk" if kind_of_store(options) == "folder" else "external_unspecified"] = reused["storage"]
        yield self._split(CounterMetricFamily, "prompt_tokens_cached_by_source", "Tokens reused", "source", tiers)

    def _settings(self, stats: Stats) -> Iterator[Metric]:
        """vLLM gives these two no `model_name`."""
        options, engine = self.engine.options, {"engine": self.labels["engine"]}
        cache = {
            "block_size": PAGE_TOKENS,
            "num_gpu_blocks": stats.pages_total,
            "kv_cache_size_tokens": stats.pages_total * PAGE_TOKENS,
            "enable_prefix_caching": options.prefix_cache,
        }
        yield _single(GaugeMetricFamily, "cache_config_info", "The size of the KV pool", 1, engine | cache)
        adapters = {
            "max_lora": options.max_loras,
            "running_lora_adapters": _listed(stats.running_adapters),
            "waiting_lora_adapters": _listed(stats.waiting_adapters),
        }
        meaning = "The adapters that running and waiting choices use. The value is the time of day"
        yield _single(GaugeMetricFamily, "lora_requests_info", meaning, time.time(), engine | adapters)

    def _gauge(self, name: str, meaning: str, value: float) -> Metric:
        return _single(GaugeMetricFamily, name, meaning, value, self.labels)

    def _counter(self, name: str, meaning: str, value: float) -> Metric:
        return _single(CounterMetricFamily, name, meaning, value, self.labels)

    def _split(self, family: _Family, name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
        metric = family(f"vllm:{name}", meaning, labels=[*self.labels, label])
        for part, value in values.items():
            metric.add_metric([*self.labels.values(), part], value)
        return metric


def _single(family: _Family, name: str, meaning: str, value: float, labels: Mapping[str, object]) -> Metric:
    metric = family(f"vllm:{name}", meaning, labels=list(labels))
    metric.add_metric(list(map(str, labels.values())), value)
    return metric


def _listed(adapters: Iterable[str]) -> str:
    """Gateways split the list at its commas, so a comma in a name must not make two adapters of one."""
    return ",".join(label_value(name).replace(",", "%2C") for name in adapters)
