"""Chat templates: requests to token ids and anchors, and token ids back to text, reasoning and tool calls."""

from ._chat import Chat, ImagePart, Message, Tool, ToolCall
from ._errors import ChatError, ImageError, LoadError
from ._parse.deltas import CallArguments, CallStart, Delta, ReasoningDelta, TextDelta
from ._parse.output_parser import OutputParser, TokenParser
from ._parse.xml_values import parameter_types
from ._requests.anthropic import from_anthropic
from ._requests.detection import from_request
from ._requests.fields import Field
from ._requests.openai_chat import from_openai_chat
from ._requests.openai_responses import from_openai_responses
from ._requests.sealed_reasoning import seal_reasoning
from ._syntax import Syntax
from ._template import ChatTemplate, Fingerprint, Prompt, RenderOptions
from ._tokenizer.detokenizer import Detokenizer
from ._tokenizer.segment_cache import SegmentCache
from ._tokenizer.tokenizer import Tokenizer

__all__ = [
    "CallArguments",
    "CallStart",
    "Chat",
    "ChatError",
    "ChatTemplate",
    "Delta",
    "Detokenizer",
    "Field",
    "Fingerprint",
    "ImageError",
    "ImagePart",
    "LoadError",
    "Message",
    "OutputParser",
    "Prompt",
    "ReasoningDelta",
    "RenderOptions",
    "SegmentCache",
    "Syntax",
    "TextDelta",
    "TokenParser",
    "Tokenizer",
    "Tool",
    "ToolCall",
    "from_anthropic",
    "from_openai_chat",
    "from_openai_responses",
    "from_request",
    "parameter_types",
    "seal_reasoning",
]
