"""How long ago the steps that are drawn arrived, with no time kept for each step."""

import time
from array import array

import numpy as np

from replay_common.arrays import Array
from replay_common.wire import replay_pb2 as pb
from replay_server.core.table import TableShard
from replay_server.monitoring.histogram import Histogram, round_numbers

_BOUNDS = round_numbers(-2, 6)  # seconds
_LOOKED_AT = 32  # of each request's draws. They come in random order, and so stand for the rest.
_MAX_PENDING = 128
_MAX_MARKS = 4096
_PRECISION = 0.02  # marks whose ages differ by a smaller part may be merged


class Ages:
    def __init__(self, table: TableShard) -> None:
        self._table, self._histogram = table, Histogram(_BOUNDS)
        # Marks: steps from each position on arrived at its time. Of those that were restored from
        # disk, only the newest one's time is known.
        self._positions, self._times = array("q", [0]), array("d", [table.newest[0] or time.time()])
        # Requests are worked through many at a time, to spread the cost of calling NumPy.
        self._pending: list[tuple[bytes, int, float]] = []

    def arrived(self, position: int, now: float) -> None:
        self._positions.append(position)
        self._times.append(now)
        if len(self._times) >= _MAX_MARKS:
            self._count_pending()  # while the marks are as fine as those draws need
            positions, times = np.array(self._positions), np.array(self._times)
            grades = np.log(np.maximum(now - times, 1e-3)) // _PRECISION
            kept = np.sort(np.unique(grades, return_index=True)[1])
            self._positions, self._times = array("q", positions[kept]), array("d", times[kept])

    def drew(self, keys: Array, now: float) -> None:
        self._pending.append((keys[:_LOOKED_AT].tobytes(), len(keys), now))
        if len(self._pending) >= _MAX_PENDING:
            self._count_pending()

    def message(self) -> pb.Histogram:
        self._count_pending()
        return self._histogram.message()

    def _count_pending(self) -> None:
        if not self._pending:
            return
        keys, counts, times = zip(*self._pending, strict=True)
        self._pending = []
        positions = self._table.keys.positions(np.frombuffer(b"".join(keys), np.int64))
        marks = np.searchsorted(self._positions, positions, "right") - 1
        seen = np.minimum(counts, _LOOKED_AT)
        ages = np.repeat(times, seen) - np.take(self._times, marks)
        self._histogram.add_all(ages.clip(0), np.repeat(counts / seen, seen))
