"""One loaded model, and the preparation of prompts and chats for it: rendering, tokenizing, images and grammars.

All of this can be slow, so it runs in worker threads and never on the event loop. It stops when the client leaves.
"""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from samebits_chat_templates import Chat, ChatTemplate, Field, ImageError, ImagePart, Prompt, SegmentCache
from samebits_engine import Engine, Request, Sampling

from .._errors import TOO_LONG, ApiError, prompt_too_long
from .._http.workers import check_client, expect_slow_work, retain
from .._images import Decoded, ImageFile, ImageOptions, ImageReader
from .._limits import (
    CHOICES,
    DECODED_SHARE,
    DETOKENIZED_BYTES,
    MESSAGES,
    REPLY_TOKENS,
    REQUEST_MEMORY,
    SALT_CHARACTERS,
    SEGMENTS_SHARE,
    TEXT_CHARACTERS,
    TOOLS,
    check_limit,
)
from .chat_history import ChatHistory, Turn
from .constraints import ConstraintBuilder, TokenIndex, without_spent_reasoning
from .live_model import LiveModel
from .placeholders import place_images
from .prompt_limit import PromptLimit
from .request import GenerationRequest
from .sampling_params import SamplingReader, read_stop_strings, sampling_for_each, seed_field
from .truncation import read_kept_tokens, truncate, truncate_chat

PROMPT_TOKEN_BYTES = 56
"""An integer object, and its places in the lists and arrays of the server and the engine."""
_CHOICE_BYTES, _CONSTRAINT_BYTES = 2**12, 2**16
_QUICK_MESSAGES, _QUICK_CHOICES = 256, 64
_DECODED_AT_ONCE = 2**14


