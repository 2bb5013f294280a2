"""Continuous batching and chunked prefill: which tokens of which sequences each step computes. It holds no tensor."""
