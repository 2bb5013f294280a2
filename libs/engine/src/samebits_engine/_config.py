"""The engine's resolved configuration: the options, checked against the model, with the pool sizes filled in.

A size that was asked for is kept or refused, never adjusted. The other pools share a fraction of the free memory: half
for the KV cache, a quarter for cached snapshots and a quarter for the states of running requests. Speculative decoding
adds up to an eighth.
"""

import functools
import logging

import attrs

from samebits_chunking import Budget, Grid
from samebits_hicache import TierOptions

from ._api.options import EngineOptions
from ._backend import BackendInfo, PoolSizes

_log = logging.getLogger(__package__)

_MOST_SNAPSHOTS = 256
_MOST_KV_TOKENS = 2**20


@attrs.frozen(kw_only=True)
class EngineConfig:
    info: BackendInfo
    """As it was at the start. An update of the weights changes the fingerprint and the numerics, and nothing else."""
    options: EngineOptions
    budget: Budget
    pools: PoolSizes
    cached_snapshots: int
    """The snapshot pool holds these, and one rolling snapshot for each running request."""

    @property
    def grid(self) -> Grid:
        """The positions at which a prefix can be cached and a prefill split."""
        return self.budget.grid

    @property
    def max_model_len(self) -> int:
        return self.options.max_model_len or self.info.context

    @property
    def context_limit(self) -> int:
        return min(self.max_model_len, self.pools.pages * self.info.page_tokens)

    @functools.cached_property
    def async_scheduling(self) -> bool:
        return self.options.async_scheduling and self.info.asynchronous

    @property
    def tiered(self) -> bool:
        """Whether there is a tier below the device."""
        return self.options.store is not None or self.options.tiers.host_cache > 0

    @property
    def reuses(self) -> bool:
        """Whether any prefix can ever be reused."""
        return self.options.prefix_cache and (self.cached_snapshots > 0 or not self.info.snapshot_bytes)


def check_options(info: BackendInfo, options: EngineOptions) -> None:
    """Raises `ValueError` for options that cannot work with this back end, however much memory is free."""
    grid = _grid(info)
    for name in ("chunk_tokens", "paced_tokens", "kv_tokens"):
        if (tokens := getattr(options, name)) is not None and tokens < grid.step:
            raise ValueError(f"{name} is {tokens}, below the grid of {grid.step} tokens on which prompts are cut")
    if options.max_model_len is not None and options.max_model_len > info.context:
        raise ValueError(
            f"max_model_len is {options.max_model_len}, above the model's context of {info.context} tokens"
        )
    if options.fork_token is not None and options.fork_token >= info.vocabulary:
        raise ValueError(f"fork_token is {options.fork_token}, but the vocabulary has {info.vocabulary} tokens")
    if options.store is not None and not info.batch_invariant:
        raise ValueError("a store needs kernels whose bits do not depend on the batch: use attention 'triton'")
    if options.speculate and not (info.decode_equals_prefill and info.cut_grid == 1):
        raise ValueError(
            "speculate needs kernels whose bits are the same wherever a sequence is cut, and these are not"
        )


def resolve_config(info: BackendInfo, options: EngineOptions, free_bytes: int) -> EngineConfig:
    """Size the pools. Raises `ValueError` for options that cannot work, and warns of those that prevent reuse."""
    check_options(info, options)
    grid = _grid(info)
    spare_bytes = free_bytes - sum(_bytes(_sized(info, options, grid, spare_bytes=0)).values())
    config = _sized(info, options, grid, int(max(spare_bytes, 0) * info.memory_fraction))
    needed = _bytes(config)
    if sum(needed.values()) > free_bytes:
        parts = ", ".join(f"{size / 2**20:,.0f} MiB for {name}" for name, size in needed.items() if size)
        beside = " beside the host cache and the staging buffer" if config.tiered and options.device != "cuda" else ""
        raise ValueError(f"the pools need {parts}, but only {free_bytes / 2**20:,.0f} MiB of memory are free{beside}")
    _log_summary(config)
    return config


def _grid(info: BackendInfo) -> Grid:
    return Grid.common(info.page_tokens, info.cut_grid, info.snapshot_grid)


def _sized(info: BackendInfo, options: EngineOptions, grid: Grid, spare_bytes: int) -> EngineConfig:
    state_bytes = info.snapshot_bytes * info.state_copies
    states = spare_bytes // 4 // state_bytes if state_bytes else None
    running_bytes = 2 * state_bytes + info.running_extra_bytes
    affordable = spare_bytes // 4 // running_bytes if running_bytes else info.default_max_running
    running = options.max_running or max(1, min(affordable, info.default_max_running))
    cached = 0
    if states is not None and options.prefix_cache:
        cached = min(states, _MOST_SNAPSHOTS) if options.snapshots is None else options.snapshots

    kv_bytes = spare_bytes if states is None else spare_bytes // 2
    fitting = kv_bytes // max(info.page_bytes, 1) * info.page_tokens
    most_tokens = max(info.context, info.context_ranks * _MOST_KV_TOKENS)
    kv_tokens = options.kv_tokens or max(grid.step, min(fitting, most_tokens))
    drafts = min(running * options.most_drafts, options.chunk_tokens * info.stages)
    pools = PoolSizes(
        pages=kv_tokens // info.page_tokens,
        running=running,
        snapshots=cached + running if cached else 0,
        step_tokens=options.chunk_tokens,
        drafts=drafts if states is None else min(drafts, max(options.most_drafts, states // 2)),
        adapters=options.max_loras,
        adapter_rank=options.max_lora_rank,
    )
    paced = options.paced_tokens or info.paced_tokens
    budget = Budget(options.chunk_tokens, grid, paced and max(paced, grid.step))
    return EngineConfig(info=info, options=options, budget=budget, pools=pools, cached_snapshots=cached)


def _bytes(config: EngineConfig) -> dict[str, int]:
    pools, info = config.pools, config.info
    state_bytes = info.snapshot_bytes * info.state_copies
    return {
        "kv_tokens": pools.pages * info.page_bytes,
        "snapshots": config.cached_snapshots * state_bytes,
        "max_running": (pools.running + pools.snapshots - config.cached_snapshots) * state_bytes
        + pools.running * info.running_extra_bytes,
        "draft_tokens": pools.drafts * state_bytes,
    }


def _log_summary(config: EngineConfig) -> None:
    _log.info(
        "Pools of up to %.0f MiB: %d tokens of KV, %d snapshots, %d running requests",
        sum(_bytes(config).values()) / 2**20,
        config.pools.pages * config.info.page_tokens,
        config.cached_snapshots,
        config.pools.running,
    )
    if config.context_limit < config.max_model_len:
        _log.info("The KV pool lowers the context limit from %d to %d", config.max_model_len, config.context_limit)
    tiers = config.options.tiers
    for_the_host = TierOptions(host_cache=tiers.host_cache, write_policy=tiers.write_policy)
    if config.options.store is None and tiers != for_the_host:
        _log.warning("There is no store, so the settings for staging, write timeouts and prefetching have no effect")
    if not config.options.prefix_cache:
        _log.warning("The prefix cache is off: every prompt will be computed in full")
    elif not config.reuses:
        _log.warning("There is no room for a snapshot, so no prefix of this hybrid model can be reused")
    elif config.context_limit <= config.grid.step:
        _log.warning("A context of %d tokens is one grid step, so no prefix can be reused", config.context_limit)
