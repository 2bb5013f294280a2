"""The workloads of the simulation. Each gives the requests of one submission at a time, and hears what was generated.

No prompt has more than 150 tokens, so that each fits the smallest pool.
"""

import functools

import attrs
import numpy as np

from fake_backend import VISION, fake_image
from stepping import request


class InjectedError(Exception):
    pass


class Choosy:
    """A constraint that forbids the token before. After `most` tokens it raises, or else allows nothing."""

    def __init__(self, most, raises):
        self.tokens, self.most, self.raises = [0], most, raises

    def allowed(self):
        if len(self.tokens) <= self.most:
            return np.array([0b111111 & ~(1 << self.tokens[-1])], np.int32)
        if self.raises:
            raise InjectedError
        return np.zeros(1, np.int32)

    def accept(self, token):
        self.tokens.append(token)

    def rollback(self, count):
        del self.tokens[-count:]


def with_images(asked):
    """Puts an image after each 3 that follows a 2, of a shape that the token before gives.

    Prompts that share a prefix get the same placeholders, but their first images differ by seed and length.
    """
    prompt, images, position = list(asked.prompt), {}, 3
    while position < len(prompt):
        width, height = [(1, 1), (2, 1), (1, 2), (3, 2), (2, 3), (7, 4)][prompt[position - 3] % 6]
        if prompt[position - 2 : position] == [2, 3] and position + width * height <= len(prompt):
            images[position] = fake_image(0 if images else asked.sampling.seed + len(prompt) // 60, width, height)
            prompt[position : position + width * height] = [VISION["vision"].image_token] * (width * height)
            position += width * height - 1
        position += 1
    return attrs.evolve(asked, prompt=prompt, images=images)


class Mixed:
    """Every kind of request, on prefixes of recent ones."""

    def __init__(self, chance):
        self.chance, self.known = chance, [[]]

    def words(self, count):
        return self.chance.choices(range(1, 6), k=count)

    def hear(self, choice):
        self.known.append([*choice.request.prompt, *choice.output])

    def submission(self):
        chance = self.chance
        prefix = chance.choice(self.known[-8:])[: chance.choice([110, 110, chance.randint(0, 110)])]
        prompt = prefix + self.words(chance.choice([0, 1, 7, 20, 40])) or [1]
        self.known.append(prompt)
        constraint = functools.partial(Choosy, chance.randrange(30), raises=chance.random() < 0.7)
        asked = request(
            prompt,
            chance.choice([0, 1, 3, 9, 9, 30]) if len(prompt) <= 130 else 9,
            sampling={
                "n": chance.choice([1, 1, 1, 3]),
                "temperature": chance.choice([0, 1]),
                "presence_penalty": chance.choice([0, 1]),
                "ignore_eos": chance.random() < 0.5,
                "seed": chance.randrange(2),
                "top_logprobs": chance.choice([0, 0, 2]),
            },
            fork=chance.choice([None, chance.randint(0, len(prompt))]),
            anchors=[chance.randint(0, len(prompt)) for _ in range(chance.randrange(3))],
            cache_salt=chance.choice(["", "", "", "other"]),
            constraint=chance.choice([None, None, constraint]),
            score_prompt=chance.random() < 0.15,
            priority=chance.choice([0] * 8 + [-1, 1]),
        )
        return [asked]


class Agents(Mixed):
    """Chats on one system prompt that take turns. Some repeat their replies, and some rewrite them."""

    def __init__(self, chance):
        super().__init__(chance)
        self.system, self.turns, self.replies = self.words(16), [None] * chance.choice([3, 6, 10]), {}

    def hear(self, choice):
        self.replies[choice.request.prompt] = choice.output

    def submission(self):
        last = self.turns.pop(0)
        if last is None or len(last.prompt) > 120:
            history = self.system + self.words(self.chance.choice([10, 40]))
        elif self.chance.random() < 0.7:
            history = [*last.prompt, *self.replies.get(last.prompt, ()), *self.words(8)]
        else:
            history = [*last.prompt[: last.fork], *self.words(12)]
        fields = {"fork": len(history), "anchors": [len(self.system)], "tool_call_token": 2}
        self.turns.append(request([*history, 1, 1], self.chance.choice([2, 5, 9]), **fields))
        return self.turns[-1:]


class MultipleChoice(Mixed):
    """Scored endings of a question, after one of a few heads."""

    def __init__(self, chance):
        super().__init__(chance)
        self.heads = [self.words(chance.randint(20, 90)) for _ in range(2)]

    def submission(self):
        chance = self.chance
        question = chance.choice(self.heads) + self.words(chance.choice([0, 3, 20]))
        sampling = {"top_logprobs": chance.choice([0, 1, 1, 3]), "n": chance.choice([1, 1, 1, 2])}
        endings = [self.words(chance.choice([1, 1, 6])) for _ in range(chance.choice([1, 4]))]
        return [request(question + end, chance.randrange(2), score_prompt=True, sampling=sampling) for end in endings]


class Crowd(Mixed):
    """A stream of short requests that overlap, among a few with many choices and a few that need the whole pool."""

    def submission(self):
        kind = self.chance.random()
        if kind < 0.06:
            return [request(self.words(12), 15, sampling={"n": 8, "temperature": 1})]
        if kind < 0.16:
            return [request(self.words(150), 1)]
        return [request(self.words(self.chance.randint(1, 8)), self.chance.choice([2, 20, 40]))]


WORKLOADS = [Mixed, Agents, Agents, MultipleChoice, MultipleChoice, Crowd]
