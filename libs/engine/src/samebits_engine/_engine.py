"""The engine as callers see it. Every method is safe to call from any thread."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Self

import attrs

from ._backend import Backend
from ._checkpoint import fetch_checkpoint
from ._choice import make_choices
from ._completion import Completion, gather
from ._devices import choose_device, load_backend
from ._events import Event, Finished
from ._handoff import Prefiller, ask_safely
from ._layout import lay_out
from ._model import Share
from ._options import EngineOptions
from ._ranks import Cluster
from ._requests import Request
from ._selftest import check_invariance
from ._stats import Stats
from ._worker import Job, Worker


class Engine:
    """A model, its cache and the thread that runs them. `model` is a hub name or a folder.

    Raises `ValueError` for options that cannot work, and `CheckpointError` for a model that cannot be loaded.
    On a GPU it raises `SelfTestError` if the kernels break the promise there.
    """

    def __init__(self, model: str | os.PathLike[str], options: EngineOptions | None = None) -> None:
        options = options or EngineOptions()
        backend = self._load(model, options)
        try:
            self._layout = lay_out(backend.traits, options, backend.free_bytes())
            backend.allocate(self._layout.pools)
            if backend.traits.self_test_tokens:
                check_invariance(backend, self._layout.pools)
            self._worker = Worker(backend, self._layout)
        except BaseException:
            backend.close()
            raise
        if isinstance(backend, Cluster):
            backend.failure.add_done_callback(lambda failure: self._worker.stop(failure.result().error()))

    def _load(self, model: str | os.PathLike[str], options: EngineOptions) -> Backend:
        options = attrs.evolve(options, device=choose_device(options))  # Refuses before anything is downloaded.
        if options.ranks > 1 or options.torchrun:
            return Cluster(fetch_checkpoint(model), options)
        return load_backend(fetch_checkpoint(model), options, Share(mtp=options.speculate == "mtp"))

    @property
    def options(self) -> EngineOptions:
        return self._layout.options

    @property
    def fingerprint(self) -> str:
        """Names all that may change a bit of the output: the weights, their configuration and the arithmetic."""
        return self._layout.traits.fingerprint

    @property
    def numerics(self) -> Mapping[str, str]:
        """The named parts of the fingerprint."""
        return self._layout.traits.numerics

    @property
    def context_limit(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        return self._layout.context_limit

    @property
    def vocabulary(self) -> int:
        return self._layout.traits.vocabulary

    @property
    def end_tokens(self) -> frozenset[int]:
        return self._layout.traits.end_tokens

    @property
    def healthy(self) -> bool:
        """False once the engine has stopped, while its last three steps have all failed, or 5 minutes into a step."""
        return self._worker.healthy

    def on_failure(self, callback: Callable[[str], None]) -> None:
        """Call this with the cause if the engine stops by itself, as when a rank dies. Its requests have ended then."""
        self._worker.failure.add_done_callback(lambda cause: callback(cause.result()))

    def submit(self, requests: Sequence[Request], listener: Callable[[Sequence[Event]], None]) -> Job:
        """Queue the requests for the same step, or raise `RequestError` and queue none.

        The engine's thread calls `listener` with their events after each step that has any, so it must be quick.
        If it raises, the requests are cancelled.
        """
        return self._worker.submit(make_choices(requests, self._layout), listener)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Wait for a completion of every choice, ordered by request and choice. Ctrl-C cancels them."""
        self._worker.refuse_own_thread("generate")
        inbox: SimpleQueue[Sequence[Event]] = SimpleQueue()
        job = self.submit(requests, inbox.put)
        events: list[Event] = []
        try:
            unfinished = sum(request.sampling.n for request in requests)
            while unfinished:
                arrived = inbox.get()
                events += arrived
                unfinished -= sum(isinstance(event, Finished) for event in arrived)
        except BaseException:
            job.cancel()
            raise
        return gather(events)

    def use_prefiller(self, prefiller: Prefiller, threshold: int = 1024) -> None:
        """Have prompts with at least `threshold` uncached tokens prefilled elsewhere, and read them from the store."""
        if self._layout.options.store is None or not self._layout.reuses:
            raise ValueError("a handoff needs a store, and room for a snapshot")
        if not isinstance(threshold, int):
            raise ValueError(f"threshold must be a number of tokens, not {threshold!r}")
        self._worker.use_prefiller(functools.partial(ask_safely, prefiller), threshold)

    def flush_cache(self) -> str:
        """Finish pending writes, then empty the device and host tiers but for what running requests still use.

        Returns `stored`, or the reason why a write was given up.
        """
        return self._worker.flush().value

    def stats(self) -> Stats:
        return self._worker.stats

    def close(self) -> None:
        """Finish the current step, end open requests with an error, finish pending writes and release the model."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
