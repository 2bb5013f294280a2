"""Runs at the start of every Python process of the tests, since `hatch.toml` puts this folder on PYTHONPATH.

The tests start about a hundred processes. With the garbage collector's defaults, each spends half its time scanning
the objects that importing torch creates, once more at exit.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(100_000)
atexit.register(gc.freeze)

# An engine starts its other ranks itself, so no test can speed up their interpreter.
if os.environ.get("TRITON_INTERPRET") == "1" and "samebits_engine._distributed" in sys.orig_argv:
    import triton_interpreter

    triton_interpreter.speed_up()
