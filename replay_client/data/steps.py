"""Steps in columns: the one form in which data moves from a writer to a table."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from replay_client.data.arrays import Array, ranges
from replay_client.data.chunks import Chunks

TERMINATED, TRUNCATED = 1, 2  # the bits of an ending; 0 means that the episode goes on

# Consecutive steps of one episode, which its writer and that writer's name for it identify.
RUN = np.dtype(
    [("writer", "<u8"), ("episode", "<u8"), ("start", "<i8"), ("length", "<i8"), ("ending", "u1")]
)


@dataclass
class Steps:
    """Plain items, or runs end to end.

    A run carries the observation after its last step too, so it can be stored with no knowledge
    of the run before: on a shard that restarted, or whose older steps are gone.
    """

    count: int
    obs: list[Array]  # for each field, count + len(runs) rows; none for items
    rest: list[Array]  # for each other field, count rows
    runs: Array | None = None
    priorities: Array | None = None  # not negative; NaN where none was given
    stamps: Array | None = None  # the order of storing, if not the order here

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        first = parts[0]
        if len(parts) == 1:
            return first
        priorities = None
        if any(part.priorities is not None for part in parts):
            priorities = np.concatenate([part.priorities_or_nan() for part in parts])
        return cls(
            sum(part.count for part in parts),
            [np.concatenate(each) for each in zip(*(part.obs for part in parts), strict=True)],
            [np.concatenate(each) for each in zip(*(part.rest for part in parts), strict=True)],
            _joined([part.runs for part in parts]),
            priorities,
            _joined([part.stamps for part in parts]),
        )

    def priorities_or_nan(self) -> Array:
        return np.full(self.count, np.nan) if self.priorities is None else self.priorities

    def select_items(self, chosen: slice) -> Self:
        return dataclasses.replace(
            self,
            count=len(range(self.count)[chosen]),
            rest=[column[chosen] for column in self.rest],
            priorities=None if self.priorities is None else self.priorities[chosen],
            stamps=None if self.stamps is None else self.stamps[chosen],
        )

    def select_runs(self, chosen: Array) -> Self:
        """A copy of the runs with these numbers, in this order."""
        assert self.runs is not None
        firsts = (np.cumsum(self.runs["length"]) - self.runs["length"])[chosen]
        runs = self.runs[chosen]
        steps = ranges(firsts, runs["length"])
        observations = ranges(firsts + chosen, runs["length"] + 1)
        return type(self)(
            len(steps),
            [column.take(observations, axis=0) for column in self.obs],
            [column.take(steps, axis=0) for column in self.rest],
            runs,
            None if self.priorities is None else self.priorities[steps],
            None if self.stamps is None else self.stamps[steps],
        )


@dataclass
class PackedSteps:
    """Steps whose large fields are in `chunks`. Once read, their columns hold row numbers."""

    steps: Steps
    chunks: dict[int, Chunks]


@dataclass
class LatePriorities:
    """Priorities for steps that were sent before them, named by their stamps."""

    stamps: Array
    priorities: Array
    awaited: Array  # the stamps of all steps whose priority is still to come


@dataclass
class Insertion:
    """One Insert request."""

    writer: int
    sequence: int
    tally: int
    cut: list[int]
    packed: PackedSteps | None = None
    late: LatePriorities | None = None


def _joined(arrays: list[Array | None]) -> Array | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None
