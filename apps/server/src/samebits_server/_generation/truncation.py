"""vLLM's `truncate_prompt_tokens`: keep only so many tokens of each prompt, by default the last.

An image that the cut would divide is dropped whole, so fewer tokens may be kept.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import attrs

from samebits_chat_templates import Field, ImagePart, Prompt, Tokenizer

T = TypeVar("T")


def read_kept_tokens(body: Field, context: int, max_tokens: int | None) -> slice:
    """-1 keeps as many as leave room for the output."""
    count, side = body["truncate_prompt_tokens"], body["truncation_side"]
    keeps_start = side.given and side.choice(("left", "right")) == "right"
    if (length := count.optional_integer()) is None:
        return slice(None)
    if length == -1:
        length = context - (1 if max_tokens is None else max_tokens)
        if length < 1:
            raise count.error(f"is -1, but an output of {max_tokens} tokens leaves no room in a context of {context}")
    elif length < 1:
        raise count.mismatch("-1, or at least 1")
    return slice(length) if keeps_start else slice(-length, None)


def truncate(
    token_ids: Sequence[int], images: Mapping[int, T], length: Callable[[T], int], kept: slice
) -> tuple[Sequence[int], dict[int, T]]:
    """The tokens that are kept, and their images by position."""
    start, stop, _ = kept.indices(len(token_ids))
    for position, image in images.items():
        end = position + length(image)
        start = end if position < start < end else start
        stop = position if position < stop < end else stop
    inside = {position - start: image for position, image in images.items() if start <= position < stop}
    return token_ids if stop - start == len(token_ids) else token_ids[start:stop], inside


def truncate_chat(prompt: Prompt, kept: slice, tokenizer: Tokenizer, length: Callable[[ImagePart], int]) -> Prompt:
    """A truncated chat has no anchors: its next turn is cut in another place, and shares no prefix with it."""
    token_ids, images = truncate(prompt.token_ids, prompt.images, length, kept)
    if len(token_ids) == len(prompt.token_ids):
        return prompt
    return attrs.evolve(
        prompt,
        text=tokenizer.decode(token_ids),
        token_ids=list(token_ids),
        images=images,
        fork=None,
        head_end=None,
        loop_start=None,
        message_ends=(),
        reasoning_open=prompt.reasoning_open and kept.stop is None,
    )
