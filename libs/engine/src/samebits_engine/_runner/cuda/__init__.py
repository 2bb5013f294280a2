"""The back end for NVIDIA GPUs. With TRITON_INTERPRET=1 the same code runs on CPU tensors, slowly."""
