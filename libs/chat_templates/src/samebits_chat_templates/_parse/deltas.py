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
    id_suffix: str = attrs.field(default="", kw_only=True, eq=False, repr=False)
    """Records how the call was written. If the call's id ends with it, the call is later rendered the same way."""


@attrs.frozen
class CallArguments:
    """A piece of a call's arguments. The pieces of one call always join to a JSON object."""

    index: int
    text: str
    cut_short: bool = attrs.field(default=False, kw_only=True, eq=False, repr=False)
    """The call is unfinished and must not be run: this last piece only closes its JSON."""
    malformed: str | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    """If the cause is its markup and not the end of the output: what the model wrote, to be shown instead."""


Delta = ReasoningDelta | TextDelta | CallStart | CallArguments
