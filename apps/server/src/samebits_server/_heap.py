"""Returns freed memory to the system. glibc otherwise keeps it: about 200 MB after a large tokenizer is parsed."""

import ctypes
import platform


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
