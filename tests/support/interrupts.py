"""For tests that press Ctrl-C."""

import contextlib
import signal


@contextlib.contextmanager
def interruptible():
    """SIGINT raises `KeyboardInterrupt`, here and in new processes. A background job starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
