"""One loaded model, and the preparation of prompts and chats for it: rendering, tokenizing and compiling grammars.

All of this can be slow, so it runs in worker threads and never on the event loop.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from samebits_chat_templates import Chat, ChatTemplate, Field, Prompt
from samebits_engine import Engine, Request, Sampling

from .._errors import TOO_LONG, ApiError
from .._heap import release_freed_memory
from .._limits import CHOICES, MESSAGES, TEXT_CHARACTERS, TOOLS, check_limit
from .chat_history import ChatHistory, Turn
from .constraints import ConstraintBuilder, TokenIndex, without_spent_reasoning
from .request import GenerationRequest
from .sampling_params import SamplingReader, read_stop_strings, sampling_for_each
from .truncation import read_kept_tokens, truncate_chat

_LARGE_TEXT_CHARACTERS = 1_000_000


class ModelService:
    def __init__(
        self,
        names: Sequence[str],
        engine: Engine,
        template: ChatTemplate,
        sampling: SamplingReader,
        role: str | None = None,
        index: TokenIndex | None = None,
    ) -> None:
        self.names = tuple(dict.fromkeys(names))
        """What /v1/models lists. A request is served whatever `model` it names."""
        self.name = names[0]
        """The `model` of every reply."""
        self.role = role
        self.engine = engine
        self.template = template
        self.tokenizer = template.tokenizer
        self.sampling = sampling
        self.history = ChatHistory(template.tokenizer)
        # Hashing a large vocabulary holds the GIL, so it is done at start-up, where it cannot stall a stream.
        self.template_fingerprint = template.fingerprint.as_json()
        self._end_tokens = engine.end_tokens | template.stop_ids
        self._constraints = ConstraintBuilder(template, engine.vocabulary, self._end_tokens, index)
        self._large_text = threading.Lock()

    def encode(self, texts: Sequence[str], body: Field) -> list[list[int]]:
        add_special_tokens = body["add_special_tokens"].flag(default=True)
        with self._limit_tokenizing(texts):
            return [self.tokenizer.encode(text, add_special_tokens=add_special_tokens) for text in texts]

    def render(self, chat: Chat) -> Prompt:
        check_limit("the number of messages", len(chat.messages), MESSAGES)
        check_limit("the number of tools", len(chat.tools) + sum(len(m.added_tools) for m in chat.messages), TOOLS)
        with self._limit_tokenizing(_texts(chat)):
            return self.template.render(chat)

    def render_request(self, chat: Chat, body: Field, max_tokens: int | None = None) -> tuple[Chat, Prompt]:
        """The chat and its prompt, after the fields of the request that change them."""
        kept = read_kept_tokens(body, self.engine.context_limit, max_tokens)
        chat = without_spent_reasoning(chat, body)
        return chat, truncate_chat(self.render(chat), kept, self.tokenizer)

    def prepare_prompts(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, body: Field, *, score: bool
    ) -> GenerationRequest:
        kept = read_kept_tokens(body, self.engine.context_limit, sampling.max_tokens)
        for prompt in prompts:
            if not prompt:
                raise body["prompt"].error("must have at least one token")
            self.sampling.check_tokens(body["prompt"], prompt)
        requests = [Request(tuple(prompt[kept]), score_prompt=score) for prompt in prompts]
        return self._prepare(requests, sampling, body, "stop")

    def prepare_chat(
        self, chat: Chat, sampling: Sampling, body: Field, *, stop_field: str = "stop", score: bool = False
    ) -> GenerationRequest:
        chat, prompt = self.render_request(chat, body, sampling.max_tokens)
        request = Request(tuple(prompt.token_ids), fork=prompt.fork, anchors=prompt.anchors, score_prompt=score)
        return self._prepare([request], sampling, body, stop_field, (chat, prompt))

    @contextlib.contextmanager
    def _limit_tokenizing(self, texts: Iterable[str]) -> Iterator[None]:
        """Tokenizing takes a second and about 150 MB per megabyte of text, so large texts go one at a time."""
        characters = sum(map(len, texts))
        if characters > TEXT_CHARACTERS:
            raise ApiError(f"prompt is too long: {characters} characters > {TEXT_CHARACTERS} maximum", code=TOO_LONG)
        if characters <= _LARGE_TEXT_CHARACTERS:
            yield
            return
        with self._large_text:
            yield
            release_freed_memory()

    def _prepare(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        body: Field,
        stop_field: str,
        conversation: tuple[Chat, Prompt] | None = None,
    ) -> GenerationRequest:
        check_limit("the number of choices (prompts times n)", len(requests) * sampling.n, CHOICES, param="n")
        if not sampling.ignore_eos:
            sampling = attrs.evolve(sampling, stop_token_ids=self._end_tokens.union(sampling.stop_token_ids))
        salt = body["cache_salt"].optional_text() or ""
        turn = conversation and Turn.of(*conversation, salt)
        divergence = self.history.divergence(turn, *conversation) if turn and conversation else None
        constraints = self._constraints.build(body, sampling, conversation)
        samplings = sampling_for_each([request.prompt for request in requests], sampling, seeded=body["seed"].given)
        shared: dict[str, Any] = {"cache_salt": salt, "constraint": constraints.factory, "divergence": divergence}
        return GenerationRequest(
            engine_requests=tuple(
                attrs.evolve(request, sampling=own, **shared) for request, own in zip(requests, samplings, strict=True)
            ),
            conversation=conversation,
            turn=turn,
            structured=constraints.structured,
            stop=read_stop_strings(body[stop_field]),
            include_stop=body["include_stop_str_in_output"].flag(default=body["no_stop_trim"].flag()),
            skip_special=body["skip_special_tokens"].flag(default=True),
        )


def _texts(chat: Chat) -> Iterator[str]:
    """Everything that a template may print, to estimate its length. `str(value)` is about as long as its JSON."""
    tools = [*chat.tools, *(tool for message in chat.messages for tool in message.added_tools)]
    yield from (str(tool.definition) for tool in tools)
    yield from map(str, chat.template_kwargs.values())
    for message in chat.messages:
        yield from filter(None, (message.content, message.reasoning, message.name, message.call_id))
        yield from message.removed_tools
        yield from (f"{call.id}{call.name}{call.arguments}" for call in message.calls)
