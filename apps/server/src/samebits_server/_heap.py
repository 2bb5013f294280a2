"""Giving freed memory back. glibc keeps it: about 200 MB after it has parsed a large tokenizer."""

import ctypes
import platform


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
