"""Sampling on a GPU."""

from ..sampler import Sampler


class CudaSampler(Sampler):
    pass
