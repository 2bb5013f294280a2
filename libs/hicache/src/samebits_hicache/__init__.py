"""Verified host and storage tiers for KV and recurrent-state snapshots."""

from ._device import Copied, Copy, Device, Move
from ._fetch import Fetch, Restored
from ._keys import Block, Chain, Component, Schema
from ._ledger import Prefetch, TierStats, Write
from ._options import TierOptions
from ._store import Store, StoreError, StoreFullError
from ._tiers import Tiers
from ._urls import open_store
from ._writer import Receipt

__all__ = [
    "Block",
    "Chain",
    "Component",
    "Copied",
    "Copy",
    "Device",
    "Fetch",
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
