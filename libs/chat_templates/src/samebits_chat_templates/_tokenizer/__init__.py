"""Converts between text and token ids: raw text, rendered prompts and streamed output."""
