"""Histograms that are cheap to add to."""

import bisect

import numpy as np

from replay_common.arrays import Array
from replay_common.wire import replay_pb2 as pb


def round_numbers(first: int, last: int) -> list[float]:
    """1, 2, 5, 10, 20... from 10 ** first to 10 ** last."""
    numbers = [float(f"{digit}e{power}") for power in range(first, last) for digit in (1, 2, 5)]
    return [*numbers, float(f"1e{last}")]


class Histogram:
    """prometheus_client's own takes a lock for each value, and can't take an array."""

    def __init__(self, bounds: list[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0.0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_all(self, values: Array, weights: Array) -> None:
        added = np.bincount(np.searchsorted(self._bounds, values), weights, len(self._counts))
        self._counts = (added + self._counts).tolist()
        self._sum += float(values @ weights)

    def message(self) -> pb.Histogram:
        return pb.Histogram(bounds=self._bounds, counts=self._counts, sum=self._sum)
