"""From options, a model and the free memory to the sizes of the pools.

Sizes that were asked for are kept or refused, never adjusted. The others share a part of the free memory: half for
KV, a quarter for cached snapshots and a quarter for the states of running requests. Drafts add up to an eighth.
"""

import logging

import attrs

from samebits_chunking import Budget, Grid
from samebits_hicache import TierOptions

from ._backend import Pools, Traits
from ._options import EngineOptions

_log = logging.getLogger(__package__)

_MOST_SNAPSHOTS = 256
_MOST_KV_TOKENS = 2**20


@attrs.frozen(kw_only=True)
class Layout:
    traits: Traits
    options: EngineOptions
    budget: Budget
    pools: Pools
    cached_snapshots: int
    """The snapshot pool holds these, and one rolling snapshot for each running request."""

    @property
    def grid(self) -> Grid:
        return self.budget.grid

    @property
    def context_limit(self) -> int:
        return min(self.traits.context, self.pools.pages * self.traits.page_tokens)

    @property
    def tiered(self) -> bool:
        """Whether there is a tier below the device."""
        return self.options.store is not None or self.options.tiers.host_cache > 0

    @property
    def reuses(self) -> bool:
        """Whether any prefix can ever be reused."""
        return self.options.prefix_cache and (self.cached_snapshots > 0 or not self.traits.snapshot_bytes)


def lay_out(traits: Traits, options: EngineOptions, free_bytes: int) -> Layout:
    """Size the pools. Raises `ValueError` for options that cannot work, and warns of those that prevent reuse."""
    grid = Grid.common(traits.page_tokens, traits.cut_grid, traits.snapshot_grid)
    for name in ("chunk_tokens", "paced_tokens", "kv_tokens"):
        if (tokens := getattr(options, name)) is not None and tokens < grid.step:
            raise ValueError(f"{name} is {tokens}, below the grid of {grid.step} tokens on which prompts are cut")
    if options.fork_token is not None and options.fork_token >= traits.vocabulary:
        raise ValueError(f"fork_token is {options.fork_token}, but the vocabulary has {traits.vocabulary} tokens")
    if options.store is not None and not traits.batch_invariant:
        raise ValueError("a store needs kernels whose bits do not depend on the batch: use attention 'triton'")
    if options.speculate and not (traits.decode_equals_prefill and traits.cut_grid == 1):
        raise ValueError(
            "speculate needs kernels whose bits are the same wherever a sequence is cut, and these are not"
        )

    spare_bytes = free_bytes - sum(_bytes(_sized(traits, options, grid, spare_bytes=0)).values())
    layout = _sized(traits, options, grid, int(max(spare_bytes, 0) * traits.memory_share))
    needed = _bytes(layout)
    if sum(needed.values()) > free_bytes:
        parts = ", ".join(f"{size / 2**20:,.0f} MiB for {name}" for name, size in needed.items() if size)
        raise ValueError(f"the pools need {parts}, but only {free_bytes / 2**20:,.0f} MiB of memory are free")
    _announce(layout)
    return layout


def _sized(traits: Traits, options: EngineOptions, grid: Grid, spare_bytes: int) -> Layout:
    states = spare_bytes // 4 // traits.snapshot_bytes if traits.snapshot_bytes else None
    running_bytes = 2 * traits.snapshot_bytes + traits.running_extra_bytes
    affordable = spare_bytes // 4 // running_bytes if running_bytes else traits.most_running
    running = options.max_running or max(1, min(affordable, traits.most_running))
    cached = 0
    if states is not None and options.prefix_cache:
        cached = min(states, _MOST_SNAPSHOTS) if options.snapshots is None else options.snapshots

    kv_bytes = spare_bytes if states is None else spare_bytes // 2
    fitting = kv_bytes // max(traits.page_bytes, 1) * traits.page_tokens
    kv_tokens = options.kv_tokens or max(grid.step, min(fitting, max(traits.context, _MOST_KV_TOKENS)))
    drafts = min(running * options.most_drafts, options.chunk_tokens * traits.stages)
    pools = Pools(
        pages=kv_tokens // traits.page_tokens,
        running=running,
        snapshots=cached + running if cached else 0,
        step_tokens=options.chunk_tokens,
        drafts=drafts if states is None else min(drafts, max(options.most_drafts, states // 2)),
    )
    paced = options.paced_tokens or traits.paced_tokens
    budget = Budget(options.chunk_tokens, grid, paced and max(paced, grid.step))
    return Layout(traits=traits, options=options, budget=budget, pools=pools, cached_snapshots=cached)


def _bytes(layout: Layout) -> dict[str, int]:
    pools, traits = layout.pools, layout.traits
    return {
        "kv_tokens": pools.pages * traits.page_bytes,
        "snapshots": layout.cached_snapshots * traits.snapshot_bytes,
        "max_running": (pools.running + pools.snapshots - layout.cached_snapshots) * traits.snapshot_bytes
        + pools.running * traits.running_extra_bytes,
        "draft_tokens": pools.drafts * traits.snapshot_bytes,
    }


def _announce(layout: Layout) -> None:
    _log.info(
        "Pools of up to %.0f MiB: %d tokens of KV, %d snapshots, %d running requests",
        sum(_bytes(layout).values()) / 2**20,
        layout.pools.pages * layout.traits.page_tokens,
        layout.cached_snapshots,
        layout.pools.running,
    )
    if layout.context_limit < layout.traits.context:
        _log.info("The KV pool lowers the context limit from %d to %d", layout.traits.context, layout.context_limit)
    tiers = layout.options.tiers
    for_the_host = TierOptions(host_cache=tiers.host_cache, write_policy=tiers.write_policy)
    if layout.options.store is None and tiers != for_the_host:
        _log.warning("There is no store, so the settings for staging, write timeouts and prefetching have no effect")
    if not layout.options.prefix_cache:
        _log.warning("The prefix cache is off: every prompt will be computed in full")
    elif not layout.reuses:
        _log.warning("There is no room for a snapshot, so no prefix of this hybrid model can be reused")
    elif layout.context_limit <= layout.grid.step:
        _log.warning("A context of %d tokens is one grid step, so no prefix can be reused", layout.context_limit)
