"""What launches and default tiles need to know of a GPU. An architecture is a number, such as 90 for sm_90."""

import functools

import torch
import triton

from .language import INTERPRETED

_INTERPRETED_ARCHITECTURE = 90
_INTERPRETED_SMS = 2  # So few that persistent programs take several tiles even in small tests.
_DATA_CENTRE = 90, 100, 103
_TYPICAL_SMS = {80: 108, 86: 84, 89: 128, 90: 132}


def current_architecture() -> int:
    if INTERPRETED:
        return _INTERPRETED_ARCHITECTURE
    return _architecture_of(triton.runtime.driver.active.get_current_device())


@functools.cache
def _architecture_of(current_device: object) -> int:
    """The argument is only the cache's key."""
    return int(triton.runtime.driver.active.get_current_target().arch)


def has_warpgroups(architecture: int) -> bool:
    """Whether tiles of 64 rows or more use wgmma or tcgen05. Lower tiles use mma.sync, as all do on other GPUs."""
    return architecture in _DATA_CENTRE


def shared_memory(architecture: int) -> int:
    """The bytes that one program may use. sm_80 has more, but shares its default tiles with sm_86 and sm_89."""
    return (227 if architecture in _DATA_CENTRE else 99) * 1024


def typical_sms(architecture: int) -> int:
    return _TYPICAL_SMS.get(architecture, 148)


@functools.cache
def sms(device: torch.device) -> int:
    """The number of streaming multiprocessors, which sizes persistent grids."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else _INTERPRETED_SMS
