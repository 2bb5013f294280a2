"""Small helpers for tests of kernels."""

import zlib

import torch


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(repr((shape, seed)).encode())))


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def same_bits(a, b):
    """Unlike ==, this tells the two zeros apart. NaN is never the same."""
    return a.shape == b.shape and bool((a == b).all()) and a.signbit().equal(b.signbit())


def error(got, exact):
    return ((got.double() - exact).norm() / exact.norm()).item()