class ModelService:
    def __init__(
        self,
        names: Sequence[str],
        engine: Engine,
        template: ChatTemplate,
        sampling: SamplingReader,
        role: str | None = None,
        index: TokenIndex | None = None,
        *,
        request_memory: int = REQUEST_MEMORY,
        max_reply_tokens: int = REPLY_TOKENS,
        allow_weight_updates: bool = False,
        image_options: ImageOptions | None = None,
    ) -> None:
        self.names = tuple(dict.fromkeys(names))
        """What /v1/models lists for the base model. It also serves any `model` that is not an adapter's name."""
        self.name = names[0]
        """The `model` of every reply that no adapter has computed."""
        self.role = role
        self.request_memory, self.max_reply_tokens = request_memory, max_reply_tokens
        self.engine = engine
        self.live, self.allow_weight_updates = LiveModel(engine), allow_weight_updates
        self.template = template
        self.tokenizer = template.tokenizer
        self.sampling = sampling
        self.images = ImageReader(engine, image_options or ImageOptions(), int(request_memory * DECODED_SHARE))
        self.segments = SegmentCache(int(request_memory * SEGMENTS_SHARE))
        self.history = ChatHistory(template.tokenizer)
        # Hashing a large vocabulary holds the GIL, so it is done at start-up, where it cannot stall a stream.
        self.template_fingerprint = template.fingerprint.as_json()
        self._end_tokens = engine.end_tokens | template.stop_ids
        self._constraints = ConstraintBuilder(template, engine.vocabulary, self._end_tokens, index)

    @property
    def render_settings(self) -> dict[str, object]:
        """All that decides which token ids a request becomes. Truncation depends on the context."""
        vision = self.engine.vision
        sizes = vision and attrs.asdict(vision, filter=attrs.filters.exclude("fingerprint"))
        return {"template": self.template_fingerprint, "max_model_len": self.engine.context_limit, "images": sizes}

    @property
    def render_fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.render_settings).encode()).hexdigest()

    def encode(self, texts: Sequence[str], body: Field, *, must_fit: bool = False) -> list[list[int]]:
        """With `must_fit`, a text is refused as soon as it exceeds the context, unless the request truncates it."""
        add_special_tokens = body["add_special_tokens"].flag(default=True)
        _check_characters(texts)
        limit, prompts = self._limit(body, must_fit), []
        for text in texts:
            prompts.append(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, progress=limit.progress))
            limit.add(len(prompts[-1]))
        return prompts

    def decode(self, prompts: Iterable[Sequence[int]], *, skip_special: bool = False) -> list[str]:
        """A token can be a hundred bytes long, so the texts have a limit together."""
        skipped = self.tokenizer.special_ids if skip_special else frozenset()
        texts, size = [], 0
        for prompt in prompts:
            spelled = bytearray()
            for start in range(0, len(prompt), _DECODED_AT_ONCE):
                check_client()
                tokens = prompt[start : start + _DECODED_AT_ONCE]
                spelled += b"".join(self.tokenizer.token_bytes(token) for token in tokens if token not in skipped)
                if size + len(spelled) > DETOKENIZED_BYTES:
                    raise ApiError(f"the text of the tokens is longer than the limit of {DETOKENIZED_BYTES} bytes")
            size += len(spelled)
            texts.append(spelled.decode(errors="replace"))
        retain(sum(map(sys.getsizeof, texts)))
        return texts

    def read_chat(self, body: Field, convert: Callable[..., Chat]) -> Chat:
        """`convert` is one of the library's converters."""
        vision = self.engine.vision
        try:
            shown = vision is not None and self.template.prints_images(vision.image_token)
            return convert(body, images=shown and self.images.can_get)
        except ImageError as error:
            cause = self.images.why_text_only if vision is None else "its chat template prints no images"
            raise ApiError(f"{error}, since {cause}", param=error.field) from None

    def render_request(
        self, chat: Chat, body: Field, max_tokens: int | None = None, *, must_fit: bool = False
    ) -> tuple[Chat, Prompt, dict[int, ImageFile]]:
        """The chat, its prompt and its images by position, after the fields of the request that change them.

        `must_fit` is as in `encode`.
        """
        kept = read_kept_tokens(body, self.engine.context_limit, max_tokens)
        chat = without_spent_reasoning(chat, body)
        check_limit("the number of messages", len(chat.messages), MESSAGES)
        check_limit("the number of tools", len(chat.tools) + sum(len(m.added_tools) for m in chat.messages), TOOLS)
        _check_characters(_texts(chat))
        if len(chat.messages) > _QUICK_MESSAGES:
            expect_slow_work()  # Some templates take quadratic time.
        files = self.images.measure([chat.images], read_salt(body)) if chat.images else {}

        def length(image: ImagePart) -> int:
            return files[image.data].tokens

        limit, vision = self._limit(body, must_fit), self.engine.vision
        placeholder = None if vision is None else vision.image_token
        prompt = self.template.render(
            chat,
            progress=limit.progress,
            placeholder=placeholder,
            image_length=length,
            cache=self.segments,
            cache_salt=str(body["cache_salt"].value or ""),  # Unchecked: routes that only count tokens take any.
        )
        limit.add(len(prompt.token_ids))
        prompt = truncate_chat(prompt, kept, self.tokenizer, length)
        return chat, prompt, {position: files[image.data] for position, image in prompt.images.items()}

    def prepare_prompts(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        body: Field,
        *,
        score: bool,
        field: Field,
        parameters: Field,
        images: Sequence[Sequence[ImagePart]] = (),
    ) -> GenerationRequest:
        """`field` holds the prompts, and `parameters` says how to sample: it is `body`, or an object in it.

        `images` has those of each prompt, if any has some.
        """
        kept = read_kept_tokens(parameters, self.engine.context_limit, sampling.max_tokens)
        files = self.images.measure(images, read_salt(body))
        limit, placed = PromptLimit(None), []
        for prompt, parts in zip(prompts, images or [()] * len(prompts), strict=True):
            own: dict[int, ImageFile] = {}
            tokens = prompt
            if parts:
                limit.add(sum(files[part.data].tokens for part in parts))
                placeholder = self.images.vision_for(parts[0]).image_token
                tokens, own = place_images(prompt, [files[part.data] for part in parts], placeholder, field)
            tokens, own = truncate(tokens, own, lambda file: file.tokens, kept)
            if not tokens:
                raise field.error("must have at least one token")
            self._check_fit(len(tokens), sampling)
            self.sampling.check_tokens(field, prompt)
            placed.append((Request(tuple(tokens), score_prompt=score), own))
        return self._prepare(placed, sampling, body, parameters, "stop")

    def prepare_chat(
        self, chat: Chat, sampling: Sampling, body: Field, *, stop_field: str = "stop", score: bool = False
    ) -> GenerationRequest:
        chat, prompt, images = self.render_request(chat, body, sampling.max_tokens, must_fit=True)
        self._check_fit(len(prompt.token_ids), sampling)
        retain(sys.getsizeof(prompt.text))
        request = Request(
            tuple(prompt.token_ids),
            fork=prompt.fork,
            anchors=prompt.anchors,
            score_prompt=score,
            tool_call_token=self.tokenizer.added_tokens.get(self.template.syntax.call_close),
        )
        return self._prepare([(request, images)], sampling, body, body, stop_field, (chat, prompt))

    def fixed_fingerprint(self, adapter: str | None, *, images: bool) -> str | None:
        """What will compute a request that has not begun. None if clients can change that."""
        if self.allow_weight_updates:
            return None
        return self.engine.fingerprint_for(adapter, images=images)

    def _limit(self, body: Field, must_fit: bool) -> PromptLimit:
        return PromptLimit(self.engine.context_limit if must_fit and not body["truncate_prompt_tokens"].given else None)

    def _check_fit(self, prompt_tokens: int, sampling: Sampling) -> None:
        """The engine would refuse the prompt too, but only after it has been copied and its grammar compiled."""
        check_client()
        if prompt_tokens + (sampling.max_tokens != 0) > self.engine.context_limit:
            raise prompt_too_long(prompt_tokens, self.engine.context_limit)

    def _prepare(
        self,
        placed: Sequence[tuple[Request, Mapping[int, ImageFile]]],
        sampling: Sampling,
        body: Field,
        parameters: Field,
        stop_field: str,
        conversation: tuple[Chat, Prompt] | None = None,
    ) -> GenerationRequest:
        """`placed` has each prompt's request, and its images by position."""
        check_limit("the number of choices (prompts times n)", choices := len(placed) * sampling.n, CHOICES, param="n")
        if choices > _QUICK_CHOICES:
            expect_slow_work()
        decoded = self.images.decode([file for _, files in placed for file in files.values()])
        requests = [_with_images(request, files, decoded) for request, files in placed]
        retain(choices * _CHOICE_BYTES + sum(len(request.prompt) for request in requests) * PROMPT_TOKEN_BYTES)
        if not sampling.ignore_eos:
            sampling = attrs.evolve(sampling, stop_token_ids=self._end_tokens.union(sampling.stop_token_ids))
        salt, adapter = read_salt(body), self.live.adapter_for(body["model"].value, self.names)
        turn = conversation and Turn.of(*conversation, salt, requests[0].images)
        divergence = self.history.divergence(turn, *conversation) if turn and conversation else None
        constraints = self._constraints.build(parameters, sampling, conversation)
        retain(choices * _CONSTRAINT_BYTES if constraints.factory else 0)
        prompts = [request.prompt for request in requests]
        samplings = sampling_for_each(prompts, sampling, seeded=seed_field(parameters).given)
        shared: dict[str, Any] = {"cache_salt": salt, "constraint": constraints.factory, "divergence": divergence}
        shared |= {"priority": body["priority"].optional_integer() or 0, "adapter": adapter}
        return GenerationRequest(
            engine_requests=tuple(
                attrs.evolve(request, sampling=own, **shared) for request, own in zip(requests, samplings, strict=True)
            ),
            conversation=conversation,
            turn=turn,
            images=tuple(decoded.values()),
            structured=constraints.structured,
            stop=read_stop_strings(parameters[stop_field]),
            include_stop=parameters["include_stop_str_in_output"].flag(default=parameters["no_stop_trim"].flag()),
            skip_special=parameters["skip_special_tokens"].flag(default=True),
        )


