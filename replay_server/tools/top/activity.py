"""From the shards' counters to rates, distributions and the bottleneck."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from replay_common.wire import replay_pb2 as pb
from replay_server.tools.stages import Stages, down, holdup
from replay_server.tools.top.watcher import Reading, StatsSpan

_NOTABLE_WAIT = 0.1  # of the time
_SATURATED = 0.9  # of a core; a shard's loop can't use more than one


class Buckets(dict[float, float]):
    """A histogram: counts by upper bound, in rising order."""

    @property
    def total(self) -> float:
        return sum(self.values())

    def add(self, histogram: pb.Histogram, less: pb.Histogram | None = None) -> None:
        earlier = itertools.repeat(0.0) if less is None else less.counts
        bounds = [*histogram.bounds, math.inf]
        for bound, count, known in zip(bounds, histogram.counts, earlier, strict=False):
            self[bound] = self.get(bound, 0) + count - known

    def quantile(self, part: float) -> float:
        """The lowest bound with at least this part of the values at or below it."""
        wanted, running = part * self.total, itertools.accumulate(self.values())
        return next(bound for bound, below in zip(self, running, strict=True) if below >= wanted)


@dataclass
class Activity:
    """Of one table over the shards, or of one shard over its tables. Rates are per second."""

    size: int = 0
    bytes: int = 0
    max_bytes: int = 0
    raw_bytes: int = 0
    inserts: float = 0
    draws: float = 0
    updates: float = 0
    stale_updates: float = 0
    # Parts of the time, on the shard with the most waiting: any one shard can stop a client.
    actors_wait: float = 0
    learners_wait: float = 0
    priorities: Buckets = field(default_factory=Buckets)
    ages: Buckets = field(default_factory=Buckets)
    ages_so_far: Buckets = field(default_factory=Buckets)
    draw_seconds: Buckets = field(default_factory=Buckets)
    # These two are only for a queue whose shard is up.
    queue: pb.InfoResponse = field(default_factory=pb.InfoResponse)
    finishes: float = 0

    @property
    def stages(self) -> Stages:
        return {stage.name: stage for stage in self.queue.stages}

    @property
    def has_leases(self) -> bool:
        return any(stage.leased for stage in self.queue.stages)

    def add(self, span: StatsSpan, before: pb.TableStats, after: pb.TableStats) -> None:
        self.size += after.info.size
        self.bytes += after.info.bytes
        self.max_bytes += after.max_bytes
        self.raw_bytes += after.raw_bytes
        self.inserts += span.rate(after.info.inserted - before.info.inserted)
        self.draws += span.rate(after.info.sampled - before.info.sampled)
        self.updates += span.rate(after.updates - before.updates)
        self.stale_updates += span.rate(after.info.stale_updates - before.info.stale_updates)
        self.actors_wait = max(self.actors_wait, _share(span, before.actors, after.actors))
        self.learners_wait = max(self.learners_wait, _share(span, before.learners, after.learners))
        self.priorities.add(after.priorities)
        self.ages.add(after.ages, less=before.ages)
        self.ages_so_far.add(after.ages)
        self.draw_seconds.add(after.latencies["sample"], less=before.latencies["sample"])
        self.finishes += span.rate(after.info.finished - before.info.finished)
        if after.info.stages:
            self.queue = after.info


def _share(span: StatsSpan, before: pb.Waiters, after: pb.Waiters) -> float:
    """The part of the span in which some client waited."""
    if not span.seconds:
        return 1 if after.count else 0
    return min(span.rate(after.seconds - before.seconds), 1)


def activities(
    reading: Reading, names: Iterable[str]
) -> tuple[dict[str, Activity], dict[int, Activity]]:
    """Of these tables: by table, and by shard for those that are up."""
    tables = {name: Activity() for name in names if name in reading.tables}
    shards = {index: Activity() for index in reading.spans}
    for index, span in reading.spans.items():
        for before, after in zip(span.before.tables, span.after.tables, strict=True):
            if after.name in tables and index in reading.tables[after.name].holders:
                tables[after.name].add(span, before, after)
                shards[index].add(span, before, after)
    return tables, shards


def cpu(span: StatsSpan) -> float:
    return span.rate(span.after.cpu_seconds - span.before.cpu_seconds)


def bottlenecks(
    reading: Reading, tables: dict[str, Activity], queues: dict[str, Activity]
) -> list[str]:
    """A line for the server and its drawn tables, and one for each queue that is held up."""
    if not reading.spans:
        return ["No shard answers."]
    lines = [_bottleneck(reading, tables)]
    lines += [_holdup(reading, name, each) for name, each in queues.items()]
    return list(filter(None, lines)) or [_at_ease(reading, [*tables.values(), *queues.values()])]


def _holdup(reading: Reading, name: str, queue: Activity) -> str:
    if not queue.stages:
        return down(name, reading.tables[name].holders[0])
    if max(queue.actors_wait, queue.learners_wait) < _NOTABLE_WAIT:
        return ""
    return holdup(name, queue.stages, queue.queue.waiting)


def _bottleneck(reading: Reading, tables: dict[str, Activity]) -> str:
    load, shard = max((cpu(span), index) for index, span in reading.spans.items())
    if load >= _SATURATED:
        return f"The server is the bottleneck: shard {shard} uses {load:.0%} of a core."
    waits = [(each.learners_wait, "Actors", "learners", name) for name, each in tables.items()]
    waits += [(each.actors_wait, "Learners", "actors", name) for name, each in tables.items()]
    if waits and max(waits)[0] >= _NOTABLE_WAIT:
        share, slow, waiting, name = max(waits)
        return f"{slow} are the bottleneck: {waiting} wait {share:.0%} of the time on {name!r}."
    return ""


def _at_ease(reading: Reading, tables: list[Activity]) -> str:
    if not all(span.seconds for span in reading.spans.values()):
        return "Measuring."
    if any(each.inserts or each.draws or each.has_leases for each in tables):
        return "Neither side waits for the other, and no shard is at its limit."
    return "Idle: nothing is being inserted or drawn."
