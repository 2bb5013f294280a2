"""A generation request, in terms that all APIs share."""

import attrs

from samebits_chat_templates import Chat, Prompt
from samebits_engine import Request, Sampling

from .._images import Decoded
from .chat_history import Turn


@attrs.frozen(kw_only=True)
class GenerationRequest:
    engine_requests: tuple[Request, ...]
    """One for each prompt. They share their sampling parameters, but for the seed of a repeated prompt.

    There are none in the record of a stream that has failed before its prompt was ready.
    """
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special: bool = True
    conversation: tuple[Chat, Prompt] | None = None
    """A chat and its rendered prompt. If given, the output is parsed into reasoning, text and tool calls."""
    turn: Turn | None = None
    """The chat, as the history will keep it."""
    structured: bool = False
    """The answer is data in a given format, so tags in it are text."""
    images: tuple[Decoded, ...] = ()
    """Those of all prompts. Holding them keeps their files for a handoff."""

    @property
    def sampling(self) -> Sampling:
        return self.engine_requests[0].sampling if self.engine_requests else Sampling()

    @property
    def adapter(self) -> str | None:
        return self.engine_requests[0].adapter if self.engine_requests else None

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.engine_requests)
