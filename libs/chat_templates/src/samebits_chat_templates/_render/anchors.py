"""Finds anchors: the positions in a prompt where a later prompt is likely to diverge from it.

Each is found by rendering the chat that would diverge there and measuring the common prefix of the two texts, so
nothing is assumed about a template's tokens. The offset is then converted to the prompt's own tokens, leaving out a
token that straddles it.
"""

from .._chat import Message
from .._prefixes import common_prefix_length
from .._tokenizer.prompt_encoder import Encoded, PromptEncoder, random_digits
from .capabilities import Capabilities
from .inline_system import MessageList
from .layout import Layout
from .renderer import Renderer

_MAX_TURN_HEADER = 32
"""Shared text this short (in characters) after an added token is the next turn's header, not a system prompt."""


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
