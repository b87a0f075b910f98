"""A growing table of numbered entries, for things that come and go in any order."""

from typing import Any

import numpy as np

from replay_client.data.arrays import Array


class Entries:
    """Columns by name. Entry 0 is never given out, and every free entry is all zeros."""

    def __init__(self, **dtypes: Any) -> None:
        self._columns = {name: np.zeros(1, dtype) for name, dtype in dtypes.items()}
        self._free: list[int] = []
        self._used = self._room = 1
        self.bytes_per_entry = sum(column.nbytes for column in self._columns.values())

    def __len__(self) -> int:
        return self._used - 1 - len(self._free)

    def __getitem__(self, name: str) -> Array:
        """Good until the next `allocate`."""
        return self._columns[name]

    def allocate(self, count: int) -> Array:
        kept = max(len(self._free) - count, 0)
        reused = np.array(self._free[kept:], np.int64)
        del self._free[kept:]
        first, self._used = self._used, self._used + count - len(reused)
        if self._used > self._room:
            self._room = self._used * 3 // 2
            for name, column in self._columns.items():
                self._columns[name] = np.zeros((self._room, *column.shape[1:]), column.dtype)
                self._columns[name][:first] = column[:first]
        return np.concatenate([reused, np.arange(first, self._used)])

    def free(self, numbers: Array) -> None:
        for column in self._columns.values():
            column[numbers] = 0
        self._free += numbers.tolist()
