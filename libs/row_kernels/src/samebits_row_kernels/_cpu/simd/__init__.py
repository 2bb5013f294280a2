"""The language that CPU kernels are written in: explicit 16-lane vectors, pointers, maths and the GEMM microkernel."""
