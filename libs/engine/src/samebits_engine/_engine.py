"""The public `Engine`, which wires a back end to the scheduler. Every method is safe to call from any thread."""

import functools
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Self

import attrs

from ._api.completion import Completion, gather
from ._api.events import ErrorKind, Event, Finished, FinishReason
from ._api.handoff import Prefiller, ask_safely
from ._api.images import VisionInfo
from ._api.options import EngineOptions
from ._api.requests import Request
from ._api.stats import Stats
from ._backend import Backend
from ._checkpoint.files import CheckpointError
from ._config import check_options, resolve_config
from ._distributed.backend import DistributedBackend
from ._hub import fetch_checkpoint
from ._layers.shard import Shard
from ._named_tensors import Weights, path_or_mapping
from ._runner.devices import load_runner, resolve_defaults
from ._runner.self_test import check_invariance
from ._scheduler.control import PAUSE_MODES
from ._scheduler.engine_core import EngineCore, Job
from ._scheduler.sequence import make_sequences


class Engine:
    """A model, its cache and the thread that runs them. `model` is a hub name, a folder or a GGUF file.

    Raises `ValueError` for options that cannot work, and `CheckpointError` for a model that cannot be loaded.
    On a GPU it raises `SelfTestError` if the kernels break the promise there.
    """

    def __init__(self, model: str | os.PathLike[str], options: EngineOptions | None = None) -> None:
        options = options or EngineOptions()
        resolved = resolve_defaults(options)  # Refuses before anything is downloaded.
        options = resolved if resolved.device == "cuda" else options
        self._backend = backend = self._load(model, resolved)
        try:
            check_options(backend.info, options)  # Before `free_bytes`, for which a GPU compiles and runs steps.
            self._config = resolve_config(backend.info, options, backend.free_bytes())
            backend.allocate(self._config.pools)
            if backend.info.self_test_tokens:
                check_invariance(backend, self._config.pools)
            self._core = EngineCore(backend, self._config)
        except BaseException as error:
            self._blame(error)
            backend.close()
            raise
        if isinstance(backend, DistributedBackend):
            backend.failure.add_done_callback(lambda failure: self._core.stop(failure.result().error()))
            self._core.failure.add_done_callback(lambda cause: backend.blame(cause.result()))

    def _blame(self, error: BaseException) -> None:
        if isinstance(self._backend, DistributedBackend):
            self._backend.blame(error)

    def _load(self, model: str | os.PathLike[str], options: EngineOptions) -> Backend:
        needs_mmproj = not options.language_model_only and options.mmproj is None
        checkpoint = fetch_checkpoint(model, revision=options.revision, mmproj=needs_mmproj)
        if options.ranks > 1 or options.torchrun:
            return DistributedBackend(checkpoint, options)
        return load_runner(checkpoint, options, Shard(mtp=options.speculate == "mtp"))

    @property
    def options(self) -> EngineOptions:
        """On a GPU, with `device` filled in, and with its defaults for `chunk_tokens` and `gdn`."""
        return self._config.options

    @property
    def fingerprint(self) -> str:
        """A hash of all that may change a bit of the output: the weights, their configuration and the arithmetic."""
        return self._core.served.info.fingerprint

    @property
    def numerics(self) -> Mapping[str, str]:
        """The named parts of the fingerprint."""
        return self._core.served.info.numerics

    @property
    def adapters(self) -> Mapping[str, str]:
        """The loaded adapters by name, each with the fingerprint of the present base weights and itself."""
        return self._core.served.fingerprints

    @property
    def vision(self) -> VisionInfo | None:
        """How the model takes images, or None if it takes none."""
        return self._core.served.info.vision

    @property
    def paused(self) -> bool:
        return self._core.paused

    @property
    def context_limit(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        return self._config.context_limit

    @property
    def vocabulary(self) -> int:
        return self._config.info.vocabulary

    @property
    def end_tokens(self) -> frozenset[int]:
        return self._config.info.end_tokens

    @property
    def healthy(self) -> bool:
        """False once the engine has stopped, while its last three steps have all failed, or 5 minutes into a step.

        An unhealthy engine does not stay so. It tests itself, and stops if no step succeeds in 31 seconds, or if a
        step lasts 10 minutes.
        """
        return self._core.healthy

    def fingerprint_for(self, adapter: str | None = None, *, images: bool = False) -> str:
        """The fingerprint that a request with this adapter, and with or without images, would report now."""
        served = self._core.served
        return served.info.fingerprint_with(None if adapter is None else served.adapter(adapter), images=images)

    def on_failure(self, callback: Callable[[str], None]) -> None:
        """Call this with the cause if the engine stops by itself, as when a rank dies. Its requests have ended then."""
        self._core.failure.add_done_callback(lambda cause: callback(cause.result()))

    def on_rank_leaving(self, callback: Callable[[str], None]) -> None:
        """Call this with the cause if a rank on another machine gets SIGINT or SIGTERM. It works on until `close`.

        The callback may wait for requests, and close the engine.
        """
        if isinstance(self._backend, DistributedBackend):
            self._backend.leaving.add_done_callback(lambda cause: callback(cause.result()))

    def submit(self, requests: Sequence[Request], listener: Callable[[Sequence[Event]], None]) -> Job:
        """Queue the requests for the same step, or raise `RequestError` and queue none.

        The engine's thread calls `listener` with their events after each step that has any, so it must be quick.
        If it raises, the requests are cancelled.
        """
        return self._core.submit(make_sequences(requests, self._config, self._core.served), listener)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Wait for a completion of every choice, ordered by request and choice. Ctrl-C cancels them.

        If the weights change meanwhile, all start again, so all are computed under the same base weights. After
        8 such restarts, they end with `FinishReason.WEIGHTS_UPDATED` and the tokens that they have.
        """
        self._core.refuse_own_thread("generate")
        inbox: SimpleQueue[Sequence[Event]] = SimpleQueue()
        job = self.submit(requests, inbox.put)
        while True:
            completions = _wait_for_all(job, inbox, sum(request.sampling.n for request in requests))
            outdated = any(each.finish_reason is FinishReason.WEIGHTS_UPDATED for each in completions)
            if not (outdated and job.restartable):
                return completions
            try:
                job = job.resubmit(inbox.put)
            except RuntimeError as closed:
                return [_stopped(each, str(closed)) for each in completions]

    def pause(self, mode: str = "keep") -> None:
        """Stop computing until `resume`, and return once nothing runs. Requests that come meanwhile wait.

        Open requests stay where they are with `keep`, finish first with `wait`, and end at once with `abort`.
        A `resume` from another thread ends the wait.
        """
        self._core.check_call("pause")
        if mode not in PAUSE_MODES:
            raise ValueError(f"mode must be 'keep', 'wait' or 'abort', not {reprlib.repr(mode)}")
        self._core.pause(mode)

    def resume(self) -> None:
        self._core.check_call("resume")
        self._core.resume()

    def update_weights(self, weights: Weights) -> str:
        """Serve a checkpoint's weights, or tensors with the names of `transformers`. Returns the new fingerprint.

        If that differs from the last, jobs that have reported nothing start again, and the unfinished choices of all
        others end with `FinishReason.WEIGHTS_UPDATED`. After `CheckpointError` nothing has changed. After
        `RuntimeError` the engine has stopped.
        """
        self._core.check_call("update_weights")
        return self._core.update_weights(path_or_mapping(weights))

    def load_adapter(
        self, name: str, path: Weights, *, config: Mapping[str, Any] | None = None, replace: bool = False
    ) -> str:
        """Load a LoRA adapter from a PEFT folder, or from tensors and a `config` as in `adapter_config.json`.

        Returns the fingerprint of the base weights with it. Raises `CheckpointError` for an adapter that cannot be
        served, and `ValueError` for a name that is taken. Requests that were accepted keep the adapter that they had.
        """
        self._core.check_call("load_adapter")
        self._core.served.check_name(name, replace=replace)
        adapter = self._backend.read_adapter(path_or_mapping(path), config)
        if adapter.rank > (highest := self.options.max_lora_rank):
            raise CheckpointError(f"the adapter has rank {adapter.rank}, but max_lora_rank is {highest}")
        return self._core.load_adapter(name, adapter, replace=replace)

    def unload_adapter(self, name: str) -> None:
        """Raises `UnknownAdapterError`. Requests that were accepted with it still finish with it."""
        self._core.check_call("unload_adapter")
        self._core.unload_adapter(name)

    def use_prefiller(self, prefiller: Prefiller, threshold: int = 1024) -> None:
        """Have prompts with at least `threshold` uncached tokens prefilled elsewhere, and read them from the store."""
        if self._config.options.store is None or not self._config.reuses:
            raise ValueError("a handoff needs a store, and room for a snapshot")
        if not isinstance(threshold, int):
            raise ValueError(f"threshold must be a number of tokens, not {threshold!r}")
        self._core.use_prefiller(functools.partial(ask_safely, prefiller), threshold)

    def flush_cache(self) -> str:
        """Finish pending writes, then empty the device and host tiers, except for what running requests use.

        Returns `stored`, or else the reason why blocks were lost, by this call or since the last.
        """
        return self._core.flush().value

    def stats(self) -> Stats:
        return self._core.stats

    def close(self) -> None:
        """Stop between steps, end open requests with an error, finish pending writes and release the model.

        Blocks that cannot be written are logged, and added to `stats().tiers.lost_blocks`.
        """
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if isinstance(error := exception[1], Exception):
            self._blame(error)
        self.close()


def _wait_for_all(job: Job, inbox: SimpleQueue[Sequence[Event]], unfinished: int) -> list[Completion]:
    events: list[Event] = []
    try:
        while unfinished:
            arrived = inbox.get()
            events += arrived
            unfinished -= sum(isinstance(event, Finished) for event in arrived)
    except BaseException:
        job.cancel()
        raise
    return gather(events)


def _stopped(completion: Completion, cause: str) -> Completion:
    """A choice that could not start again ends as all do that are open when the engine stops."""
    if completion.finish_reason is not FinishReason.WEIGHTS_UPDATED:
        return completion
    return attrs.evolve(completion, finish_reason=FinishReason.ERROR, error=cause, error_kind=ErrorKind.ENGINE_STOPPED)
