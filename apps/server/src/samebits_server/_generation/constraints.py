"""Reads every field of a request that limits which tokens may be sampled, and builds the engine's constraint."""

from collections.abc import Callable, Set

import attrs

from samebits_chat_templates import Chat, ChatTemplate, Field, Prompt
from samebits_engine import Constraint, Sampling

from .grammar import reply_grammar
from .structured_output import GrammarCompiler


@attrs.frozen
class Constraints:
    factory: Callable[[], Constraint] | None = None
    structured: bool = False
    """The answer is data in a given format, so tags in it are text."""


class ConstraintBuilder:
    def __init__(self, template: ChatTemplate, vocabulary: int, end_tokens: Set[int]) -> None:
        self._template = template
        self._compiler = GrammarCompiler(template.tokenizer, vocabulary, end_tokens)

    def build(self, body: Field, sampling: Sampling, conversation: tuple[Chat, Prompt] | None) -> Constraints:
        """`sampling` has all its stop tokens. `conversation` is None for raw prompts."""
        if conversation is None or (grammar := reply_grammar(*conversation, self._template)) is None:
            return Constraints()
        if sampling.ignore_eos:
            raise body["ignore_eos"].error("cannot be combined with an output schema or a forced tool choice")
        return Constraints(self._compiler.compile(grammar), structured=conversation[0].output_schema is not None)
