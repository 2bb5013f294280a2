"""The kernels for NVIDIA GPUs, written in `samebits_row_kernels._triton.language` and under its rules."""
