"""The language that CPU kernels are written in: 16-lane vectors, pointers, maths and the GEMM microkernel."""
