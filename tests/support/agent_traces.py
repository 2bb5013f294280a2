"""Synthetic traces of coding agents, and their replay on the real scheduler and prefix cache.

A trace is a list of turns with fixed arrival steps. The back end computes nothing, so a replay counts only what is
reused. Replies are short, since their length changes the time that a replay takes and little else.
"""

import heapq
import random
from array import array
from collections import defaultdict, deque

import attrs

from fake_backend import INFO
from samebits_engine import EngineOptions, Finished, Request, Sampling, Started, Token
from samebits_engine._backend import StepOutput
from samebits_engine._config import resolve_config
from samebits_engine._scheduler.scheduler import Scheduler
from samebits_engine._scheduler.sequence import make_sequences

PAGE = INFO.page_tokens
SYSTEM_TOKENS = 512
_REPLY_TOKEN, _GENERATION_PROMPT = 7, [1, 2, 3]


@attrs.frozen
class Turn:
    chat: int
    arrival: int
    prompt: array
    output_tokens: int
    calls_tool: bool = False

    @property
    def end(self):
        return self.arrival + self.output_tokens


@attrs.frozen(kw_only=True)
class Workload:
    """Each of `agents` runs chats one after another. `pause(chance, agent)` is the steps between two turns.

    With `person`, a tenth of the replies and the last of each chat call no tool, and the pause is that much longer.
    """

    pause: object
    person: float | None = None
    agents: int = 32
    turns: int = 1500
    mean_turns: float = 25
    """Of a chat; their number is geometric."""
    one_shots: float = 0
    """Unrelated single requests for each turn."""
    replies_kept: bool = True
    """Whether the next prompt repeats the reply's tokens."""

    def trace(self, seed):
        chance, turns, chats = random.Random(seed), [], iter(range(10**9))

        def words(mean):
            return array("I", chance.choices(range(10, 100), k=1 + round(chance.gammavariate(2, mean / 2))))

        system, ask = array("I", chance.choices(range(10, 100), k=SYSTEM_TOKENS)), array("I", _GENERATION_PROMPT)
        ready = [(chance.randrange(self.pause(chance, agent) + 1), agent, None, None) for agent in range(self.agents)]
        heapq.heapify(ready)
        while len(turns) < self.turns:
            step, agent, chat, history = heapq.heappop(ready)
            if chat is None:
                chat, history = next(chats), system + words(1500)
            last = chance.random() < 1 / self.mean_turns
            calls_tool = self.person is not None and not last and chance.random() > 0.1
            turns.append(turn := Turn(chat, step, history + ask, chance.randint(8, 40), calls_tool))
            reply = ask + array("I", [_REPLY_TOKEN] * turn.output_tokens) if self.replies_kept else words(20)
            pause = round(self.pause(chance, agent) * (1 if calls_tool or self.person is None else self.person))
            following = (None, None) if last else (chat, history + reply + words(200))
            heapq.heappush(ready, (turn.end + 1 + pause, agent, *following))
            if chance.random() < self.one_shots:
                turns.append(Turn(next(chats), step, system + words(1500) + ask, chance.randint(8, 40)))
        return turns


class _NoModel:
    info = attrs.evolve(INFO, context=2**17)
    _output = StepOutput(sampled=Token(_REPLY_TOKEN, 0.0))

    def begin(self, slot, snapshot):
        pass

    def forward(self, chunks):
        return [StepOutput() if chunk.sample is None else self._output for chunk in chunks]


def replay(turns, snapshot_bytes=INFO.snapshot_bytes, **options):
    """The tokens that each turn reused. One whose chat's last turn is still under way arrives when that ends."""
    backend = _NoModel()
    backend.info = attrs.evolve(backend.info, snapshot_bytes=snapshot_bytes)
    config = resolve_config(backend.info, EngineOptions(chunk_tokens=2**17, **options), 2**50)
    scheduler, reused = Scheduler(backend, config), [0] * len(turns)
    coming, due, indices = deque(range(len(turns))), defaultdict(deque), {}

    def submit(index):
        turn = turns[index]
        fork, sampling = len(turn.prompt) - len(_GENERATION_PROMPT), Sampling(max_tokens=turn.output_tokens)
        closer = _REPLY_TOKEN if turn.calls_tool else None  # Every reply is made of this one token.
        request = Request(turn.prompt, sampling, fork=fork, anchors=[SYSTEM_TOKENS], tool_call_token=closer)
        [seq] = make_sequences([request], config)
        indices[seq] = index
        scheduler.add([seq])

    step = 0
    while coming or scheduler.busy:
        step = step + 1 if scheduler.busy else turns[coming[0]].arrival
        while coming and turns[coming[0]].arrival <= step:
            (chat := due[turns[coming[0]].chat]).append(coming.popleft())
            if len(chat) == 1:
                submit(chat[0])
        scheduler.step()
        for seq, event in scheduler.take_events():
            if isinstance(event, Started):
                reused[indices[seq]] = event.cache_report.cached_tokens
            elif isinstance(event, Finished):
                assert event.error is None, event.error
                (chat := due[turns[indices.pop(seq)].chat]).popleft()
                if chat:
                    submit(chat[0])
    scheduler.audit()
    return reused
