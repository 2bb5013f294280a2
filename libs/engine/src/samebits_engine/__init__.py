"""A bit-reproducible inference engine for hybrid language models."""

from samebits_hicache import TierOptions, TierStats

from ._checkpoint import CheckpointError, CheckpointUnavailableError, fetch_checkpoint
from ._completion import Completion
from ._engine import Engine
from ._events import CacheReport, Event, Finished, FinishReason, Generated, Published, Started, Token
from ._handoff import Handoff, HandoffError, Prefiller
from ._options import EngineOptions
from ._ranks import RankError, follow_leader
from ._requests import Constraint, PromptTooLongError, Request, RequestError, Sampling
from ._selftest import SelfTestError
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
    "Handoff",
    "HandoffError",
    "Job",
    "Prefiller",
    "PromptTooLongError",
    "Published",
    "RankError",
    "Request",
    "RequestError",
    "Sampling",
    "SelfTestError",
    "Started",
    "Stats",
    "TierOptions",
    "TierStats",
    "Token",
    "fetch_checkpoint",
    "follow_leader",
]
