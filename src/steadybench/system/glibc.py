"""Makes glibc's allocator give back what is freed, so that resident memory follows what is really in use.

With another C library or allocator these do nothing; the memory pass finds out whether that matters.
"""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_MAPPING = 2**15  # bytes; a block this large gets pages of its own, which freeing it returns
_LARGEST_PLUG = 2**28

_libc = ctypes.CDLL(None)


def trim() -> None:
    with suppress(AttributeError):
        _libc.malloc_trim(0)


def give_back_at_once() -> None:
    """For the rest of the process's life. It makes calls slower."""
    with suppress(AttributeError):
        if _libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING) and _libc.mallopt(_M_TRIM_THRESHOLD, _OWN_MAPPING):
            _plug_the_heap()


def _plug_the_heap() -> None:
    """Earlier calls left holes in the heap. malloc prefers those, and what is freed there stays resident.

    So the holes are taken up by blocks that are never written to, and hold no memory.
    """
    _libc.malloc.restype = _libc.sbrk.restype = ctypes.c_void_p
    size, heap_end = _LARGEST_PLUG, _libc.sbrk(ctypes.c_ssize_t(0))
    while size >= _OWN_MAPPING:
        block = _libc.malloc(ctypes.c_size_t(size))
        if not block or block >= heap_end:
            _libc.free(ctypes.c_void_p(block))
            size //= 2
