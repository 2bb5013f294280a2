"""The back end for CPUs. Its numerics are the same on all of them."""
