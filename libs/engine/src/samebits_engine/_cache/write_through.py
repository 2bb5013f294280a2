"""Tells the lower tiers (the host cache and the store) what the prefix cache holds.

Every page and snapshot is offered to them when it enters the radix tree, and withdrawn before its slot is freed. They
can copy from the device at any time in between, so no transfer holds a lock on the tree. Without a lower tier nothing
is hashed.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from samebits_hicache import Chain, Component, Device, Move, Schema, Tiers, open_store

from .._backend import KV, SNAPSHOT
from .._config import EngineConfig
from .image_keys import without_image_ids
from .namespace import Namespace

Tokens = Callable[[int, int], Sequence[int]]
"""Gives a sequence's tokens from one position to another."""

_WARM_PAGES = 1024
_WARM_BYTES = 128 * 2**20


def open_tiers(device: Device, config: EngineConfig) -> Tiers:
    """Raises `ValueError` for a store or a budget that cannot be used."""
    info, options = config.info, config.options
    if not info.page_bytes and (options.store is not None or options.tiers.host_cache):
        raise ValueError("a store or a host cache needs a model with an attention layer")
    sizes = [(KV, info.page_bytes), (SNAPSHOT, info.snapshot_bytes)]
    components = [Component(name, size, cumulative=name == KV) for name, size in sizes if size]
    schema = Schema(info.state_format, info.page_tokens, components, config.grid.step)
    store = options.store
    if isinstance(store, str | os.PathLike):
        store = open_store(store, options.store_size)
        _warm_first_slots(device, config)
    return Tiers(schema, device, store, options.tiers)


def _warm_first_slots(device: Device, config: EngineConfig) -> None:
    """Touch the first slots of the pools, in which the first hit after a restart lands.

    Memory becomes resident when it is first written, which in a virtual machine takes longer than reading a disk.
    """
    info = config.info
    pages = min(config.pools.pages, _WARM_PAGES, _WARM_BYTES // info.page_bytes)
    zeros = device.host_buffer(max(info.page_bytes, info.snapshot_bytes))
    zeros[:] = bytes(len(zeros))
    moves = [Move(KV, page, zeros[: info.page_bytes]) for page in range(pages)]
    if config.pools.snapshots:
        moves.append(Move(SNAPSHOT, 0, zeros[: info.snapshot_bytes]))
    device.copy_in(moves).wait()


class WriteThrough:
    """Offers one sequence's pages and snapshots to the lower tiers."""

    def __init__(self, tiers: Tiers, namespace: Namespace, image_keys: Mapping[int, str]) -> None:
        """For base weights, the block keys are those of an engine that was started on them."""
        self._tiers, self._has_images = tiers, bool(image_keys)
        schema = attrs.evolve(tiers.schema, fingerprint=namespace.weights)
        self._chain = Chain(schema, salt=namespace.salt, extra_keys=image_keys)
        self._offered_snapshots: set[int] = set()

    def chain(self, tokens: Tokens, stop: int) -> Chain:
        """The hash chain of its block keys, up to `stop` at least."""
        if stop > len(self._chain):
            more = tokens(len(self._chain), stop)
            self._chain.extend(without_image_ids(more) if self._has_images else more)
        return self._chain

    def offer_pages(self, tokens: Tokens, start: int, stop: int, pages: Sequence[int], *, restored: bool) -> None:
        """`pages` lists the tree's pages from position 0."""
        size = self._tiers.schema.block_tokens
        blocks = self.chain(tokens, stop).path(start, stop)
        self._tiers.offer(blocks, pages[start // size : stop // size], restored=restored)

    def offer_snapshot(self, tokens: Tokens, position: int, slot: int, *, restored: bool) -> None:
        self._offered_snapshots.add(position)
        self._tiers.offer(self.chain(tokens, position).state(position), [slot], restored=restored)

    def keep(self, tokens: Tokens, stop: int, snapshots: Iterable[int]) -> None:
        """Mark the pages up to `stop`, the snapshots at these positions and those it offered, as recently used."""
        chain = self.chain(tokens, stop)
        positions = self._offered_snapshots.union(snapshots)
        states = [block for position in positions if 0 < position <= stop for block in chain.state(position)]
        self._tiers.keep(sorted(chain.path(0, stop) + states, key=lambda block: block.position))
