"""vLLM's `truncate_prompt_tokens`: keep only so many tokens of each prompt, by default the last."""

import attrs

from samebits_chat_templates import Field, Prompt, Tokenizer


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


def truncate_chat(prompt: Prompt, kept: slice, tokenizer: Tokenizer) -> Prompt:
    """A truncated chat has no anchors: its next turn is cut in another place, and shares no prefix with it."""
    token_ids = prompt.token_ids[kept]
    if len(token_ids) == len(prompt.token_ids):
        return prompt
    return attrs.evolve(
        prompt,
        text=tokenizer.decode(token_ids),
        token_ids=token_ids,
        fork=None,
        head_end=None,
        loop_start=None,
        message_ends=(),
        reasoning_open=prompt.reasoning_open and kept.stop is None,
    )
