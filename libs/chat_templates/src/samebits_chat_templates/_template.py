"""`ChatTemplate`: a model's tokenizer and chat template, which together turn a chat into token ids and anchors.

Rendering is a pure function of the chat and the options. A `ChatTemplate` is immutable, and threads may share it.
"""

import contextlib
import datetime
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal

import attrs

from ._chat import Chat, ImagePart
from ._errors import ChatError, ImageError
from ._loading import read_model
from ._loading.model_files import ModelFiles
from ._parse.output_parser import OutputParser, TokenParser
from ._render import anchors
from ._render.capabilities import detect_capabilities
from ._render.images import Expansion, ImageMarks
from ._render.layout import Layout, lay_out, offers_tools
from ._render.renderer import Renderer
from ._render.replies import ReplyEscaper
from ._render.sandbox import PULSE, Sandbox, TemplateFailure
from ._stop_strings import StopStrings
from ._surrogates import replace_surrogates
from ._syntax import Syntax
from ._tokenizer.prompt_encoder import PromptEncoder, random_digits
from ._tokenizer.segment_cache import SegmentCache
from ._tokenizer.tokenizer import Tokenizer
from ._tokenizer.windows import Progress

RENDERING_VERSION = 1
"""Part of the fingerprint. Raise it when a request that was rendered correctly gives different tokens."""


@attrs.frozen
class RenderOptions:
    inline_system: Literal["in-place", "hoist"] = attrs.field(
        default="in-place", validator=attrs.validators.in_(("in-place", "hoist"))
    )
    date: datetime.date = datetime.date(2026, 1, 1)
    """The date given to templates that print today's date."""


@attrs.frozen
class Prompt:
    """A rendered chat. Positions count tokens, and are not rounded to any grid."""

    text: str
    token_ids: list[int]
    fork: int | None
    """Where the next turn branches off: before the generation prompt, or before a reply that is continued."""
    head_end: int | None
    """The end of the system prompt and tools."""
    loop_start: int | None
    """Before the first call of the tool loop that the chat ends in."""
    reasoning_open: bool
    """The text ends inside a reasoning block."""
    message_ends: tuple[int, ...] = attrs.field(default=(), kw_only=True, eq=False, repr=False)
    """About where each of the chat's messages ends. This is for reports, and decides no token."""
    images: Mapping[int, ImagePart] = attrs.field(factory=dict, kw_only=True)
    """By the position of each one's first token. `text` has one placeholder for each, and `token_ids` all of them."""

    @property
    def anchors(self) -> tuple[int, ...]:
        """The positions other than the fork that are worth a snapshot, in ascending order."""
        return tuple(sorted({anchor for anchor in (self.head_end, self.loop_start) if anchor and anchor != self.fork}))


@attrs.frozen
class Fingerprint:
    """Equal fingerprints give equal tokens for every request. The fields show which part differs."""

    tokenizer: str
    template: str
    options: str

    @property
    def digest(self) -> str:
        return _digest(self.tokenizer, self.template, self.options)

    def as_json(self) -> dict[str, str]:
        return {"digest": self.digest, **attrs.asdict(self)}


