"""A contender's queue, and the trial that times it and checks what comes out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from benchmarks.checks import WrongResultError
from benchmarks.contenders import Setting
from benchmarks.meter import Meter, Span
from benchmarks.queues.cargo import POOL, Cargo, check_bytes, check_order
from benchmarks.tapes import Array, Columns


class Carrier(ABC):
    """It leaves whatever it starts to `resources` to stop."""

    label: str
    # Each is tried, and the fastest is kept. "takes" is how many takes' worth go in at a time.
    settings: Sequence[Setting]

    @abstractmethod
    def __init__(self, cargo: Cargo, resources: ExitStack) -> None: ...

    @abstractmethod
    def carry(self, groups: list[Columns], setting: Setting) -> Iterator[Columns]:
        """Inserts the groups, and yields each take's arrays. At the end all are acknowledged."""

    @abstractmethod
    def held(self) -> int:
        """What the server still has, ready or leased."""


class Trial:
    def __init__(self, cargo: Cargo, carrier: Carrier) -> None:
        self._cargo, self._carrier, self._pool = cargo, carrier, cargo.pool()
        self._groups = [{name: each[n] for name, each in self._pool.items()} for n in range(POOL)]
        self._sent, self._setting, self._meter = 0, carrier.settings[0], Meter()

    def prepare(self, seconds: float) -> tuple[str, Setting]:
        settings, rates = self._carrier.settings, []
        for self._setting in settings:
            self._check_every_byte(1)  # which warms it up too
            rates.append(self.span(seconds).rate)
        self._setting = settings[int(np.argmax(rates))]
        return self._carrier.label, self._setting

    def span(self, seconds: float) -> Span:
        first = self._sent
        numbers: list[Array] = []

        def work() -> int:
            before = self._sent
            numbers.extend(self._cargo.numbers(data).copy() for data in self._carry())
            return (self._sent - before) * self._cargo.rows

        span = self._meter.time(work, lambda: None, seconds)
        check_order(np.concatenate(numbers), np.arange(first, self._sent) % POOL)
        self._meter.wait_until_idle()  # so that no compaction runs in another's turn
        return span

    def finish(self) -> None:
        self._check_every_byte(POOL)
        if held := self._carrier.held():
            raise WrongResultError(f"the server still holds {held:,} that were finished")

    def _carry(self) -> Iterator[Columns]:
        first = self._sent
        self._sent += self._setting["takes"] * self._cargo.take
        groups = [self._groups[number % POOL] for number in range(first, self._sent)]
        return self._carrier.carry(groups, self._setting)

    def _check_every_byte(self, groups: int) -> None:
        seen, end = self._sent, self._sent + groups
        while self._sent < end:
            for data in self._carry():
                numbers = np.arange(seen, seen + self._cargo.take) % POOL
                check_bytes(data, {name: each[numbers] for name, each in self._pool.items()})
                seen += self._cargo.take
        check_order(seen, self._sent)
