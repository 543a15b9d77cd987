"""Tunes glibc's allocator and Python's garbage collector for large sites and sources."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_large_blocks() -> None:
    """By default, glibc comes to keep freed blocks of up to 32 MiB, for each thread apart.

    The tables of a large source are such blocks, and any of the worker threads may make them.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 4 * 2**20)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making very many objects that last. The collector would go through them over and over."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
