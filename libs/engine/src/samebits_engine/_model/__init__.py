"""The forward pass, as calls of kernels. It does no arithmetic of its own, so it inherits their invariance."""

from .decoder import Decoder, least_weights
from .device import Device, Kernels, Table
from .footprint import Footprint
from .predictor import Predictor
from .share import Share
from .step import Buffers, Step

ARITHMETIC_VERSION = 1
"""Raised whenever a change here or in a back end changes the bits of any logit."""

__all__ = [
    "ARITHMETIC_VERSION",
    "Buffers",
    "Decoder",
    "Device",
    "Footprint",
    "Kernels",
    "Predictor",
    "Share",
    "Step",
    "Table",
    "least_weights",
]
