"""A shard's buffer, as a client maps it.

Python's own mapping of a file would keep a descriptor for each array that the user holds, and would
let a forked child write to its parent's batch. So this calls the C library.
"""

import ctypes
import functools
import mmap
import os
import weakref
from typing import Any

_MAP_FIXED = 0x10
_MOVE_OVER = 1 | 2 | 4  # MREMAP_MAYMOVE, MREMAP_FIXED and MREMAP_DONTUNMAP

_mappings: set[weakref.ref["Mapping"]] = set()


class Mapping(mmap.mmap):
    """Its first half is the buffer. The second is a private mapping of it, kept for a fork."""

    is_shared = True  # or else the user's writes may hide the shard's, so it can't be used again
    _start: int

    @classmethod
    def of(cls, descriptor: int) -> "Mapping":
        size = -(-os.fstat(descriptor).st_size // mmap.PAGESIZE) * mmap.PAGESIZE
        mapping = cls(-1, 2 * size, mmap.MAP_PRIVATE)
        mapping._start = start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        access = mmap.PROT_READ | mmap.PROT_WRITE
        for at, how in (start, mmap.MAP_SHARED), (start + size, mmap.MAP_PRIVATE):
            if _libc().mmap(at, size, access, how | _MAP_FIXED, descriptor, 0) != at:
                raise OSError("the buffer can't be mapped")
        _mappings.add(weakref.ref(mapping, _mappings.discard))
        return mapping

    def make_private(self) -> None:
        """With the same bytes, and no copy. Linux before 5.13 refuses, and leaves it shared."""
        if self.is_shared:
            self.is_shared, size = False, len(self) // 2
            _libc().mremap(self._start + size, size, size, _MOVE_OVER, self._start)


def make_all_private() -> None:
    for ref in _mappings.copy():
        if (mapping := ref()) is not None:
            mapping.make_private()


@functools.cache
def _libc() -> Any:
    libc, address, size = ctypes.PyDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype = libc.mremap.restype = address
    libc.mmap.argtypes = [address, size, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.mremap.argtypes = [address, size, size, ctypes.c_int, address]
    return libc