class ChatTemplate:
    """Make one with `load`."""

    def __init__(self, files: ModelFiles, options: RenderOptions) -> None:
        self._files = files
        self._options = options
        self._encoder = PromptEncoder(files.tokenizer)
        renderer = Renderer(Sandbox(files.template or "", options.date), files.named_tokens)
        self._capabilities = detect_capabilities(renderer)
        self._renderer = attrs.evolve(renderer, message_format=self._capabilities.message_format)
        self.tokenizer = Tokenizer(files.tokenizer, files.named_tokens.get("eos_token"), files.unused_ids)
        self.syntax: Syntax = self._capabilities.syntax
        self._replies = ReplyEscaper(self.tokenizer, self._encoder, self._capabilities)
        closing = self._encoder.encode(self._capabilities.after_reply.lstrip()).token_ids[:1]
        eos = [] if self.tokenizer.eos_id is None else [self.tokenizer.eos_id]
        self.stop_ids: frozenset[int] = self.tokenizer.special_ids.intersection(closing).union(eos)

    @classmethod
    def load(
        cls,
        model: str | Path,
        *,
        revision: str | None = None,
        template: str | Path | None = None,
        options: RenderOptions | None = None,
    ) -> "ChatTemplate":
        """Load from a folder, a GGUF file or a hub name.

        `revision` is a branch, tag or commit on the hub; a local model ignores it. `template` is a file that replaces
        the model's own template.
        """
        return cls(read_model(model, revision).with_template(template), options or RenderOptions())

    @property
    def source(self) -> str | None:
        """The template's Jinja text."""
        return self._files.template

    @property
    def named_tokens(self) -> Mapping[str, str]:
        """The special tokens by role, such as `eos_token`."""
        return self._files.named_tokens

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        options, tokenizer = self._options, self._files.tokenizer_digest or self.tokenizer.json
        return Fingerprint(
            tokenizer=_digest(tokenizer, repr(sorted(self._files.named_tokens.items()))),
            template=_digest((self._files.template or "").replace("\r\n", "\n").removesuffix("\n")),
            options=f"version={RENDERING_VERSION} inline_system={options.inline_system} date={options.date}",
        )

    def prints_images(self, placeholder: int) -> bool:
        """Whether the template prints this token for an image."""
        return self._encoder.encode(self._capabilities.sample_image).token_ids.count(placeholder) == 1

    def render(
        self,
        chat: Chat,
        *,
        progress: Progress | None = None,
        placeholder: int | None = None,
        image_length: Callable[[ImagePart], int] = lambda image: 1,
        cache: SegmentCache | None = None,
        cache_salt: str = "",
    ) -> Prompt:
        """A long chat calls `progress(tokens, share)` now and then, which may raise to stop the work.

        `tokens` have been found in that `share` of the text. Both are 0 while the template runs.

        A chat with images needs `placeholder`, the config's `image_token_id`. Each image gets `image_length(image)` of
        them.

        With a `cache`, text that was rendered before under the same `cache_salt` is not tokenized again.
        """
        if not self._files.template:
            raise ChatError("this model has no chat template")
        if not (images := chat.images):
            placeholder = None
        elif placeholder is None:
            raise ValueError("a chat with images needs the id of their placeholder token")
        elif not self.prints_images(placeholder):
            raise ImageError("the model's chat template prints no images", images[0].source)
        encoder = self._encoder if cache is None else self._encoder.with_cache(cache, cache_salt)
        try:
            prompt = self._render_with_query(chat, encoder, progress, placeholder)
        except TemplateFailure as failure:
            reason = replace_surrogates(self._encoder.unescape(str(failure)))
            raise ChatError(f"the model's chat template did not render this chat: {reason}", "messages") from None
        except RecursionError:
            raise ChatError("the request is nested too deeply") from None
        return _with_image_lengths(prompt, image_length, progress) if images else prompt

    def parser(self, chat: Chat, prompt: Prompt) -> OutputParser:
        """A parser for the text of one reply to this chat."""
        return OutputParser(self.syntax, chat.callable_tools, **_reply_options(chat, prompt))

    def token_parser(
        self,
        chat: Chat,
        prompt: Prompt,
        stop: Sequence[str] = (),
        *,
        structured: bool = False,
        skip_special: bool = True,
        include_stop: bool = False,
        min_tokens: int = 0,
    ) -> TokenParser:
        """A parser for the tokens of one reply to this chat.

        `structured` says that the answer is data although the chat has no output schema. The other options are those
        of `Detokenizer`, except that stop strings do not apply to reasoning.
        """
        return TokenParser(
            self.tokenizer,
            self.syntax,
            chat.callable_tools,
            StopStrings(stop, include=include_stop),
            skip_special=skip_special,
            min_tokens=min_tokens,
            **_reply_options(chat, prompt, structured),
        )

    def _render_with_query(
        self, chat: Chat, encoder: PromptEncoder, progress: Progress | None, placeholder: int | None
    ) -> Prompt:
        """Some templates refuse a chat that has no user turn, or that does not start with one."""
        try:
            return self._render(chat, encoder, progress, placeholder, empty_query=False)
        except TemplateFailure:
            if next((message.role for message in chat.messages if message.role != "system"), None) != "user":
                with contextlib.suppress(TemplateFailure):
                    return self._render(chat, encoder, progress, placeholder, empty_query=True)
            raise

    def _render(
        self,
        chat: Chat,
        encoder: PromptEncoder,
        progress: Progress | None,
        placeholder: int | None,
        *,
        empty_query: bool,
    ) -> Prompt:
        """Each image is one token here."""
        marks = ImageMarks()
        chat = marks.marked(chat)
        capabilities, encoder = self._capabilities, encoder.for_one_chat(progress)
        variables = {
            **capabilities.reasoning_variables(chat.thinking, chat.effort),
            **encoder.escape_json(chat.template_kwargs),
            PULSE: progress and functools.partial(progress, 0, 0.0),
        }
        renderer = attrs.evolve(self._renderer, variables={**self._renderer.variables, **variables}, marks=marks)
        has_calls = any(message.calls for message in chat.messages)
        needs_tools = offers_tools(chat) and (has_calls or chat.tool_choice != "none")
        if not capabilities.prints_tools and (needs_tools or (has_calls and not capabilities.prints_calls)):
            renderer = attrs.evolve(renderer, message_format=attrs.evolve(renderer.message_format, calls_in_text=True))
        hoist = self._options.inline_system == "hoist"
        replies = self._replies.using(encoder)
        layout = lay_out(chat, renderer, capabilities, encoder, replies, hoist=hoist, empty_query=empty_query)
        renderer = renderer.with_variables(tools=layout.tools or None)
        if chat.prefill:
            text = _render_prefill(layout, renderer)
        else:
            text = renderer.render(layout.messages, add_generation_prompt=chat.add_generation_prompt)
        encoded = encoder.encode(replace_surrogates(text))
        images = {} if placeholder is None else _find_images(layout, marks, encoded.token_ids, placeholder)
        fork = anchors.before_message(len(layout.messages) - chat.prefill, layout, renderer, encoded, encoder)
        loop_start = layout.loop_start and anchors.before_message(layout.loop_start, layout, renderer, encoded, encoder)
        head_end = anchors.end_of_system_prompt(layout, renderer, capabilities, encoded, encoder)
        return Prompt(
            text=encoder.unescape(encoded.text),
            token_ids=encoded.token_ids,
            fork=fork or None,
            head_end=head_end or None,
            loop_start=loop_start or None,
            reasoning_open=self._opens_reasoning(encoded.token_ids[fork:]),
            message_ends=anchors.message_ends(len(chat.messages), layout, encoded, head_end, marks, list(images)),
            images=images,
        )

    def _opens_reasoning(self, reply_start: list[int]) -> bool:
        opener, closer = self.syntax.reasoning_open, self.syntax.reasoning_close
        if opener is None or closer is None:
            return False
        if (closing := self.tokenizer.added_tokens.get(closer)) is None:
            return opener in self.tokenizer.decode(reply_start).rpartition(closer)[2]
        return opener in self.tokenizer.decode(reversed(list(takewhile(closing.__ne__, reversed(reply_start)))))


