"""Settings of the tiers. Sizes are in bytes and times in seconds."""

import math
from typing import Any, Literal

import attrs
from attrs.validators import ge, gt, in_, instance_of, lt, optional

from ._format import HEADER_BYTES

_DEFAULT_STAGING = 512 * 2**20
_COUNT = [instance_of(int), ge(0)]
_AMOUNT: list[Any] = [instance_of((int, float)), gt(0), lt(math.inf)]


@attrs.frozen(kw_only=True)
class TierOptions:
    host_cache: int = attrs.field(default=0, validator=_COUNT)
    """One budget for the blocks of all components in the host tier."""
    staging: int | None = attrs.field(default=None, validator=optional(_COUNT))
    """The buffer for blocks in transit, half for reads and half for writes. None: 512 MiB, or four largest blocks."""
    write_policy: Literal["through", "back"] = attrs.field(default="through", validator=in_(("through", "back")))
    """Write-through copies a block to the lower tiers at once; write-back, when the tier above evicts it."""
    write_timeout: float = attrs.field(default=10.0, validator=_AMOUNT)
    """Once a write has taken this long, all waits for writes time out."""
    prefetch_threshold: int = attrs.field(default=256, validator=_COUNT)
    """The store is asked only if at least this many tokens are in no other tier."""
    prefetch_rate: float = attrs.field(default=200.0, validator=_AMOUNT)
    """The most lookups in the store per second."""
    prefetch_timeout: float = attrs.field(default=3.0, validator=_AMOUNT)
    """The deadline of a search or a read. Both timeouts grow by 1 s for each 32 MiB and each 1,000 keys."""

    def staging_bytes(self, largest_component: int) -> int:
        """`staging`, or its default for blocks whose payloads have at most that many bytes."""
        if self.staging is not None:
            return self.staging
        return max(_DEFAULT_STAGING, 4 * (HEADER_BYTES + largest_component))
