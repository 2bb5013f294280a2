"""The engine's `Stats` as Prometheus metrics, read at each scrape."""

from collections.abc import Iterator, Mapping

import attrs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebits_engine import EngineOptions, Handoff, Stats

from .. import __version__
from .._generation.service import ModelService

PAGE_TOKENS = 16

_GAUGES = {
    "running": "Sequences in the running batch",
    "waiting": "Sequences waiting to be scheduled",
    "pages_total": "The size of the KV pool, in pages",
    "pages_used": "KV pages held by running requests or by the cache",
    "pages_evictable": "KV pages that only the cache holds",
    "snapshots_total": "The size of the snapshot pool",
    "snapshots_used": "Snapshot slots in use",
    "states_total": "Slots for the recurrent state of running sequences",
    "paused": "1 while the engine is paused, and otherwise 0",
    "adapters_loaded": "LoRA adapters that requests can name",
}
_COUNTERS = {
    "steps": "Steps of the engine",
    "failed_steps": "Steps that raised an error",
    "prompt_tokens": "Tokens of prompts, reused or not",
    "generated_tokens": "Tokens generated",
    "computed_tokens": "Tokens run through the model, in prefill or decode",
    "draft_tokens": "Draft tokens that were verified",
    "draft_tokens_accepted": "Draft tokens that were accepted",
    "preemptions": "Sequences that were preempted and queued again",
    "preempted_tokens": "Tokens computed again after a preemption",
    "prefill_cuts": "Times that a prefill was cut and continued in a later step",
    "shared_heads": "Times that a request waited for another to compute their shared prefix",
    "pages_evicted": "KV pages evicted from the cache",
    "snapshots_evicted": "Snapshots evicted from the cache",
    "snapshots_attempted": "Snapshots that were wanted",
    "snapshots_refused": "Snapshots that were wanted and found no slot",
    "weight_updates": "Updates that changed the weights",
    "weight_updates_refused": "Updates that were refused, and changed nothing",
    "restarts": "Choices that began again under new weights before they had reported anything",
    "adapter_swaps": "Times that an adapter was copied to the device",
    "encoded_images": "Images that the vision tower has encoded",
    "encoder_cache_hits": "Times that a prefill needed an image, and found it encoded",
}
_LABELLED_COUNTERS = {
    "reused": ("reused_tokens", "tier", "Prompt tokens reused"),
    "recomputed": ("recomputed_tokens", "reason", "Prompt tokens computed"),
    "finished": ("finished_choices", "reason", "Choices that the engine has finished"),
    "prefilled_twice": ("prefilled_twice_tokens", "cause", "Tokens prefilled although they had been computed before"),
}
_TIER_GAUGES = {
    "host_used": ("host_cache_used_bytes", "KV and snapshots in the host tier"),
    "host_capacity": ("host_cache_capacity_bytes", "The budget of the host tier"),
    "staging_used": ("staging_used_bytes", "Buffers of blocks being read from or written to the store"),
    "staging_capacity": ("staging_capacity_bytes", "The size of the staging area"),
    "store_used": ("store_used_bytes", "What the store holds"),
    "store_capacity": ("store_capacity_bytes", "The size of the store"),
    "unwritten_blocks": ("unwritten_blocks", "Blocks that have yet to be written to the store"),
}
_TIER_COUNTERS = {
    "host_evictions": ("host_cache_evicted_blocks", "Blocks evicted from the host tier"),
    "read_bytes": ("store_read_bytes", "Bytes read from the store and verified"),
    "written_bytes": ("store_written_bytes", "Bytes written to the store"),
    "lost_blocks": ("store_lost_blocks", "Blocks that left memory before they could be written to the store"),
}


@attrs.frozen
class EngineCollector(Collector):
    service: ModelService

    def collect(self) -> Iterator[Metric]:
        service, stats = self.service, self.service.engine.stats()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"samebits_{name.replace('_total', '_capacity')}", meaning, getattr(stats, name))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"samebits_{name}", meaning, getattr(stats, name))
        for field, (name, label, meaning) in _LABELLED_COUNTERS.items():
            yield _labelled(name, label, meaning, getattr(stats, field))
        yield GaugeMetricFamily(
            "samebits_adapters_running", "Adapters in the running batch", len(stats.running_adapters)
        )
        decoded = service.images.cache
        yield CounterMetricFamily("samebits_decoded_images", "Image files that have been decoded", decoded.misses)
        yield GaugeMetricFamily(
            "samebits_decoded_cache_used_bytes", "Files of known images that are kept", decoded.used
        )
        yield from _tier_metrics(stats)
        yield GaugeMetricFamily("samebits_healthy", "1 while /health answers 200", service.engine.healthy)
        yield _identity(service)


def label_value(name: str) -> str:
    """A name from the command line may hold bytes that are not UTF-8, and one of them would fail every scrape."""
    return name.encode(errors="backslashreplace").decode()


def kind_of_store(options: EngineOptions) -> str | None:
    if options.store is None:
        return None
    scheme, separator, _ = str(options.store).partition("://")
    return "redis" if separator and scheme.lower() != "file" else "folder"


def _identity(service: ModelService) -> Metric:
    labels = {
        "model_name": label_value(service.name),
        "version": __version__,
        "role": service.role or "",
        "fingerprint": service.engine.fingerprint,
        "render_fingerprint": service.render_fingerprint,
    }
    metric = GaugeMetricFamily("samebits_info", "Replicas with equal fingerprints give equal replies", labels=[*labels])
    metric.add_metric([*labels.values()], 1)
    return metric


def _tier_metrics(stats: Stats) -> Iterator[Metric]:
    """A size that is not known yet is left out."""
    for family, table in ((GaugeMetricFamily, _TIER_GAUGES), (CounterMetricFamily, _TIER_COUNTERS)):
        for field, (name, meaning) in table.items():
            if (value := getattr(stats.tiers, field)) is not None:
                yield family(f"samebits_{name}", meaning, value)
    failing = stats.tiers.store_error is not None
    yield GaugeMetricFamily("samebits_store_failing", "1 while the store is failing, and otherwise 0", failing)
    yield _labelled("prefetches", "outcome", "Lookups in the host and storage tiers", stats.tiers.prefetches)
    yield _labelled("store_writes", "outcome", "Blocks that were to be written to the store", stats.tiers.writes)
    local = dict(stats.handoffs)
    yield CounterMetricFamily("samebits_handoffs", "Prompts prefilled elsewhere", local.pop(Handoff.COMPLETE))
    yield _labelled("local_prefills", "reason", "Prompts that a decode server computed itself", local)


def _labelled(name: str, label: str, meaning: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"samebits_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
