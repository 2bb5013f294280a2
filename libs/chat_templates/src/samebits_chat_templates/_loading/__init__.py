"""Loads a model's tokenizer and chat template from a folder, a GGUF file or the hub."""

from pathlib import Path

from .files import gguf_file, model_folder
from .folder import read_folder
from .model_files import ModelFiles


def read_model(model: str | Path, revision: str | None = None) -> ModelFiles:
    if path := gguf_file(model):
        from .gguf_tokenizer import read_gguf  # Imports `gguf` and NumPy, which a folder does not need.

        return read_gguf(path)
    return read_folder(model_folder(model, revision))
