"""A table of numbered entries, for things that come and go in any order."""

from typing import Any

import numpy as np

from replay_common.arrays import Array

_LEAST_ROOM = 16


class Pool:
    """Columns by name, each given as a dtype or as a dtype and a shape.

    Entry 0 is never given out, and every free entry is all zeros. The lowest free numbers are given
    out first, so that the table can shrink again.
    """

    def __init__(self, **kinds: Any) -> None:
        pairs = {name: kind if type(kind) is tuple else (kind, ()) for name, kind in kinds.items()}
        self._columns = {
            name: np.zeros((1, *shape), dtype) for name, (dtype, shape) in pairs.items()
        }
        self.bytes_per_entry = sum(column.nbytes for column in self._columns.values())
        self._taken = np.ones(1, bool)
        self._count = 0
        self._lowest = 1  # none below this is free

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> Array:
        """Good until the next `allocate` or `free`."""
        return self._columns[name]

    def allocate(self, count: int) -> Array:
        self._count += count
        if self._count >= len(self._taken):
            self._resize(self._count * 3 // 2 + 1)
        numbers, reach = np.zeros(0, np.int64), 2 * count
        while len(numbers) < count:
            free = ~self._taken[self._lowest : self._lowest + reach]
            numbers, reach = self._lowest + np.flatnonzero(free)[:count], 4 * reach
        self._taken[numbers] = True
        self._lowest = int(numbers.max(initial=self._lowest - 1)) + 1
        return numbers

    def free(self, numbers: Array) -> None:
        for column in self._columns.values():
            column[numbers] = np.zeros((), column.dtype)
        self._taken[numbers] = False
        self._count -= len(numbers)
        self._lowest = int(numbers.min(initial=self._lowest))
        half = len(self._taken) // 2
        if max(2 * self._count, _LEAST_ROOM) < half and not self._taken[half:].any():
            highest = int(np.flatnonzero(self._taken)[-1])
            self._resize(max(highest + 1, 2 * self._count, _LEAST_ROOM))

    def _resize(self, room: int) -> None:
        self._taken = _resized(self._taken, room)
        self._columns = {name: _resized(column, room) for name, column in self._columns.items()}


def _resized(column: Array, room: int) -> Array:
    resized = np.zeros((room, *column.shape[1:]), column.dtype)
    resized[: len(column)] = column[:room]
    return resized
