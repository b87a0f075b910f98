"""Alternates timed spans between entries, so that a noisy machine treats them all alike."""

import statistics
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from benchmarks.meter import Span
from benchmarks.trial import Entry, Setup
from benchmarks.worker import Worker

OURS = {"ours": [sys.executable], "remote": ["env", "REPLAY_TRANSPORT=grpc", sys.executable]}


@dataclass(frozen=True)
class Result:
    entry: Entry
    setup: Setup
    spans: list[Span] = field(default_factory=list)
    idle: list[Span] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def rates(self) -> list[float]:
        return [span.rate for span in self.spans]

    @property
    def client_us(self) -> float:
        return statistics.median(span.client_us for span in self.spans)

    @property
    def server_us(self) -> float:
        return statistics.median(span.server_us for span in self.spans)

    @property
    def cpu_us(self) -> float:
        return statistics.median(span.client_us + span.server_us for span in self.spans)

    @property
    def idle_cores(self) -> float:
        """The CPU used while the others had their turns, which should be none."""
        cpu = sum(span.client_cpu + span.server_cpu for span in self.idle)
        return cpu / sum(span.seconds for span in self.idle)


def race(
    entries: Sequence[Entry],
    rounds: int,
    seconds: float,
    pythons: Mapping[str, Sequence[str]] = OURS,
) -> list[Result]:
    with ExitStack() as stack:
        running = []
        for entry in entries:
            worker = stack.enter_context(closing(Worker(entry, pythons[entry.contender])))
            running.append((worker, Result(entry, worker.call("prepare"))))
        for turn in range(rounds):
            for worker, result in reversed(running) if turn % 2 else running:
                idle, span = worker.call("span", seconds)
                result.idle.append(idle)
                result.spans.append(span)
        for worker, _ in running:
            worker.call("finish")
    return [result for _, result in running]
