"""vLLM's `bad_words`: the token that would complete one of the words, as the tokenizer spells it, is never sampled."""

from collections.abc import Mapping

from samebits_chat_templates import Field, Tokenizer

from ..._http.workers import expect_slow_work
from ..._limits import BAD_WORD_CHARACTERS, BAD_WORDS, check_limit
from .masks import Mask, Vocabulary

_QUICK_WORDS = 64

Endings = Mapping[tuple[int, ...], set[int]]
"""For each word without its last token, the last tokens."""


def read_bad_words(field: Field, tokenizer: Tokenizer) -> Endings:
    """Each word is banned with and without a space before it."""
    words = field.texts()
    check_limit("the number of bad words", len(words), BAD_WORDS, param=field.path)
    check_limit("the length of a bad word", max(map(len, words), default=0), BAD_WORD_CHARACTERS, param=field.path)
    if len(words) > _QUICK_WORDS:
        expect_slow_work()
    endings: dict[tuple[int, ...], set[int]] = {}
    for word in words:
        bare = word.lstrip() or word
        for text in (bare, f" {bare}"):
            tokens = tokenizer.encode(text, add_special_tokens=False)
            if not tokens:
                raise field.error("must not hold an empty string")
            endings.setdefault(tuple(tokens[:-1]), set()).add(tokens[-1])
    return endings


class BadWords:
    def __init__(self, endings: Endings, vocabulary: Vocabulary) -> None:
        self._endings = endings
        self._lengths = {len(start) for start in endings}
        self._vocabulary = vocabulary
        self._output: list[int] = []

    def allowed(self) -> Mask | None:
        output = self._output
        starts = (tuple(output[len(output) - length :]) for length in self._lengths if length <= len(output))
        return self._vocabulary.all_but([token for start in starts for token in self._endings.get(start, ())])

    def accept(self, token: int) -> None:
        self._output.append(token)

    def rollback(self, tokens: int) -> None:
        del self._output[len(self._output) - tokens :]
