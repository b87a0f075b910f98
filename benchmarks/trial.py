"""One contender on one workload: fills its table, times spans and checks what came of them."""

import itertools
import pkgutil
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil

from benchmarks import checks
from benchmarks.contenders import Contender, Setting
from benchmarks.meter import Meter, Span
from benchmarks.tapes import TAPES, Columns
from benchmarks.workloads import Workload

# A span's first moments would otherwise be credited with what was prefetched before it.
WARM_UP_SECONDS = 0.25
TUNING_SECONDS = 0.5


@dataclass(frozen=True)
class Entry:
    contender: str
    workload: Workload
    steps: int  # the table's capacity
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    version: str
    setting: Setting
    bytes_per_step: float


class Trial:
    def __init__(self, entry: Entry) -> None:
        name = entry.contender
        kind = pkgutil.resolve_name(f"benchmarks.contenders.{name}:{name.title()}")
        self.workload, self.tape = entry.workload, TAPES[entry.workload.tape]()
        own_bytes = psutil.Process().memory_info().rss
        self.contender: Contender = kind(self.workload, self.tape, entry.steps, **entry.options)
        self.meter = Meter()
        # A buffer in this process has already taken memory by being made.
        self._empty_bytes = self.meter.resident_bytes() if self.meter.servers else own_bytes
        errors = np.random.default_rng(0).exponential(size=(101, self.workload.batch_size))
        self._priorities = itertools.cycle(errors)
        self._keys_count_steps = (
            name in ("ours", "remote", "released") and entry.options.get("shards", 1) == 1
        )
        self._written = 0
        self._last_drawn: list[Columns] = []

    def prepare(self) -> Setup:
        """Fills the table, so that writes evict, and chooses the fastest setting."""
        settings = self.contender.settings
        self._use(settings[0])
        if self.workload.writes:
            while self._written < self.contender.capacity:
                self._work()
        else:
            self.contender.fill()
        self._run(WARM_UP_SECONDS)
        growth = self.meter.resident_bytes() - self._empty_bytes
        best = settings[0]
        if len(settings) > 1 and self.workload.job != "memory":
            best = max([*settings, *settings], key=self._try)  # each twice, against noise
            self._use(best)
        self._check()
        self.meter.wait_until_idle()
        return Setup(self.contender.version, best, growth / self.contender.capacity)

    def span(self, seconds: float) -> tuple[Span, Span]:
        """The idle time since the last span, and then a timed span."""
        idle = self.meter.read(items=0)
        self._run(min(WARM_UP_SECONDS, seconds))
        span = self._run(seconds)
        self._check()
        self.meter.wait_until_idle()
        return idle, span

    def finish(self) -> None:
        """The last check, which spoils the table's priorities."""
        if self.workload.prioritized:
            _, favourites = next(self._draws)
            self.contender.update(favourites, np.full(len(favourites), 1e15))
            checks.check_favoured(favourites, (keys for _, keys in self._draws))

    def _use(self, setting: Setting) -> None:
        if self.workload.writes:
            self._write = self.contender.writer(setting)
        else:
            self._draws = self.contender.draws(setting)

    def _try(self, setting: Setting) -> float:
        self._use(setting)
        self._run(WARM_UP_SECONDS)
        return self._run(TUNING_SECONDS).rate

    def _run(self, seconds: float) -> Span:
        return self.meter.time(self._work, self.contender.flush, seconds)

    def _work(self) -> int:
        if self.workload.writes:
            steps = self._write()
            self._written += steps
            return steps
        data, keys = next(self._draws)
        if self.workload.prioritized:
            self.contender.update(keys, next(self._priorities))
        self._last_drawn = [data]
        return self.workload.batch_size

    def _check(self) -> None:
        if self.workload.writes:
            checks.check_count(self._written, self.contender.inserted())
        draws = self.contender.draws({}) if self.workload.writes else self._draws
        fresh, keys = zip(*itertools.islice(draws, 4), strict=True)
        if self._keys_count_steps:
            checks.check_spread(np.concatenate(keys), self.contender.capacity)
        batches = [*self._last_drawn, *fresh]
        checks.check_variety(batches)
        size = self.workload.batch_size
        for data in batches:
            if self.workload.sequences:
                checks.check_sequences(self.tape, data, size, self.contender.sequence_frames)
            else:
                checks.check_transitions(self.tape, data, size, self.workload.frame_stack)
