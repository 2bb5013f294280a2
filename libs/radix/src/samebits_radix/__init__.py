"""A radix tree prefix cache for KV pages and snapshots of recurrent state."""

from ._audit import AuditError, require
from ._component import Component
from ._node import Node, common_prefix
from ._pages import Pages
from ._snapshots import Snapshots
from ._tree import Match, Tree

__all__ = ["AuditError", "Component", "Match", "Node", "Pages", "Snapshots", "Tree", "common_prefix", "require"]
