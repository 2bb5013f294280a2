"""What runs a CPU kernel: argument checks, the JIT compiler and its cache, and the thread pool."""
