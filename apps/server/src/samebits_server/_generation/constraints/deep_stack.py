"""Runs a function on a very large stack.

llguidance compiles by recursion, once for each rule or reference in a chain and for each property of an object. A few
thousand overflow a normal thread's stack, which ends the process. A stack takes memory only as far as it is used.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_STACK_BYTES = 2**29
_stack_size_lock = threading.Lock()
"""The size of new threads' stacks is a setting of the whole process."""


def on_deep_stack(function: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as executor:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = executor.submit(contextvars.copy_context().run, function)
            finally:
                threading.stack_size(usual)
        return result.result()
