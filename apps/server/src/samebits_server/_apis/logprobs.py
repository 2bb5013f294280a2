"""Log-probabilities in the shapes that several APIs share: OpenAI's entries, and vLLM's `prompt_logprobs`."""

from collections.abc import Sequence

import attrs

from samebits_chat_templates import Tokenizer
from samebits_engine import Token

from .._http.responses import Json, LazyList, lazy_list

_ENTRIES_AT_ONCE = 512
_LOWEST = -9999.0


def finite(logprob: float) -> float:
    """JSON has no -inf, which an alternative has if sampling could not have chosen it. This floor is vLLM's."""
    return max(logprob, _LOWEST)


@attrs.frozen
class LogprobFormat:
    tokenizer: Tokenizer
    alternatives: int
    """How many are listed for each token. The engine reports more if the prompt's scores need them."""
    ids_as_names: bool
    prompt_alternatives: int | None = None
    """None unless the request has `prompt_logprobs`."""
    with_ids: bool = False
    """Entries have a `token_id` too."""

    @property
    def engine_alternatives(self) -> int:
        """A prompt's scores need at least the likeliest token, to tell whether a token has the first rank."""
        return max(self.alternatives, 0 if self.prompt_alternatives is None else self.prompt_alternatives or 1)

    @property
    def batch(self) -> int:
        """How many tokens are formatted at once."""
        return max(_ENTRIES_AT_ONCE // (1 + self.engine_alternatives), 1)

    def top(self, token: Token) -> Sequence[tuple[int, float]]:
        return [(other, finite(logprob)) for other, logprob in token.top[: self.alternatives]]

    def entries(self, tokens: Sequence[Token]) -> object:
        return lazy_list(self._with_alternatives, tokens, self.batch)

    def prompt_entries(self, scores: Sequence[Token]) -> LazyList:
        """Nothing predicts a prompt's first token, so its entry is None."""
        return LazyList(self._prompt_entry, [None, *scores], self.batch)

    def _with_alternatives(self, token: Token) -> Json:
        return self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*pair) for pair in self.top(token)]}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self.tokenizer.token_bytes(token)
        name = f"token_id:{token}" if self.ids_as_names else spelling.decode(errors="replace")
        entry = {"token": name, "logprob": logprob, "bytes": list(spelling)}
        return entry | {"token_id": token} if self.with_ids else entry

    def _prompt_entry(self, token: Token | None) -> Json | None:
        """A token that is not among the likeliest gets the rank after them, which is a lower bound."""
        if token is None:
            return None
        ranks = {other: rank for rank, (other, _) in enumerate(token.top, 1)}
        return {
            str(other): {
                "logprob": logprob,
                "rank": ranks.get(other, len(ranks) + 1),
                "decoded_token": self.tokenizer.decode([other]),
            }
            for other, logprob in ((token.id, token.logprob), *token.top[: self.prompt_alternatives])
        }