def _find_images(layout: Layout, marks: ImageMarks, token_ids: list[int], placeholder: int) -> dict[int, ImagePart]:
    images = [image for message in layout.messages for image in marks.images_in(message.content)]
    positions = [position for position, token in enumerate(token_ids) if token == placeholder]
    if len(positions) != len(images):
        raise TemplateFailure(f"it printed {len(positions)} image placeholders for {len(images)} images")
    return dict(zip(positions, images, strict=True))


def _with_image_lengths(prompt: Prompt, image_length: Callable[[ImagePart], int], progress: Progress | None) -> Prompt:
    expansion = Expansion({position: image_length(image) for position, image in prompt.images.items()})
    moved = expansion.moved
    if progress:
        progress(moved(len(prompt.token_ids)), 1.0)
    return attrs.evolve(
        prompt,
        token_ids=expansion.expanded(prompt.token_ids),
        fork=prompt.fork and moved(prompt.fork),
        head_end=prompt.head_end and moved(prompt.head_end),
        loop_start=prompt.loop_start and moved(prompt.loop_start),
        message_ends=tuple(map(moved, prompt.message_ends)),
        images={moved(position): image for position, image in prompt.images.items()},
    )


def _reply_options(chat: Chat, prompt: Prompt, structured: bool = False) -> dict[str, bool]:
    return {
        "in_reasoning": prompt.reasoning_open,
        "continues": chat.prefill and bool(chat.messages[-1].content or chat.messages[-1].reasoning),
        "structured": structured or chat.output_schema is not None,
    }


def _render_prefill(layout: Layout, renderer: Renderer) -> str:
    """Render up to the end of the last message's content or, if it has none, of its reasoning."""
    *history, reply = layout.messages
    end = random_digits()
    # The trailing space detects a template that trims messages. If it does, the prefill is trimmed too.
    if reply.content:
        reply = attrs.evolve(reply, content=f"{reply.content}{end} ")
    elif reply.reasoning:
        reply = attrs.evolve(reply, reasoning=f"{reply.reasoning}{end} ")
    else:
        return renderer.render(history)
    text, found, rest = renderer.render([*history, reply], add_generation_prompt=False).partition(end)
    if not found:
        raise TemplateFailure("it leaves out the message that is to be continued")
    return text if rest.startswith(" ") else text.rstrip()


def _digest(*texts: str) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode())
        digest.update(b"\0")
    return digest.hexdigest()[:32]
