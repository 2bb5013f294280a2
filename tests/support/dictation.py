"""Makes a running server's model write given tokens, by masking all others. Everything else is real."""

import contextlib
import types
from unittest import mock

import numpy as np

from checkpoints import IM_END


class _Dictation:
    def __init__(self, tokens):
        self._tokens, self._written = tokens, 0

    def allowed(self):
        token = self._tokens[self._written]
        mask = np.zeros(token // 32 + 1, np.uint32)
        mask[-1] = 1 << token % 32
        return mask.view(np.int32)

    def accept(self, token):
        self._written += 1


@contextlib.contextmanager
def dictating(server, *pieces):
    """A piece is text, in which added tokens are recognised, or a list of ids. The turn ends after them."""
    encode = server.service.tokenizer.encode
    tokens = [*(token for piece in pieces for token in (encode(piece) if isinstance(piece, str) else piece)), IM_END]
    constraints = types.SimpleNamespace(factory=lambda: _Dictation(tokens), structured=False)
    with mock.patch.object(server.service._constraints, "build", return_value=constraints):
        yield tokens
