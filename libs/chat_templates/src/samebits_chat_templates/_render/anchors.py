"""The places in a prompt where a later prompt is likely to part from it.

Each is found by rendering the chat that would part there and seeing how much text the two share, so nothing is
assumed about a template's tokens. The offset is then counted in the prompt's own tokens, leaving out a token that
reaches across it.
"""

from .._chat import Message
from .._prefixes import common_length
from .._tokenizer.prompt_encoder import Encoded, Markup, unguessable_digits
from .capabilities import Habits
from .inline_system import Turns
from .layout import Layout
from .renderer import Writer

_TURN_HEADER = 32  # Characters: an added token and a role's name fit in this, and a system prompt worth saving doesn't.


def before_message(index: int, layout: Layout, writer: Writer, encoded: Encoded, markup: Markup) -> int:
    """The tokens shared with the chat that ends before this message, with no generation prompt."""
    shared = common_length(encoded.text, writer.attempt(layout.messages[:index], ask_reply=False))
    return markup.tokens_before(encoded, shared)


def end_of_head(layout: Layout, writer: Writer, habits: Habits, encoded: Encoded, markup: Markup) -> int:
    """The tokens shared with every chat that has this system prompt and these tools."""
    query = unguessable_digits()
    other = Turns(writer, habits.alternates, [layout.opening] if layout.opening else [])
    other.add(Message("user", query))
    head = writer.attempt(other.messages).partition(query)[0].rstrip()
    shared = common_length(encoded.text, head)
    text_start, token_start = encoded.segment_at(shared)
    return token_start if shared - text_start <= _TURN_HEADER else markup.tokens_before(encoded, shared)
