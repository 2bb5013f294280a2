"""Hierarchical KV cache offloading: host and storage tiers for KV pages and snapshots, verified on read."""

from ._backends.store import Store, StoreError, StoreFullError
from ._backends.urls import open_store
from ._device import Copied, Copy, Device, Move
from ._format import HEADER_BYTES
from ._keys import Block, Chain, Component, Schema
from ._loose_blocks import Lookup
from ._options import TierOptions
from ._prefetch import Fetch, Restored
from ._stats import Prefetch, TierStats, Write
from ._storage_writer import Receipt
from ._tiers import Tiers

__all__ = [
    "HEADER_BYTES",
    "Block",
    "Chain",
    "Component",
    "Copied",
    "Copy",
    "Device",
    "Fetch",
    "Lookup",
    "Move",
    "Prefetch",
    "Receipt",
    "Restored",
    "Schema",
    "Store",
    "StoreError",
    "StoreFullError",
    "TierOptions",
    "TierStats",
    "Tiers",
    "Write",
    "open_store",
]
