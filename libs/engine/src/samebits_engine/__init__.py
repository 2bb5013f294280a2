"""A bit-reproducible inference engine for hybrid language models."""

from samebits_hicache import TierOptions, TierStats

from ._api.completion import Completion
from ._api.errors import PromptTooLongError, RequestError, UnknownAdapterError
from ._api.events import (
    CacheReport,
    Divergence,
    ErrorKind,
    Event,
    Finished,
    FinishReason,
    Generated,
    Published,
    Started,
    Token,
)
from ._api.handoff import Handoff, HandoffError, Prefiller
from ._api.images import Image, VisionInfo
from ._api.options import EngineOptions
from ._api.requests import Constraint, Request, Sampling
from ._api.stats import Stats
from ._checkpoint.files import CheckpointError, CheckpointUnavailableError
from ._checkpoint.sampling_defaults import read_sampling_defaults
from ._distributed.follower import follow_leader
from ._distributed.messages import RankError
from ._engine import Engine
from ._hub import fetch_checkpoint
from ._runner.self_test import SelfTestError
from ._scheduler.engine_core import Job

__all__ = [
    "CacheReport",
    "CheckpointError",
    "CheckpointUnavailableError",
    "Completion",
    "Constraint",
    "Divergence",
    "Engine",
    "EngineOptions",
    "ErrorKind",
    "Event",
    "FinishReason",
    "Finished",
    "Generated",
    "Handoff",
    "HandoffError",
    "Image",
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
    "UnknownAdapterError",
    "VisionInfo",
    "fetch_checkpoint",
    "follow_leader",
    "read_sampling_defaults",
]
