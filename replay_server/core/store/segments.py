"""Segments: what the core knows of the append-only files that hold a disk table's chunks."""

import collections
from collections.abc import Iterator

import numpy as np

from replay_common.arrays import Array
from replay_common.errors import ReplayError

# A place is a segment's number and an offset in it. Place 0 is in no segment, and reads as zeros.
OFFSET_BITS = 32
REFERENCE = np.dtype(
    [
        ("origin", "<i8"),  # the place where the chunk was first written, which names it for good
        ("place", "<i8"),
        ("size", "<u4"),
        ("rows", "<u4"),
        ("digest", "V16"),
    ]
)
_NO_FILES = "a table with storage='disk' needs a data_dir (--data-dir) on every shard"


class Segments:
    """Counts what is in use of each. A subclass in the storage package has the files themselves.

    A segment goes with its last chunk. Until then, the bytes of its other chunks are *waste*.
    """

    def __init__(self) -> None:
        self.next_number = 1
        self.sizes: collections.Counter[int] = collections.Counter()  # of each that is not retired
        self.used: collections.Counter[int] = collections.Counter()  # of each one that has chunks
        self.used_bytes = 0
        self.kept_bytes = 0  # the sizes of the segments that have chunks

    @property
    def waste(self) -> int:
        return self.kept_bytes - self.used_bytes

    def write(self, blobs: list[bytes]) -> Array:
        """Returns their places. They are waste until they are held."""
        raise ReplayError(_NO_FILES)

    def read(self, references: Array) -> list[bytes]:
        raise ReplayError(_NO_FILES)

    def hold(self, references: Array) -> None:
        for number, size in _bytes_by_segment(references):
            self.kept_bytes += 0 if number in self.used else self.sizes[number]
            self.used[number] += size
            self.used_bytes += size

    def release(self, references: Array) -> None:
        for number, size in _bytes_by_segment(references):
            self.used[number] -= size
            self.used_bytes -= size
            if not self.used[number]:
                del self.used[number]
                self.kept_bytes -= self.sizes[number]

    def grew(self, number: int, size: int) -> None:
        self.sizes[number] += size
        self.kept_bytes += size if number in self.used else 0


def segments_of(references: Array) -> Array:
    numbers: Array = references["place"] >> OFFSET_BITS
    return numbers


def _bytes_by_segment(references: Array) -> Iterator[tuple[int, int]]:
    numbers, which = np.unique(segments_of(references), return_inverse=True)
    sizes = np.bincount(which, references["size"], len(numbers)).astype(np.int64)
    return zip(numbers[numbers > 0].tolist(), sizes[numbers > 0].tolist(), strict=True)
