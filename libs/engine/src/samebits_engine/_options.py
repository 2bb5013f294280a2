"""Settings of an engine."""

import attrs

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
        )
        if self.quantize not in (None, "int8"):
            raise ValueError(f"quantize must be 'int8' or None, not {self.quantize!r}")
