"""Prompt lookup: draft the tokens that followed the longest, and then latest, earlier match of the text's end."""

import itertools
from array import array

import numpy as np

_SHORTEST_MATCH = 2
_LONGEST_MATCH = 16


def propose_ngram(history: "array[int]", count: int) -> list[int]:
    """`count` tokens, or none if the end of `history` has not occurred before."""
    tokens = np.frombuffer(history, np.uint32)
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while matched < min(_LONGEST_MATCH, len(tokens)) and (len(ends) > 1 or matched < _SHORTEST_MATCH):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < _SHORTEST_MATCH:
        return []
    # A match that runs into the end of the history is a repetition, and goes round again.
    return list(itertools.islice(itertools.cycle(history[ends[-1] + 1 : ends[-1] + 1 + count]), count))
