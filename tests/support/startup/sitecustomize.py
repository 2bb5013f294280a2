"""Runs at the start of every Python process of the tests, since `hatch.toml` puts this folder on PYTHONPATH.

The tests start about a hundred processes. With the garbage collector's defaults, each spends half its time scanning
the objects that importing torch creates, once more at exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
