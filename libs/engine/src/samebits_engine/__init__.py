"""A bit-reproducible inference engine for hybrid language models."""
