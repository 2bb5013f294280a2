"""Settings of an engine."""

import os

import attrs

from samebits_hicache import Store, TierOptions

from ._checks import checked, instance, integer, optional


@attrs.frozen(kw_only=True)
class EngineOptions:
    """None stands for a default that follows the machine: its cores and its free memory."""

    device: str | None = None
    threads: int | None = None
    chunk_tokens: int = 512
    """The token budget of one step."""
    max_running: int | None = None
    kv_tokens: int | None = None
    """The size of the KV pool. A pool smaller than the model's context lowers the context limit."""
    snapshots: int | None = None
    """Cached recurrent states, beside those of running requests."""
    prefix_cache: bool = True
    fork_token: int | None = None
    """A request with no `fork` forks before this token's last occurrence among its final 16 ids."""
    quantize: str | None = None
    """`int8` converts the weights as they are loaded. That changes the answers, and so the fingerprint."""
    store: str | os.PathLike[str] | Store | None = attrs.field(default=None, repr=False)
    """A folder, a `file://`, `redis://` or `valkey://` URL, or a store of your own."""
    store_size: int | None = None
    """The most bytes that a folder may hold; 16 GiB by default."""
    tiers: TierOptions = attrs.field(factory=TierOptions)
    """The host cache, and how the store is written and read."""

    def __attrs_post_init__(self) -> None:
        checked(
            self,
            ValueError,
            device=optional(instance(str)),
            threads=optional(integer(1)),
            chunk_tokens=integer(1),
            max_running=optional(integer(1)),
            kv_tokens=optional(integer(1)),
            snapshots=optional(integer(0)),
            prefix_cache=instance(bool),
            fork_token=optional(integer(0)),
            store_size=optional(integer(1)),
            tiers=instance(TierOptions),
        )
        if self.store is None and self.store_size is not None:
            raise ValueError("store_size needs a store")
        if not self.prefix_cache and (self.store is not None or self.tiers.host_cache):
            raise ValueError("a store or a host cache needs the prefix cache, which is turned off")
        if self.quantize not in (None, "int8"):
            raise ValueError(f"quantize must be 'int8' or None, not {self.quantize!r}")
