"""Codes that lie one after another from the lowest bit of a row's first byte, across the edges of bytes and words."""

import numpy as np

from ..arrays import Array

WORD_BITS = 32
"""Also the number of codes after which a word ends with a code, whatever their width."""

_CODES_AT_ONCE = 1 << 19  # Their copies stay in the cache.


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // WORD_BITS)


def unpack(words: Array, bits: int, count: int) -> Array:
    """uint8 [rows, count], from a matrix of integers of any width, which may be a transposed view."""
    if bits == 8:
        return np.ascontiguousarray(words).view(np.uint8)[:, :count]
    codes, rows = np.empty((len(words), count), np.uint8), max(1, _CODES_AT_ONCE // count)
    for first in range(0, len(words), rows):
        data = np.ascontiguousarray(words[first : first + rows]).view(np.uint8)
        codes[first : first + rows] = (_nibbles(data) if bits == 4 else _spread(data, bits))[:, :count]
    return codes


def _nibbles(data: Array) -> Array:
    pairs = data.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _spread(data: Array, bits: int) -> Array:
    """Every `bits` bytes hold 8 codes. Widen them to 8 bytes, then move halves, quarters and eighths apart."""
    eights = np.zeros((len(data), -(-data.shape[1] // bits), 8), np.uint8)
    for byte in range(bits):
        column = data[:, byte::bits]
        eights[:, : column.shape[1], byte] = column
    for codes in (4, 2, 1):
        lanes = eights.view(f"<u{2 * codes}")
        upper = lanes >> codes * bits
        upper <<= codes * 8
        lanes &= (1 << codes * bits) - 1
        lanes |= upper
    return eights.reshape(len(data), -1)
