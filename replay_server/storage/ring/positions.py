"""Where a restore puts the steps that were stored at each position."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from replay_common.arrays import Array
from replay_server.core.table import TableShard
from replay_server.storage.layout import MAX_COUNT

Numbers = TypeVar("Numbers", bound=Sequence[int])


def checked_counts(numbers: Numbers) -> Numbers:
    if not all(0 <= number <= MAX_COUNT for number in numbers):
        raise ValueError("a count is out of range")
    return numbers


class Positions:
    """They stay as they were, unless a salvage loses steps. Then later ones close the hole."""

    def __init__(self, table: TableShard) -> None:
        self._table = table
        self.salvaging = False
        self.overlapping = False  # without a snapshot, files may repeat each other's steps
        self._holes: list[tuple[int, int]] = []  # in stored positions

    def go_to(self, stored: int) -> bool:
        """Readies the table for steps that were stored there. False if it has them already."""
        table = self._table
        if not table.schema:
            raise ValueError("steps come before any schema")
        checked_counts([stored])
        gap = stored - sum(stop - start for start, stop in self._holes) - table.inserted
        if gap > 0 and self.salvaging and len(table.ring):
            self._holes.append((stored - gap, stored))
        elif gap > 0:  # those steps were evicted before a snapshot reached them
            table.skip_to(table.inserted + gap)
        return gap >= 0 or not self.overlapping

    def moved(self, stored: int) -> int:
        """For a position in a hole, that of the first step after it."""
        return stored - sum(min(max(stored, start), stop) - start for start, stop in self._holes)

    def kept(self, stored: Array) -> Array:
        """The same for many, but -1 for those in a hole."""
        positions = stored
        for start, stop in self._holes:
            positions = positions - (stop - start) * (stored >= stop)
        for start, stop in self._holes:
            positions = np.where((start <= stored) & (stored < stop), -1, positions)
        return positions
