"""Finds anchors: the positions in a prompt where a later prompt is likely to diverge from it.

Each is found by rendering the chat that would diverge there and measuring the common prefix of the two texts, so
nothing is assumed about a template's tokens. The offset is then converted to the prompt's own tokens, leaving out a
token that straddles it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from .._chat import Message
from .._prefixes import common_prefix_length
from .._tokenizer.prompt_encoder import Encoded, PromptEncoder, random_digits
from .capabilities import Capabilities
from .images import ImageMarks
from .inline_system import MessageList
from .layout import Layout
from .renderer import Renderer

_MAX_TURN_HEADER = 32
"""Shared text this short (in characters) after an added token is the next turn's header, not a system prompt."""
_MAX_MARKUP = 512
_LAST_WORDS = 64


def before_message(index: int, layout: Layout, renderer: Renderer, encoded: Encoded, encoder: PromptEncoder) -> int:
    """How many tokens are shared with the chat that ends before this message, with no generation prompt."""
    earlier = renderer.try_render(layout.messages[:index], add_generation_prompt=False)
    return encoder.tokens_before(encoded, common_prefix_length(encoded.text, earlier))


def end_of_system_prompt(
    layout: Layout, renderer: Renderer, capabilities: Capabilities, encoded: Encoded, encoder: PromptEncoder
) -> int:
    """How many tokens are shared with every chat that has this system prompt and these tools."""
    query = random_digits()
    system = [layout.system_prompt] if layout.system_prompt else []
    other = MessageList(renderer, capabilities.requires_alternation, system)
    other.add(Message("user", query))
    prefix = renderer.try_render(other.messages).partition(query)[0].rstrip()
    shared = common_prefix_length(encoded.text, prefix)
    text_start, token_start = encoded.segment_at(shared)
    return token_start if shared - text_start <= _MAX_TURN_HEADER else encoder.tokens_before(encoded, shared)


def message_ends(
    count: int, layout: Layout, encoded: Encoded, head_end: int, marks: ImageMarks, placeholders: Sequence[int]
) -> tuple[int, ...]:
    """For each of a chat's messages, the position of the first added token after its text and its images.

    Rendering the chat up to each message would take quadratic time, so the last words of each are searched for. One
    that the template does not print ends where the previous one does.
    """
    ends = [head_end] * count
    offset, position = encoded.text_starts[max(bisect_right(encoded.token_starts, head_end) - 1, 0)], head_end
    reach = len(encoded.text)  # The first search has to pass whatever else the template puts first.
    images = 0
    for index, message in layout.body:
        *before_images, content = marks.texts_in(message.content)
        if before_images:
            images += len(before_images)
            position = placeholders[images - 1] + 1
            offset = encoded.text_starts[bisect_left(encoded.token_starts, position - 1)]
        texts = [message.reasoning or "", content, *(f"{call.name}{call.arguments}" for call in message.calls)]
        reach += 2 * sum(map(len, texts)) + _MAX_MARKUP * len(texts)
        prose = content.strip() or ("" if message.calls else (message.reasoning or "").strip())
        for words in (prose[-_LAST_WORDS:], *(call.name for call in message.calls)):
            if words and (found := encoded.text.find(words, offset, offset + reach)) >= 0:
                segment = bisect_left(encoded.text_starts, found + len(words))
                is_last = segment == len(encoded.text_starts)
                offset = found + len(words) if is_last else encoded.text_starts[segment]
                position = len(encoded.token_ids) if is_last else encoded.token_starts[segment]
        ends[index], reach = position, 0
    return tuple(ends)
