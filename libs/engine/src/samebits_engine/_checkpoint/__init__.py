"""Finding a checkpoint and reading it. Where its configuration and its tensors disagree, both are named."""
