"""Steps in columns: the one form in which data moves from a writer to a table."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from replay_common.arrays import Array, ranges, sizes_of
from replay_common.chunks import Chunks
from replay_common.schema import Schema

TERMINATED, TRUNCATED = 1, 2  # the bits of an ending; 0 means that the episode goes on

# Consecutive steps of one episode, which a sender and its name for the episode identify.
RUN = np.dtype(
    [("sender", "<u8"), ("episode", "<u8"), ("start", "<i8"), ("length", "<i8"), ("ending", "u1")]
)
Name = tuple[int, int]  # of an episode on a shard: its runs' "sender" and "episode"


def names_of(runs: Array) -> list[Name]:
    return list(zip(runs["sender"].tolist(), runs["episode"].tolist(), strict=True))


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

    @property
    def columns(self) -> list[Array]:
        """By the fields' numbers."""
        return self.obs + self.rest

    def with_columns(self, columns: list[Array]) -> Self:
        obs, rest = columns[: len(self.obs)], columns[len(self.obs) :]
        return type(self)(self.count, obs, rest, self.runs, self.priorities, self.stamps)

    def first_rows(self, field: int) -> Array:
        """Where each run begins in this field's column."""
        lengths = rows_by_run(self.runs, self.count, field < len(self.obs))
        firsts: Array = np.cumsum(lengths) - lengths
        return firsts

    def blob_bytes(self, fields: Iterable[int]) -> Array:
        """For each step, the size of its blobs in these fields, which vary in size.

        Of the step's two observations the larger counts.
        """
        sizes, before = np.zeros(self.count, np.int64), np.arange(self.count)
        if self.runs is not None:
            before += np.repeat(np.arange(len(self.runs)), self.runs["length"])
        for number in fields:
            rows = sizes_of(self.columns[number].reshape(-1))
            sizes += np.maximum(rows[before], rows[before + 1]) if number < len(self.obs) else rows
        return sizes

    def order(self) -> Array | None:
        """The places of the steps in the order of storing, unless they stand in that order."""
        return None if self.stamps is None else np.argsort(self.stamps, kind="stable")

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

    def select(self, chosen: Array) -> Self:
        """A copy of the steps at these rising places, which must be consecutive within each run."""
        runs, observations = None, chosen
        if self.runs is not None:
            ends = np.cumsum(self.runs["length"])
            run_of = np.searchsorted(ends, chosen, side="right")
            numbers, firsts, lengths = np.unique(run_of, return_index=True, return_counts=True)
            runs = self.runs[numbers]
            runs["start"] += chosen[firsts] - (ends[numbers] - runs["length"])
            runs["ending"] *= chosen[firsts] + lengths == ends[numbers]
            runs["length"] = lengths
            before = chosen + run_of  # each run has one more observation than steps
            observations = np.insert(before + 1, firsts, before[firsts])
        return self._take(chosen, observations, runs)

    def select_runs(self, chosen: Array) -> Self:
        """A copy of the runs with these numbers, in this order."""
        assert self.runs is not None
        firsts = (np.cumsum(self.runs["length"]) - self.runs["length"])[chosen]
        runs = self.runs[chosen]
        observations = ranges(firsts + chosen, runs["length"] + 1)
        return self._take(ranges(firsts, runs["length"]), observations, runs)

    def _take(self, steps: Array, observations: Array, runs: Array | None) -> Self:
        return type(self)(
            len(steps),
            [column.take(observations, axis=0) for column in self.obs],
            [column.take(steps, axis=0) for column in self.rest],
            runs,
            None if self.priorities is None else self.priorities[steps],
            None if self.stamps is None else self.stamps[steps],
        )


@dataclass
class ChunkedSteps:
    """Steps whose large fields are in `chunks`. Once read, their columns hold row numbers."""

    steps: Steps
    chunks: dict[int, Chunks]

    def unpack(self, schema: Schema) -> Steps:
        columns = self.steps.columns
        for number, chunks in self.chunks.items():
            [columns[number]] = schema.fields[number].unpack(chunks, [columns[number]])
        return self.steps.with_columns(columns)

    def largest_values(self, fields: Iterable[int]) -> int:
        """The most bytes that these fields take in one observation, or in the rest of one step."""
        columns, sizes = self.steps.columns, [np.zeros(1, np.int64)] * 2
        for number in fields:
            is_obs, blobs = number < len(self.steps.obs), self.chunks[number].blobs
            sizes[is_obs] = sizes[is_obs] + sizes_of([b"", *blobs])[columns[number]]
        return int(max(each.max() for each in sizes))


@dataclass
class LatePriorities:
    """Priorities for steps that were sent before them, named by their stamps."""

    stamps: Array
    priorities: Array
    awaited: Array  # the stamps of all steps whose priority is still to come


@dataclass
class Insertion:
    """One Insert request."""

    sender: int
    sequence: int
    tally: int  # how many steps the sender has sent to all shards, up to the newest here
    truncated: list[int]  # the sender's names for episodes that end after these steps
    packed: ChunkedSteps | None = None
    late: LatePriorities | None = None


def rows_by_run(runs: Array | None, count: int, is_obs: bool) -> Array:
    """How many rows each run has in a column. `count` items are one run."""
    return np.array([count]) if runs is None else runs["length"] + is_obs


def _joined(arrays: list[Array | None]) -> Array | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None