def _with_images(request: Request, files: Mapping[int, ImageFile], decoded: Mapping[ImageFile, Decoded]) -> Request:
    images = {position: decoded[file].image for position, file in files.items()}
    return attrs.evolve(request, images=images) if images else request


def read_salt(body: Field) -> str:
    salt = body["cache_salt"].optional_text() or ""
    check_limit("the length of cache_salt", len(salt), SALT_CHARACTERS, param="cache_salt")
    return salt


def _check_characters(texts: Iterable[str]) -> None:
    if (characters := sum(map(len, texts))) > TEXT_CHARACTERS:
        raise ApiError(f"prompt is too long: {characters} characters > {TEXT_CHARACTERS} maximum", code=TOO_LONG)


def _texts(chat: Chat) -> Iterator[str]:
    """Everything that a template may print, to estimate its length. `str(value)` is about as long as its JSON."""
    tools = [*chat.tools, *(tool for message in chat.messages for tool in message.added_tools)]
    yield from (str(tool.definition) for tool in tools)
    yield from map(str, chat.template_kwargs.values())
    for message in chat.messages:
        yield from filter(None, (message.content, message.reasoning, message.name, message.call_id))
        yield from message.removed_tools
        yield from (f"{call.id}{call.name}{call.arguments}" for call in message.calls)
