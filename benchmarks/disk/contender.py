"""What the contenders share: the items, and the commands that the study sends them."""

import abc
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.meter import Meter

ITEM_BYTES, BATCH = 100_000, 256
_WRITTEN_AT_ONCE = 64
_NOISE = np.random.default_rng(0).integers(0, 256, ITEM_BYTES, np.uint8).view(np.uint64)

Items = dict[str, NDArray[Any]]


def items(numbers: NDArray[Any]) -> Items:
    """No two are alike, and none compresses."""
    return {"number": numbers, "data": (_NOISE ^ numbers[:, None].astype(np.uint64)).view(np.uint8)}


class Contender(abc.ABC):
    def __init__(self, folder: str, capacity: int) -> None:
        self.folder, self.capacity, self.written = folder, capacity, 0

    @abc.abstractmethod
    def insert(self, batch: Items) -> None: ...

    @abc.abstractmethod
    def flush(self) -> None: ...

    @abc.abstractmethod
    def batches(self, prefetch: int) -> Iterator[Items]:
        """Once it is closed, nothing is being read ahead."""

    def write(self, count: int) -> float:
        """Returns the seconds that it took."""
        start, stop = time.perf_counter(), self.written + count
        for first in range(self.written, stop, _WRITTEN_AT_ONCE):
            self.insert(items(np.arange(first, min(first + _WRITTEN_AT_ONCE, stop))))
        self.flush()
        self.written = stop
        return time.perf_counter() - start

    def draw(self, prefetch: int, seconds: float) -> dict[str, float]:
        """The fields of a `Span`. It starts with nothing read ahead."""
        batches: Any = self.batches(prefetch)
        drawn: list[Items] = []

        def work() -> int:
            drawn[:] = [next(batches)]
            return BATCH

        span = Meter().time(work, lambda: None, seconds)
        batches.close()
        self._check(drawn[0])
        return vars(span)

    def _check(self, batch: Items) -> None:
        numbers = batch["number"]
        if len(numbers) != BATCH or np.ptp(numbers) < 0.8 * min(self.capacity, self.written):
            raise RuntimeError("a batch is not a random draw from the whole table")
        if not np.array_equal(batch["data"], items(numbers)["data"]):
            raise RuntimeError("the items drawn are not the items written")


def obey(make: Callable[[str, int], Contender]) -> None:
    """Each line of input is a method's name and its arguments, and is answered by its result."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for whatever a library prints
    contender = make(sys.argv[1], int(sys.argv[2]))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(contender, name)(*arguments)), file=answers, flush=True)
