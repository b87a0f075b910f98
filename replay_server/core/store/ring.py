"""The ring: which slot holds which step, and the memory of its columns."""

import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from replay_common.arrays import Array
from replay_common.limits import MIB
from replay_server.core.store.memory import Pages

FAN_OUT = 16  # of a sum tree. A column has rows for whole nodes, so that it can be the leaves.
MAX_SLOTS = 2**31 - 64  # links are int32
# A column that holds this much can afford a huge page that is partly empty, at each of its ends.
_HUGE_PAGES_FROM = 16 * MIB
_MOVED_AT_ONCE = 8 * MIB


class Ring:
    """Steps have positions 0, 1, 2... for ever. Those from `tail` up to `head` are held.

    Slot 0 is never used, and stays zero in every column. So fresh memory is an empty ring, a link
    of 0 is no link, and gathering slot 0 pads with zeros.
    """

    def __init__(self, slots: int, start: int = 0) -> None:
        self.slots = slots
        self.head = self.tail = self._released = start
        self.rows = (slots // FAN_OUT + 1) * FAN_OUT
        self.bytes_per_slot = 0
        self._memory: list[tuple[Pages, Array]] = []  # of each column
        self._pages_due = start  # the position at which to choose their size again

    def __len__(self) -> int:
        return self.head - self.tail

    def column(self, dtype: DTypeLike, *width: int) -> Array:
        pages = Pages(self.rows * np.dtype(dtype).itemsize * int(np.prod(width)))
        column: Array = np.ndarray((self.rows, *width), dtype, pages.buffer)
        self._memory.append((pages, column))
        self.bytes_per_slot += column[0].nbytes
        return column

    def remove_column(self, column: Array) -> None:
        self._memory = [each for each in self._memory if each[1] is not column]
        self.bytes_per_slot -= column[0].nbytes

    def holds(self, positions: Array) -> Array:
        held: Array = (positions >= self.tail) & (positions < self.head)
        return held

    def slot_of(self, positions: Array) -> Array:
        slots: Array = positions - positions // self.slots * self.slots + 1  # quicker than %
        return slots

    def position_of(self, slots: Array) -> Array:
        behind = self.tail % self.slots  # slots before the tail's, which hold the next lap
        positions: Array = slots + (self.tail - behind - 1)
        if behind:
            positions += (slots <= behind) * self.slots
        return positions

    def spans(self, start: int, stop: int) -> Iterator[slice]:
        """The slots of these positions: one slice, or two where the ring wraps."""
        while start < stop:
            first = start % self.slots
            length = min(stop - start, self.slots - first)
            yield slice(first + 1, first + 1 + length)
            start += length

    def slots_between(self, start: int, stop: int) -> Array:
        pieces = [np.arange(span.start, span.stop) for span in self.spans(start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.arange(0), *pieces])

    def read(self, column: Array, start: int, stop: int) -> Array:
        return np.concatenate([column[:0], *(column[span] for span in self.spans(start, stop))])

    def write(self, column: Array, start: int, values: Array) -> None:
        done = 0
        for span in self.spans(start, start + len(values)):
            length = span.stop - span.start
            column[span] = values[done : done + length]
            done += length

    def advance(self, count: int) -> None:
        """Takes in the rows that were written from `head` on."""
        self.head += count
        if self.head >= self._pages_due:
            self._choose_pages()

    def release_unused(self) -> None:
        """Gives evicted slots' pages back, or a ring that is never full would come to hold all."""
        start = max(self._released, self.head - self.slots)
        if self.tail - start < max(len(self) // 32, 1):  # too few to be worth the calls
            return
        self._released = self.tail
        for span in self.spans(max(start - mmap.PAGESIZE, self.head - self.slots), self.tail):
            for pages, column in self._memory:
                row_bytes = column[0].nbytes
                pages.release(span.start * row_bytes, span.stop * row_bytes)
        self._choose_pages()

    def _choose_pages(self) -> None:
        nearly_full = len(self) >= self.slots * 7 // 8
        for pages, column in self._memory:
            row_bytes = column[0].nbytes
            huge = nearly_full or len(self) * row_bytes >= _HUGE_PAGES_FROM
            if huge != pages.huge:
                pages.use_huge_pages(huge)
                if huge:
                    for span in self.spans(self.tail, self.head):
                        pages.collapse((span.start - 1) * row_bytes, span.stop * row_bytes)
                    return  # that copies the column, so the next one waits for the next insert
        self._pages_due = self.head + len(self) // 16  # by when the table may have grown a little


class Move:
    """Takes the steps to a ring of another size, at the same positions.

    Making one only reserves memory, and raises if there is none. Then pass it every column.
    """

    def __init__(self, old: Ring, slots: int) -> None:
        self._old, self.ring = old, Ring(slots, old.tail)
        self._targets = {
            id(column): (pages, self.ring.column(column.dtype, *column.shape[1:]))
            for pages, column in old._memory
        }

    def begin(self) -> None:
        """Call this once the old ring holds no more steps than fit."""
        self.ring.tail, self.ring.head = self._old.tail, self._old.head

    def column(self, old: Array, holds_slots: bool = False) -> Array:
        """The new ring's column. The old one's memory goes as it is copied."""
        pages, new = self._targets[id(old)]
        row_bytes, head = old[0].nbytes, self._old.head
        steps = _MOVED_AT_ONCE // max(row_bytes, 8) + 1
        for start in range(self._old.tail, head, steps):
            rows = self._old.read(old, start, stop := min(start + steps, head))
            self.ring.write(new, start, self.slots(rows) if holds_slots else rows)
            for span in self._old.spans(start, stop):
                pages.release(span.start * row_bytes, span.stop * row_bytes)
        return new

    def slots(self, addresses: Array) -> Array:
        """Where these old slots are now. An address that is no slot stays as it is."""
        moved = self.ring.slot_of(self._old.position_of(addresses.astype(np.int64)))
        return np.where(addresses > 0, moved, addresses)
