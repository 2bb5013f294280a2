"""The quantised matrices of safetensors checkpoints."""
