"""Requests with odd values in random places, for Hypothesis."""

import copy

from hypothesis import strategies as st


def damaged(body, odd_values, count, data):
    body = copy.deepcopy(body)
    for _ in range(count):
        spots = list(_places(body))
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        container[key] = copy.deepcopy(data.draw(st.sampled_from(odd_values)))
    return body


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
