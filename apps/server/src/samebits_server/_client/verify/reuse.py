"""Prefix cache checks: the next turn of a chat must not recompute its history.

Each check begins with a history that the server has never seen. The replies in it are scripted, so only the first
request's prompt is expected to be cached. The token counts are those that the server reports.
"""

from collections.abc import Sequence

from .findings import Finding, NotObservedError, Reuse, Verdict
from .probe import CacheScope, Json, Probe, Usage

_ALLOWANCE = 128
"""Tokens that may be computed again: the generation prompt, and the rest of a block."""
_SYSTEM_WORDS, _TASK_WORDS, _NOTE_WORDS, _REMARK_WORDS = 250, 450, 100, 8


class _Chat:
    def __init__(self, probe: Probe) -> None:
        self._probe, self._cache = probe, CacheScope()
        opening = [probe.message("system", _SYSTEM_WORDS), probe.message("user", _TASK_WORDS)]
        self.first = probe.chat(opening, self._cache)
        if self.first.cached > _ALLOWANCE:
            raise NotObservedError("the history was cached before the check began")
        self._history = [*opening, probe.message("assistant", _REMARK_WORDS)]

    def send(self, messages: Sequence[Json]) -> Usage:
        return self._probe.chat([*self._history, *messages], self._cache)

    def judge(self, messages: Sequence[Json], usage: Usage) -> Finding:
        # After a miss, repeat the request to learn whether the server caches at all. A repeat sent any earlier
        # could create the very snapshot that this check looks for.
        if not usage.cached and not self.send(messages).cached:
            raise NotObservedError("nothing was reused, even for a repeat")
        again = max(self.first.prompt_tokens - usage.cached, 0)
        reuse = Reuse(usage.prompt_tokens, usage.prompt_tokens - usage.cached, again)
        detail = f"{reuse.computed} of {reuse.prompt_tokens} prompt tokens computed, {again} of them again"
        return Finding(Verdict.FAILED if again > _ALLOWANCE else Verdict.PASSED, detail, reuse=reuse)


def next_turn(probe: Probe) -> Finding:
    chat, turn = _Chat(probe), [probe.message("user", _NOTE_WORDS)]
    return chat.judge(turn, chat.send(turn))


def sibling(probe: Probe) -> Finding:
    """After a second turn, a different message is sent in place of that turn."""
    chat, other = _Chat(probe), [probe.message("user", _NOTE_WORDS)]
    chat.send([probe.message("user", _TASK_WORDS)])
    return chat.judge(other, chat.send(other))


def inline_system(probe: Probe) -> Finding:
    chat, turn = _Chat(probe), [probe.message("system", _NOTE_WORDS), probe.message("user", _REMARK_WORDS)]
    usage = chat.send(turn)
    if usage.prompt_tokens - chat.first.prompt_tokens < _NOTE_WORDS:
        raise NotObservedError("the system message was left out of the prompt")
    return chat.judge(turn, usage)
