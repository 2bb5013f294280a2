"""Reads every field of a request that limits which tokens may be sampled, and builds the engine's constraint."""

import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Set

import attrs

from samebits_chat_templates import Chat, ChatError, ChatTemplate, Field, Prompt
from samebits_engine import Constraint, Sampling

from ..._http.workers import check_client, expect_slow_work, retain
from .bad_words import BadWords, read_bad_words
from .call_grammar import CallGrammar, is_enforced
from .deep_stack import on_deep_stack
from .lark import Rules
from .masks import Intersection, Vocabulary
from .matcher import CompiledGrammar
from .output_format import OutputFormat, read_output_format
from .reply_grammar import may_reason, reply_grammar
from .strict_calls import StrictCalls
from .thinking_budget import ThinkingBudget, read_budget, written_reasoning
from .token_index import TokenIndex

_Factory = Callable[[], Constraint]
_Conversation = tuple[Chat, Prompt]

_CACHED_GRAMMARS = 16


@attrs.frozen
class Constraints:
    factory: _Factory | None = None
    structured: bool = False
    """The answer is data in a given format, so tags in it are text."""


class ConstraintBuilder:
    """Threads may share it."""

    def __init__(
        self, template: ChatTemplate, vocabulary: int, end_tokens: Set[int], index: TokenIndex | None = None
    ) -> None:
        self._template = template
        self._vocabulary = Vocabulary(index or TokenIndex(template), vocabulary, frozenset(end_tokens))
        self._lock = threading.Lock()
        self._grammars = OrderedDict[bytes, CompiledGrammar]()

    def build(self, body: Field, sampling: Sampling, conversation: _Conversation | None) -> Constraints:
        """`sampling` has all its stop tokens. `conversation` is None for raw prompts."""
        chat = conversation[0] if conversation else None
        output = read_output_format(body, chat)
        forced = chat is not None and chat.tool_choice == "required"
        if forced or output:
            self._check_enforceable(body, sampling, chat, None if forced else output)
            factory: _Factory | None = self._whole_reply(None if forced else output, conversation)
        else:
            factory = self._strict_calls(chat) if chat else None
        if budget := self._budget(body, conversation, calls=not (forced or output)):
            factory = _both(factory, budget)
        if endings := read_bad_words(body["bad_words"], self._template.tokenizer):
            conflict = "bad_words forbids every token that the output can continue with"
            factory = _both(factory, functools.partial(BadWords, endings, self._vocabulary), conflict)
        return Constraints(factory, structured=output is not None)

    def _check_enforceable(
        self, body: Field, sampling: Sampling, chat: Chat | None, output: OutputFormat | None
    ) -> None:
        """`output` is None for a forced call."""
        field = output.field if output else "tool_choice"
        if sampling.ignore_eos:
            raise body["ignore_eos"].error("cannot be combined with an output format or a forced tool choice")
        if not self._vocabulary.end_tokens:
            raise ChatError("cannot be enforced, because the model names no end token", field)
        if chat is not None and chat.prefill:
            raise ChatError("cannot be enforced on a final assistant message that is continued", field)
        if chat is not None and output is None and not (chat.callable_tools and self._template.syntax.calls):
            lack = "this model's template has no tool calls" if chat.callable_tools else "no tool can be called"
            raise ChatError(f"forces a call, but {lack}", field)

    def _whole_reply(self, output: OutputFormat | None, conversation: _Conversation | None) -> _Factory:
        key: list[object] = [output]
        if conversation is not None:
            chat, prompt = conversation
            reasoning = may_reason(prompt, self._template), prompt.reasoning_open
            key += [chat.callable_tools, chat.parallel_calls, chat.forced_tool, reasoning]
        write = functools.partial(reply_grammar, output, conversation, self._template)
        return self._compiled(key, write, output.field if output else "tools").start

    def _strict_calls(self, chat: Chat) -> _Factory | None:
        tools, syntax = chat.callable_tools, self._template.syntax
        if not (tools and syntax.calls) or (chat.allowed_tools is None and not any(map(is_enforced, tools))):
            return None
        forbidden = sorted({tool.name for tool in chat.tools} - {tool.name for tool in tools})

        def write() -> str:
            rules = Rules()
            return rules.grammar(CallGrammar(self._template, rules).opened_call(tools, forbidden))

        grammar = self._compiled((tools, forbidden), write, "tools")
        return functools.partial(StrictCalls, grammar, self._vocabulary, syntax)

    def _budget(self, body: Field, conversation: _Conversation | None, *, calls: bool) -> _Factory | None:
        field, syntax = read_budget(body), self._template.syntax
        if field is None or syntax.reasoning_close is None:
            return None
        if conversation is None:
            raise field.error("needs a chat API: the output of a raw prompt is not split into reasoning and answer")
        chat, prompt = conversation
        in_answer = chat.prefill and bool(chat.messages[-1].content) and not prompt.reasoning_open
        if in_answer or not may_reason(prompt, self._template):
            return None
        written, calls = written_reasoning(prompt, self._template), calls and bool(chat.callable_tools)
        return functools.partial(ThinkingBudget, field.integer(), self._vocabulary, syntax, written, calls=calls)

    def _compiled(self, source: object, write: Callable[[], str], field: str) -> CompiledGrammar:
        """Agents send the same tools with every turn, so the latest grammars are kept, by what they are made from."""
        key = hashlib.sha256(ascii(source).encode()).digest()
        with self._lock:
            if key in self._grammars:
                self._grammars.move_to_end(key)
                return self._grammars[key]
        expect_slow_work()
        check_client()
        grammar = on_deep_stack(lambda: CompiledGrammar(write(), self._vocabulary, field))
        retain(grammar.size)
        with self._lock:
            self._grammars[key] = grammar
            if len(self._grammars) > _CACHED_GRAMMARS:
                self._grammars.popitem(last=False)
        return grammar


def _both(first: _Factory | None, second: _Factory, conflict: str | None = None) -> _Factory:
    return second if first is None else lambda: Intersection(first(), second(), conflict)
