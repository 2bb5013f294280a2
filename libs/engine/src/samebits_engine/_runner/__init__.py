"""A back end's work from spans to outcomes, which is the same on every device."""

from .backend import ModelBackend

__all__ = ["ModelBackend"]
