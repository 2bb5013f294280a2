"""The Triton kernels, for NVIDIA GPUs. They follow the rules of `samebits_row_kernels.triton_primitives`."""
