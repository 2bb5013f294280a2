"""A bit-reproducible inference engine for hybrid language models."""

from ._checkpoint import CheckpointError, CheckpointUnavailableError, fetch_checkpoint
from ._completion import Completion
from ._engine import Engine
from ._events import CacheReport, Event, Finished, FinishReason, Generated, Started, Token
from ._options import EngineOptions
from ._requests import Constraint, PromptTooLongError, Request, RequestError, Sampling
from ._stats import Stats
from ._worker import Job

__all__ = [
    "CacheReport",
    "CheckpointError",
    "CheckpointUnavailableError",
    "Completion",
    "Constraint",
    "Engine",
    "EngineOptions",
    "Event",
    "FinishReason",
    "Finished",
    "Generated",
    "Job",
    "PromptTooLongError",
    "Request",
    "RequestError",
    "Sampling",
    "Started",
    "Stats",
    "Token",
    "fetch_checkpoint",
]
