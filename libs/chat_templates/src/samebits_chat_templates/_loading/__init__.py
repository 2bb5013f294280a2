"""Loads a model's tokenizer and chat template from a folder or the hub."""
