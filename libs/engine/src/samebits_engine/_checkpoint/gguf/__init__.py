"""GGUF files, presented as the config and the tensors that the same model has in `transformers`."""
