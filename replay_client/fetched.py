"""One version of the weights as an actor keeps it, to give new arrays at every call."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from replay_common import limits
from replay_common.arrays import Array
from replay_common.nests import unflatten
from replay_common.wire.weights import Header

_ALIGNMENT = 64  # bytes, as PyTorch and JAX like it
# Each mapping takes a file descriptor, and a program may keep thousands of smaller results.
_LEAST_MAPPED_BYTES = 64 * limits.MIB
_SMALL_LEAF_BYTES = 64 * 1024  # copied, so that keeping a counter doesn't keep all its version


class Fetched:
    def __init__(self, header: Header) -> None:
        self.header, self.received = header, 0
        self._spans = header.spans(_ALIGNMENT)
        self._unfilled = [span for span in reversed(self._spans.values()) if span]
        self._bytes = _room_for(max((span.stop for span in self._spans.values()), default=0))

    def append(self, data: bytes) -> None:
        self.received += len(data)
        rest = memoryview(data)
        while rest and self._unfilled:
            span = self._unfilled.pop()
            written = self._bytes.write(span.start, rest[: len(span)])
            rest = rest[written:]
            if written < len(span):
                self._unfilled.append(span[written:])

    def copy(self) -> Any:
        """New arrays, nested as they were published. Tied leaves are one array."""
        copies = zip(self._spans, self._bytes.copies(self._spans.values()), strict=True)
        arrays = {leaf: self.header.fields[leaf].decode(data, ()) for leaf, data in copies}
        return unflatten(self.header.nest, (arrays[source] for source in self.header.sources))


class _Copied:
    def __init__(self, size: int) -> None:
        self._data = np.empty(size, np.uint8)

    def write(self, start: int, data: memoryview) -> int:
        self._data.data[start : start + len(data)] = data
        return len(data)

    def copies(self, spans: Iterable[range]) -> list[Array]:
        return [self._data[span.start : span.stop].copy() for span in spans]


class _CopiedOnWrite:
    """A file in memory. Its private mappings share each page until they write to it."""

    def __init__(self, size: int) -> None:
        self._descriptor, self._size = os.memfd_create("weights"), size
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        os.ftruncate(self._descriptor, size)

    def write(self, start: int, data: memoryview) -> int:
        return os.pwrite(self._descriptor, data, start)

    def copies(self, spans: Iterable[range]) -> list[Array]:
        mapping = mmap.mmap(self._descriptor, self._size, access=mmap.ACCESS_COPY)
        whole = np.frombuffer(mapping, np.uint8)
        views = (whole[span.start : span.stop] for span in spans)
        return [view.copy() if len(view) < _SMALL_LEAF_BYTES else view for view in views]


def _room_for(size: int) -> _Copied | _CopiedOnWrite:
    if size >= _LEAST_MAPPED_BYTES:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
            return _CopiedOnWrite(size)
    return _Copied(size)
