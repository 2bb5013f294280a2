"""What a model's files give, whether they are a folder or a GGUF file."""

from collections.abc import Mapping
from pathlib import Path

import attrs
import tokenizers

from .files import read_text


@attrs.frozen
class ModelFiles:
    tokenizer: tokenizers.Tokenizer
    named_tokens: Mapping[str, str]
    template: str | None
    unused_ids: frozenset[int] = frozenset()
    """Placeholders inside the vocabulary, which have no text."""
    tokenizer_digest: str | None = None
    """Stands for the tokenizer in a fingerprint, in place of its JSON."""

    def with_template(self, path: str | Path | None) -> "ModelFiles":
        return self if path is None else attrs.evolve(self, template=read_text(Path(path)))
