"""`samebits-template check`: tests whether each turn is a token prefix of the next.

A turn is a request together with its reply, which is what a server has in its prefix cache. A file may hold whole
conversations, which are split before each reply, or the successive requests of one, as a client sent them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import attrs

from .._chat import Chat, Message, Tool
from .._errors import ChatError
from .._prefixes import common_prefix_length
from .._render.described_tools import describe_tools
from .._template import ChatTemplate
from .differences import around
from .inputs import CommandError, Request


@attrs.frozen
class Conversation:
    name: str
    turns: Sequence[Chat]


@attrs.frozen
class Break:
    turn: int
    """The turn, counted from 1, that is not a prefix of the next."""
    position: int
    fork: int
    computed: Sequence[int]
    following: Sequence[int]

    @property
    def lost(self) -> int:
        return len(self.computed) - self.position


def conversations(requests: Sequence[Request]) -> list[Conversation]:
    found: list[Conversation] = []
    for request in requests:
        # Clients interleave side requests, such as for a title, with those of the conversation.
        for index in reversed(range(len(found))):
            if _continues(found[index].turns[-1], request):
                found[index] = attrs.evolve(found[index], turns=[*found[index].turns, request.chat])
                break
        else:
            found.append(Conversation(request.name, [*_earlier_turns(request.chat), request.chat]))
    if all(len(conversation.turns) < 2 for conversation in found):
        raise CommandError("there is nothing to check: no conversation here has a second turn")
    return found


def _continues(earlier: Chat, request: Request) -> bool:
    """A request continues another if it has the reply to it, and keeps at least one of its messages."""
    before, after = ([m for m in chat.messages if m.role != "system"] for chat in (earlier, request.chat))
    has_reply = len(after) > len(before) and after[len(before)].role == "assistant"
    return has_reply and any(old == new for old, new in zip(before, after, strict=False))


def _earlier_turns(chat: Chat) -> Iterator[Chat]:
    asked = False
    for index, message in enumerate(chat.messages):
        if message.role == "assistant" and asked and not (chat.prefill and index == len(chat.messages) - 1):
            yield attrs.evolve(chat, messages=chat.messages[:index], prefill=False)
        asked = message.role in ("user", "tool") or (asked and message.role == "system")


def breaks(template: ChatTemplate, conversation: Conversation) -> Iterator[Break]:
    prompts = (template.render(chat) for chat in conversation.turns)
    for turn, (prompt, following) in enumerate(pairwise(prompts), start=1):
        fork = prompt.fork or 0
        answered = _up_to_end_of_reply(template, _with_reply(*conversation.turns[turn - 1 : turn + 1]))
        # If adding the reply changes the earlier text, only the prompt is known to be in a server's cache.
        computed = answered if answered[:fork] == prompt.token_ids[:fork] else prompt.token_ids[:fork]
        if (position := common_prefix_length(computed, following.token_ids)) < len(computed):
            yield Break(turn, position, fork, computed, following.token_ids)


def _up_to_end_of_reply(template: ChatTemplate, chat: Chat) -> list[int]:
    """The chat's tokens without the end-of-turn tokens, which are never fed to the model."""
    other = attrs.evolve(chat, messages=(Message("user", "?"), Message("assistant", "\N{SNOWMAN}")))
    token_ids, other_ids = template.render(chat).token_ids, template.render(other).token_ids
    return token_ids[: len(token_ids) - common_prefix_length(token_ids[::-1], other_ids[::-1])]


def _with_reply(chat: Chat, following: Chat) -> Chat:
    """The chat plus its reply, if the following request contains one."""
    answered = sum(message.role == "assistant" for message in chat.messages)
    replies = [message for message in following.messages if message.role == "assistant"]
    messages = (*chat.messages, *replies[answered : answered + 1])
    return attrs.evolve(chat, messages=messages, prefill=False, add_generation_prompt=False)


def print_report(template: ChatTemplate, checked: Sequence[Conversation]) -> bool:
    """Print every break, and return whether there was none."""
    kept = True
    for conversation in checked:
        try:
            found = list(breaks(template, conversation))
        except ChatError as error:
            print(f"{conversation.name}: refused: {error}")
            kept = False
            continue
        steps = len(conversation.turns) - 1
        print(f"{conversation.name}: {steps - len(found)} of {steps} turns are a prefix of the next")
        for gap in found:
            where = "in the prompt" if gap.position < gap.fork else "in the reply"
            print(f"  turn {gap.turn} breaks at token {gap.position}, {where}: {gap.lost} tokens lost")
            print(f"    turn {gap.turn}: {around(gap.computed, gap.position, template.tokenizer)}")
            print(f"    turn {gap.turn + 1}: {around(gap.following, gap.position, template.tokenizer)}")
        kept = kept and not found
    return kept


def print_table(templates: Iterable[tuple[str, ChatTemplate]], checked: Sequence[Conversation]) -> bool:
    """Print a Markdown table, with one row for all the templates that behave alike."""
    rows: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, template in templates:
        rows[*(_verdict(template, conversation) for conversation in checked), _tool_support(template)].append(name)
    header = ["Templates", *(conversation.name for conversation in checked), "tools"]
    for cells in [header, ["---"] * len(header), *([", ".join(names), *row] for row, names in sorted(rows.items()))]:
        print(f"| {' | '.join(cells)} |")
    return all(set(row[:-1]) == {"kept"} for row in rows)


def _verdict(template: ChatTemplate, conversation: Conversation) -> str:
    try:
        found = list(breaks(template, conversation))
    except ChatError:
        return "refused"
    if not found:
        return "kept"
    return "prompt lost" if any(gap.position < gap.fork for gap in found) else "reply lost"


def _tool_support(template: ChatTemplate) -> str:
    if not template.syntax.calls:
        return "calls stay text"
    tool = Tool("a_tool", "A tool.", {"type": "object", "properties": {}})
    try:
        text = template.render(Chat((Message("user", "?"),), (tool,))).text
    except ChatError:
        return "refused"
    form = template.syntax.calls
    parsed = f"{'Python' if form == 'python' else form.upper()} calls parsed"
    return f"described; {parsed}" if describe_tools([tool.definition]) in text else parsed
