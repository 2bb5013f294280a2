"""Chunked prefill: chunk boundaries, each step's token budget, and the positions of state snapshots."""

from ._anchors import Anchor, fork_before, place_anchors, rolling_anchor
from ._budget import Budget, Shares
from ._grid import Grid

__all__ = ["Anchor", "Budget", "Grid", "Shares", "fork_before", "place_anchors", "rolling_anchor"]
