"""Room in which batches of items wait side by side, so that a request needs no second copy."""

import itertools
from dataclasses import dataclass

import numpy as np

from replay_common.recycling import recycled
from replay_common.schema import Schema
from replay_common.steps import Steps


class Shelf:
    """For fields of fixed size. A row is written once, by whichever thread holds the shelf."""

    def __init__(self, schema: Schema, rows: int) -> None:
        widths = [8, *(field.row_bytes for field in schema.fields)]
        block, starts = recycled((rows * sum(widths),)), itertools.accumulate(widths, initial=0)
        self.priorities = np.ndarray(rows, np.float64, block)
        _, *self.columns = (
            np.ndarray((rows, width), np.uint8, block, rows * start)
            for width, start in zip(widths, starts, strict=False)
        )
        self.rows, self.used = rows, 0

    def put(self, items: Steps) -> "Shelved":
        start = self.used
        self.used = stop = start + items.count
        for column, rows in zip(self.columns, items.rest, strict=True):
            column[start:stop] = rows
        self.priorities[start:stop] = np.nan if items.priorities is None else items.priorities
        return Shelved(self, start, stop, items.priorities is not None)


@dataclass(slots=True)
class Shelved:
    shelf: Shelf
    start: int
    stop: int
    has_priorities: bool
    stamp: int = 0  # of the first

    def extend(self, later: "Shelved") -> bool:
        """Takes in the later items, if they follow these at once."""
        follows = later.shelf is self.shelf and later.start == self.stop
        if not follows or later.stamp - self.stamp != self.stop - self.start:
            return False
        self.stop, self.has_priorities = later.stop, self.has_priorities or later.has_priorities
        return True

    def steps(self) -> Steps:
        rows, count = slice(self.start, self.stop), self.stop - self.start
        steps = Steps(count, [], [column[rows] for column in self.shelf.columns])
        steps.priorities = self.shelf.priorities[rows] if self.has_priorities else None
        steps.stamps = np.arange(self.stamp, self.stamp + count)
        return steps
