"""Sampling on a CPU."""

from ..sampler import Sampler


class CpuSampler(Sampler):
    pass
