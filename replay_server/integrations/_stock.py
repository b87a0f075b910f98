"""Transitions that were drawn ahead, so that most samples of a drop-in buffer need no request.

A sample must see every earlier add. So the adds since the draw are kept here too, and each takes
the place that it has in the table: a new one, or that of the step which it evicted.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_client import Learner, Transitions
from replay_common.arrays import Array
from replay_common.limits import MIB

_MOST_BYTES = 4 * MIB  # of the draws; and of the adds
_MOST_BATCHES, _MOST_ADDED = 64, 4096


class _Drawn(NamedTuple):
    columns: list[Array]  # the draws, and then room for the adds
    ranks: Array  # of the drawn steps by age, from 0 for the oldest
    size: int  # of the table at the time


class Stock:
    """For a table on one shard that only this buffer writes to.

    Transitions come and go as columns. `columns_of` makes those of a batch's data.
    """

    def __init__(
        self, table: str, capacity: int, seed: int, columns_of: Callable[[Any], list[Array]]
    ) -> None:
        self._table, self._capacity, self._columns_of = table, capacity, columns_of
        self._rng = np.random.default_rng([seed, 1])
        self._drawn: _Drawn | None = None
        self._used = self._added = 0  # rows
        self._batches = 1  # to draw next. It grows while all that are drawn get used.
        self._row_bytes, self._pid = _MOST_BYTES, os.getpid()

    def add(self, columns: list[Array]) -> None:
        if (drawn := self._drawn) is None:
            return
        start = len(drawn.ranks) + self._added
        if (stop := start + len(columns[0])) > len(drawn.columns[0]):
            is_used_up = self._used == len(drawn.ranks)
            self._drawn, self._batches = None, self._batches if is_used_up else 1
            return
        self._drawn = None  # in case a Ctrl-C stops this halfway
        for held, column in zip(drawn.columns, columns, strict=True):
            held[start:stop] = column
        self._added += stop - start
        self._drawn = drawn

    def discard(self) -> None:
        self._drawn = None

    def take(self, count: int, flushed: Callable[[], Learner]) -> list[Array]:
        """Uniformly, with replacement."""
        if self._pid != os.getpid():  # so that the client refuses a forked child at once
            self.discard()
        if self._drawn is None or self._used + count > len(self._drawn.ranks):
            most = max(min(_MOST_BYTES // (count * self._row_bytes), _MOST_BATCHES), 1)
            batches, self._batches = min(self._batches, most), min(2 * self._batches, _MOST_BATCHES)
            batch = (learner := flushed()).sample(self._table, batches * count, view=Transitions())
            columns = self._columns_of(batch.data)
            self._row_bytes, self._drawn = sum(each[0].nbytes for each in columns), None
            if batches == 1:
                return columns
            self._keep(columns, batch.keys, round(1 / batch.probabilities[0]), learner)
        assert self._drawn is not None
        (columns, ranks, size), first = self._drawn, self._used
        self._used += count
        rows = np.arange(first, self._used)
        # An add takes a new place while the table fills, and later that of the oldest step.
        new_places = min(self._added, self._capacity - size)
        if evicted := self._added - new_places:
            chosen = ranks[first : self._used]  # The step of rank n was evicted by the nth add.
            rows = np.where(chosen < evicted, chosen + (len(ranks) + new_places), rows)
        if new_places:  # Each draw moves to a new place by the chance that those have.
            places = self._rng.integers(size + new_places, size=count)
            rows = np.where(places < new_places, places + len(ranks), rows)
        return [each.take(rows, axis=0) for each in columns]

    def _keep(self, columns: list[Array], keys: Array, size: int, learner: Learner) -> None:
        room = min(_MOST_BYTES // self._row_bytes, _MOST_ADDED, self._capacity)
        ranks = np.full(len(keys), size)  # which will do unless some steps get evicted
        if size + room > self._capacity:  # The keys of one start of one shard count its steps.
            [newest] = learner.sample(self._table, 1, newest=1, fields=["reward"]).keys
            ranks = keys - (newest - size + 1)
        held = [np.empty((len(each) + room, *each.shape[1:]), each.dtype) for each in columns]
        for target, each in zip(held, columns, strict=True):
            target[: len(each)] = each
        self._used = self._added = 0
        self._drawn = _Drawn(held, ranks, size)
