"""Keeps the memory that a table takes from the system near the bytes that it counts."""

import contextlib
import ctypes
import mmap

import numpy as np

from replay_common.errors import ReplayError
from replay_common.limits import MIB

_MADV_COLLAPSE = 25  # Linux 6.1 and later; the mmap module has no name for it
_FREED_BYTES = 8 * MIB
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it


def keep_freed_memory() -> None:
    """Has glibc reuse the memory of messages, instead of giving it back and faulting it in again.

    It raises its thresholds for that to the size of the largest block that it has seen freed.
    This one is never touched, so it takes no room.
    """
    np.empty(16 * MIB, np.uint8)


def trim_heap() -> None:
    if _malloc_trim is not None:
        _malloc_trim(0)


class Pages:
    """Zeros that take room only once they are written."""

    def __init__(self, size: int) -> None:
        try:
            self.buffer = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise ReplayError(
                f"the system won't reserve {size:,} bytes for one field of the table "
                f"({error.strerror}): lower its capacity or its max_bytes"
            ) from None
        self.use_huge_pages(False)

    def use_huge_pages(self, huge: bool) -> None:
        """Random reads are quicker in huge pages, but the first byte in one takes 2 MiB."""
        self.huge = huge
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
            self.buffer.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)

    def collapse(self, start: int, stop: int) -> None:
        """Moves bytes that were written to small pages into huge ones."""
        with contextlib.suppress(OSError):
            self._advise(_MADV_COLLAPSE, start, stop)

    def release(self, start: int, stop: int) -> None:
        self._advise(mmap.MADV_DONTNEED, start, stop)

    def _advise(self, advice: int, start: int, stop: int) -> None:
        """For the pages that lie wholly between these bytes."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if start < stop:
            self.buffer.madvise(advice, start, stop - start)


class Heap:
    """malloc keeps what is freed. Rings can't reuse that, so it must go back to the system."""

    def __init__(self) -> None:
        self._most = 0

    def note(self, held: int) -> None:
        """Call this with the bytes that a table holds outside its ring, as they change."""
        if held < self._most - _FREED_BYTES:
            trim_heap()
            self._most = held
        self._most = max(self._most, held)
