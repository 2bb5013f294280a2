"""Settings of the tiers. Sizes are in bytes and times in seconds."""

import math
from typing import Any, Literal

import attrs
from attrs.validators import ge, gt, in_, instance_of, lt, optional

_COUNT = [instance_of(int), ge(0)]
_AMOUNT: list[Any] = [instance_of((int, float)), gt(0), lt(math.inf)]


@attrs.frozen(kw_only=True)
class TierOptions:
    host_cache: int = attrs.field(default=0, validator=_COUNT)
    """One budget for the blocks of all components in the host tier."""
    staging: int | None = attrs.field(default=None, validator=optional(_COUNT))
    """For blocks on their way to and from the store, half for each. None is 512 MiB, or four of the largest block."""
    write_policy: Literal["through", "back"] = attrs.field(default="through", validator=in_(("through", "back")))
    """Whether a block is copied to the tiers below at once, or only when the tier above gives it up."""
    write_timeout: float = attrs.field(default=10.0, validator=_AMOUNT)
    """Nobody waits any longer for writes once one of them has taken this long."""
    prefetch_threshold: int = attrs.field(default=256, validator=_COUNT)
    """The store is asked only if at least this many tokens are in no other tier."""
    prefetch_rate: float = attrs.field(default=200.0, validator=_AMOUNT)
    """How often the store may be searched in a second."""
    prefetch_timeout: float = attrs.field(default=3.0, validator=_AMOUNT)
    """The deadline of a search or a read. Both timeouts grow by 1 s for each 32 MiB and each 1,000 keys."""
