"""A prefix tree for KV and recurrent-state snapshots."""

from ._audit import AuditError
from ._component import Component
from ._node import Node, common_prefix
from ._pages import Pages
from ._snapshots import Snapshots
from ._tree import Match, Tree

__all__ = ["AuditError", "Component", "Match", "Node", "Pages", "Snapshots", "Tree", "common_prefix"]
