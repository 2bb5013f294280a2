"""The Triton kernels, for NVIDIA GPUs. `language` states the rules that keep them batch-invariant."""
