"""The streamed pieces of a parsed reply. None has empty text."""

import attrs


@attrs.frozen
class ReasoningDelta:
    text: str


@attrs.frozen
class TextDelta:
    text: str


@attrs.frozen
class CallStart:
    """A call begins. `index` counts a reply's calls from 0."""

    index: int
    name: str


@attrs.frozen
class CallArguments:
    """A piece of a call's arguments. The pieces of one call always join to a JSON object."""

    index: int
    text: str


Delta = ReasoningDelta | TextDelta | CallStart | CallArguments
