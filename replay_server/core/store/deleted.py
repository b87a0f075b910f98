"""Steps that were deleted. They keep their slots until they are evicted, but no view finds them."""

import numpy as np

from replay_common.arrays import Array
from replay_common.steps import Name


class Deleted:
    """It is false while no step is deleted, or is yet to be."""

    def __init__(self, rows: int) -> None:
        self.flags = np.zeros(rows, bool)  # by slot
        self.held = self.total = 0
        self.open: set[Name] = set()  # episodes whose later steps are deleted as they arrive

    def __bool__(self) -> bool:
        return bool(self.held or self.open)

    def add(self, slots: Array) -> None:
        """`slots` must be distinct."""
        count = len(slots) - int(np.count_nonzero(self.flags[slots]))
        self.flags[slots] = True
        self.held += count
        self.total += count

    def evict(self, slots: Array) -> None:
        if self.held:
            self.held -= int(np.count_nonzero(self.flags[slots]))
            self.flags[slots] = False
