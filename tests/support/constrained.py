"""A request's constraint with no model: which replies it allows, and random replies written under it."""

import json
import random

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

from chat_models import NOT_SPECIAL, SPECIAL, write_chat_model
from samebits_chat_templates import CallArguments, CallStart, ChatTemplate, Field, from_openai_chat
from samebits_engine import Sampling
from samebits_server._generation.constraints import ConstraintBuilder

NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}

# Qwen's way of splitting words, in which punctuation joins the next word and the newlines after it.
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CORPUS = [
    "I need data.\n</think>\n\nSo, it is warm.\n\n<tool_call>\n<function=weather>\n<parameter=city>\nZürich 雨\n"
    '</parameter>\n</function>\n</tool_call>\n<function=clock>\n<function=calendar>\n<tool_call>{"name": "x"}}\n'
]


class Dialect:
    """A published template with a small tokenizer that merges as real ones do. Its tags are tokens, or else text."""

    def __init__(self, folder, template="qwen3_5_think", *, tags_are_tokens=True, **config):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        words = pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator([*_CORPUS, "\n\n"], trainer)
        tokenizer.add_special_tokens(SPECIAL)
        if tags_are_tokens:
            tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in NOT_SPECIAL])
        self.template = ChatTemplate.load(write_chat_model(folder, template, tokenizer, **config))
        self.tokenizer = self.template.tokenizer
        self.end = self.tokenizer.eos_id
        self.size = self.tokenizer.size + 20  # Models pad their vocabularies.
        self.builder = ConstraintBuilder(self.template, self.size, {self.end})
        self.is_xml = self.template.syntax.calls == "xml"

    def request(self, **fields):
        return ChatRequest(self, {"messages": [{"role": "user", "content": "Go."}]} | fields)

    def forced(self, *schemas, **fields):
        """A forced call of the tools `f0`, `f1`, ..., with no reasoning."""
        tools = [tool(f"f{index}", schema) for index, schema in enumerate(schemas)]
        return self.request(tools=tools, tool_choice="required", parallel_tool_calls=False, **NO_REASONING | fields)

    def call(self, name, arguments):
        """A call as the template renders it."""
        if not self.is_xml:
            call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
            return f"<tool_call>\n{call}\n</tool_call>"
        texts = {
            key: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
            for key, value in arguments.items()
        }
        parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    def spelled(self, text):
        """In ordinary tokens, even where it has a tag."""
        return [token for letter in text for token in self.tokenizer.encode(letter)]


class ChatRequest:
    def __init__(self, dialect, body):
        self.dialect, self.body = dialect, body
        self.chat = from_openai_chat(body)
        self.prompt = dialect.template.render(self.chat)
        self.constraints = dialect.builder.build(Field(body), Sampling(), (self.chat, self.prompt))
        self.start = self.constraints.factory

    def allowed(self, constraint):
        mask = constraint.allowed()
        return range(self.dialect.size) if mask is None else allowed_tokens(mask)

    def can_write(self, reply, *, end=True):
        """`reply` is text or tokens."""
        constraint = self.start()
        tokens = self.dialect.tokenizer.encode(reply) if isinstance(reply, str) else reply
        for token in [*tokens, self.dialect.end] if end else tokens:
            if token not in self.allowed(constraint):
                return False
            constraint.accept(token)
        return True

    def sample(self, seed, opening="", limit=600):
        """Random tokens after `opening`, with a taste for markup and for ending things. None if it runs too long."""
        generator, constraint, tokenizer = random.Random(seed), self.start(), self.dialect.tokenizer
        phrases = ['"', "}", "]", ",", "0", "1", "-", " ", "\n", "null", "true", "[", "{", "\n</parameter>\n"]
        phrases += ["\n</parameter>\n</function>", "</parameter>", "\n<parameter=a>\n", "</function>", "</tool_call>"]
        phrases = [[self.dialect.end], *map(tokenizer.encode, phrases)]
        tokens, wanted = [], tokenizer.encode(opening)
        while len(tokens) < limit:
            allowed = self.allowed(constraint)
            if not (wanted and wanted[0] in allowed):
                possible = [phrase for phrase in phrases if phrase[0] in allowed]
                likes = possible and generator.random() < 0.6
                wanted = list(generator.choice(possible)) if likes else [generator.choice(allowed)]
            if (token := wanted.pop(0)) == self.dialect.end:
                return tokens
            tokens.append(token)
            constraint.accept(token)
        return None

    def calls(self, tokens):
        """The names and arguments that the parser finds."""
        parser = self.dialect.template.token_parser(self.chat, self.prompt)
        calls = []
        for delta in [*(delta for token in tokens for delta in parser.push(token)), *parser.finish()]:
            if isinstance(delta, CallStart):
                calls.append([delta.name, ""])
            elif isinstance(delta, CallArguments):
                calls[-1][1] += delta.text
        return [(name, json.loads(arguments)) for name, arguments in calls]


def tool(name, schema, **fields):
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


def allowed_tokens(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def assert_rolls_back(constraint, tokens):
    """At each token, go up to three ahead and back again, as speculation does. Every mask must come back."""
    masks = []

    def mask():
        allowed = constraint.allowed()
        return None if allowed is None else allowed.tolist()

    for token in tokens:
        masks.append(mask())
        constraint.accept(token)
    constraint.rollback(len(tokens))
    for position, token in enumerate(tokens):
        for offset, draft in enumerate(drafts := tokens[position : position + 3]):
            assert mask() == masks[position + offset]
            constraint.accept(draft)
        constraint.rollback(len(drafts))
        constraint.accept(token)
