"""Settings of an engine."""

import os
from typing import Any

import attrs

from samebits_hicache import Store, TierOptions

from .validators import Check, checked, instance, integer, number, one_of, optional, path

MOST_ADAPTERS = 256
"""How many adapters can be loaded."""

_DEFAULT_DRAFTS = {"mtp": 3, "ngram": 11}
_MOST_RANKS = 256
_HIGHEST_RANK = 512
_MOST_IMAGE_TOKENS = 2**16
_MOST_DRAFTS = 15  # With the token before them they fill one page, so they cross at most one grid point.


class _CpuDefault:
    """Marks a value that the caller did not choose. It reads as the CPU's default, and a GPU replaces it."""


class _DefaultInt(_CpuDefault, int):
    pass


class _DefaultStr(_CpuDefault, str):
    __slots__ = ()


def _unless_default(check: Check) -> Check:
    return lambda value, name: value if isinstance(value, _CpuDefault) else check(value, name)


@attrs.frozen(kw_only=True)
class EngineOptions:
    """None stands for a default that depends on the machine: its cores and its free memory."""

    device: str | None = None
    """`cpu` or `cuda`. By default the GPU, if there is one that can be used."""
    threads: int | None = None
    chunk_tokens: int = _DefaultInt(512)
    """The token budget of one step, for prefill and decode. If not given, a GPU takes 2,048, or 8,192 from 60 GiB."""
    paced_tokens: int | None = None
    """The most prompt tokens in a step that also decodes. By default 64 for each thread, and no limit on a GPU."""
    max_running: int | None = None
    kv_tokens: int | None = None
    """The size of the KV pool. A pool smaller than the model's context lowers the context limit."""
    snapshots: int | None = None
    """Cached recurrent states, beside those of running requests."""
    prefix_cache: bool = True
    fork_token: int | None = None
    """For a request with no `fork`, the fork is before this token's last occurrence among the final 16 ids."""
    quantize: str | None = None
    """`int4`, `int8` or `fp8` converts float weights as they load. That changes the answers, and the fingerprint."""
    attention: str = "triton"
    """On a GPU. With `flashinfer`, bits depend on the batch."""
    gdn: str = _DefaultStr("recurrent")
    """The form of the delta rule. If not given, a GPU takes `chunked`, which runs on tensor cores."""
    cuda_graphs: bool = True
    async_scheduling: bool = True
    """On a GPU, queue each step before the last one's tokens reach the host. No answer changes."""
    speculate: str | None = None
    """Speculative decoding, with the checkpoint's `mtp` module or by `ngram` prompt lookup. No answer changes."""
    draft_tokens: int | None = None
    """The longest draft, up to 15. By default 3 for `mtp` and 11 for `ngram`."""
    adaptive_drafts: bool = True
    """Shorten a request's drafts while too few of them are accepted."""
    pipeline_parallel: int = 1
    """Stages that each hold some of the layers."""
    tensor_parallel: int = 1
    """Ranks within a stage that each hold a shard of every layer. `threads` counts those of one rank."""
    torchrun: bool = False
    """This is rank 0 of torchrun's processes, and the others call `follow_leader`. Otherwise the engine starts them."""
    rank_timeout: float = 60.0
    """Seconds without a heartbeat after which a rank counts as dead. A slow rank still sends heartbeats."""
    store: str | os.PathLike[str] | Store | None = attrs.field(default=None, repr=False)
    """A folder, a `file://`, `redis://` or `valkey://` URL, or a store of your own."""
    store_size: int | None = None
    """The most bytes that a folder may hold; 16 GiB by default."""
    tiers: TierOptions = attrs.field(factory=TierOptions)
    """The host cache, and how the store is written and read."""
    revision: str | None = None
    """The branch, tag or commit of a model on the hub."""
    max_model_len: int | None = None
    """Lowers the context limit: the most tokens of a prompt and its output together. No answer that fits changes."""
    max_loras: int = 8
    """How many adapters are on the device at once. Others that are loaded wait in host memory."""
    max_lora_rank: int = 64
    """The highest rank of an adapter. An adapter takes the device's memory only once it is loaded."""
    language_model_only: bool = False
    """Leave the vision tower unloaded, and refuse images."""
    mmproj: str | os.PathLike[str] | None = None
    """The GGUF file of the vision tower. By default the one beside the model's GGUF file."""
    image_min_tokens: int | None = None
    image_max_tokens: int | None = None
    """The range into which `VisionInfo.size_for` scales an image. By default that of the checkpoint."""
    encoder_cache: int | None = None
    """Bytes of host memory for the embeddings of recent images; 512 MiB by default."""
    decode_context_parallel: int = 1
    """Ranks that each hold a share of every sequence's KV. It multiplies the number of ranks."""

    def __attrs_post_init__(self) -> None:
        checked(
            self,
            ValueError,
            device=one_of("cpu", "cuda", None),
            quantize=one_of("int4", "int8", "fp8", None),
            attention=one_of("triton", "flashinfer"),
            gdn=_unless_default(one_of("recurrent", "chunked")),
            speculate=one_of(*_DEFAULT_DRAFTS, None),
            threads=optional(integer(1)),
            chunk_tokens=_unless_default(integer(1)),
            paced_tokens=optional(integer(1)),
            max_running=optional(integer(1)),
            kv_tokens=optional(integer(1)),
            snapshots=optional(integer(0)),
            prefix_cache=instance(bool),
            cuda_graphs=instance(bool),
            async_scheduling=instance(bool),
            fork_token=optional(integer(0)),
            draft_tokens=optional(integer(1, _MOST_DRAFTS)),
            adaptive_drafts=instance(bool),
            pipeline_parallel=integer(1, _MOST_RANKS),
            tensor_parallel=integer(1, _MOST_RANKS),
            decode_context_parallel=integer(1, _MOST_RANKS),
            torchrun=instance(bool),
            rank_timeout=number(1, 86400),
            store_size=optional(integer(1)),
            tiers=instance(TierOptions),
            revision=optional(instance(str)),
            max_model_len=optional(integer(2)),
            max_loras=integer(1, MOST_ADAPTERS),
            max_lora_rank=integer(1, _HIGHEST_RANK),
            language_model_only=instance(bool),
            mmproj=optional(path),
            image_min_tokens=optional(integer(1, _MOST_IMAGE_TOKENS)),
            image_max_tokens=optional(integer(1, _MOST_IMAGE_TOKENS)),
            encoder_cache=optional(integer(0)),
        )
        if (self.image_min_tokens or 1) > (self.image_max_tokens or _MOST_IMAGE_TOKENS):
            raise ValueError(f"image_min_tokens must be at most image_max_tokens, which is {self.image_max_tokens}")
        if self.language_model_only and self.mmproj is not None:
            raise ValueError("mmproj names a vision tower, but language_model_only leaves that out")
        if self.revision == "":
            raise ValueError("revision must name a branch, a tag or a commit, and is empty")
        if self.store is None and self.store_size is not None:
            raise ValueError("store_size needs a store")
        if not self.prefix_cache and (self.store is not None or self.tiers.host_cache):
            raise ValueError("a store or a host cache needs the prefix cache, which is turned off")
        if self.needs_cuda and self.device == "cpu":
            raise ValueError(f"{self.needs_cuda} needs a GPU, but device is 'cpu'")
        if self.speculate is None and (self.draft_tokens is not None or not self.adaptive_drafts):
            raise ValueError("options for drafts need speculate, which is off")
        if self.ranks > 1 and self.attention == "flashinfer":
            raise ValueError("ranks need kernels whose bits do not depend on the layout: use attention 'triton'")

    @property
    def needs_cuda(self) -> str | None:
        """The first setting that needs a GPU, for error messages."""
        for name, value in (("device", "cuda"), ("attention", "flashinfer"), ("gdn", "chunked")):
            if getattr(self, name) == value:
                return f"{name} {value!r}"
        return None

    @property
    def ranks(self) -> int:
        return self.pipeline_parallel * self.tensor_parallel * self.decode_context_parallel

    @property
    def most_drafts(self) -> int:
        return 0 if self.speculate is None else self.draft_tokens or _DEFAULT_DRAFTS[self.speculate]


def with_defaults(options: EngineOptions, **defaults: Any) -> EngineOptions:
    """Replace those of the named options that the caller did not choose."""
    unchosen = {name: value for name, value in defaults.items() if isinstance(getattr(options, name), _CpuDefault)}
    return attrs.evolve(options, **unchosen)
