"""All that a shard has measured, as one message: for the Stats call, and for Prometheus."""

import asyncio
import time

import numpy as np

from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import write_spec
from replay_common.wire.versions import PROTOCOL
from replay_server.core.table import NO_LIMIT, TableShard
from replay_server.monitoring.ages import Ages
from replay_server.monitoring.histogram import Histogram, round_numbers
from replay_server.monitoring.queues import queue_stats
from replay_server.shard.served_queue import ServedQueue
from replay_server.shard.served_table import ServedTable
from replay_server.shard.tables import Tables

_LATENCY_BOUNDS = round_numbers(-4, 1)  # seconds
_PRIORITY_BOUNDS = round_numbers(-9, 9)
_LOOKED_AT = 4096  # steps, for a histogram of priorities
_ROUNDING = 1 - 1e-9  # so that a priority of 0.1, worked back from its mass, is not above 0.1


class TableMeters:
    """Each note costs a microsecond or so."""

    def __init__(self, served: ServedTable) -> None:
        self._served, self.ages, self.updates = served, Ages(served.table), 0
        self._latencies = {n: Histogram(_LATENCY_BOUNDS) for n in ("insert", "sample", "update")}
        served.on_arrival = lambda position: self.ages.arrived(position, served.table.newest[0])

    def answered(self, request: str, start: float) -> None:
        self._latencies[request].add(time.perf_counter() - start)

    def message(self, rng: np.random.Generator) -> pb.TableStats:
        table, waiting = self._served.table, self._served.waiting
        return pb.TableStats(
            name=table.spec.name,
            info=table_info(self._served),
            max_bytes=0 if table.max_stored_bytes == NO_LIMIT else table.max_stored_bytes,
            raw_bytes=table.store.raw_bytes,
            updates=self.updates,
            actors=pb.Waiters(count=waiting.actors.count, seconds=waiting.actors.seconds),
            learners=pb.Waiters(count=waiting.learners.count, seconds=waiting.learners.seconds),
            latencies={request: each.message() for request, each in self._latencies.items()},
            ages=self.ages.message(),
            priorities=priorities_of(table, rng),
        )


class Stats(dict[ServedTable, TableMeters]):
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.follow_tables()
        self._started, self._clock_at_start = time.time(), time.monotonic()
        self._rng = np.random.default_rng()  # not a table's own, whose draws it would change

    def __missing__(self, dropped: ServedTable) -> TableMeters:
        return TableMeters(dropped)

    def follow_tables(self) -> None:
        drawn = [each for each in self._tables.served.values() if isinstance(each, ServedTable)]
        meters = {served: self.get(served) or TableMeters(served) for served in drawn}
        self.clear()
        self.update(meters)

    async def read(self) -> pb.StatsResponse:
        response = pb.StatsResponse(
            started=self._started,
            uptime=time.monotonic() - self._clock_at_start,
            cpu_seconds=time.process_time(),
            digest=self._tables.applied,
        )
        for served in self._tables.served.values():
            if isinstance(served, ServedQueue):
                response.tables.append(queue_stats(served))
            else:
                response.tables.append(self[served].message(self._rng))
            await asyncio.sleep(0)  # there may be a thousand
        return response


def table_info(served: ServedTable) -> pb.InfoResponse:
    table, deleted = served.table, served.table.store.deleted
    return pb.InfoResponse(
        **{name: getattr(table, name) for name in ("size", "sampled", "stale_updates")},
        bytes=table.stored_bytes,
        inserted=table.inserted - table.first,
        evicted=max(table.evicted - table.first - deleted.total + deleted.held, 0),
        deleted=deleted.total,
        spec=write_spec(table.spec),
        capacity=table.spec.share(table.shard),
        episodes=table.store.episodes,
        dropped=table.intake.dropped,
        waiting=served.waiting.reasons(),
        lead=table.ledger.lead if table.spec.ratio else 0,
        protocol=PROTOCOL,
    )


def priorities_of(table: TableShard, rng: np.random.Generator) -> pb.Histogram | None:
    size, span = table.size, len(table.ring)
    ranks = rng.integers(span, size=_LOOKED_AT) if span > _LOOKED_AT else np.arange(span)
    ranks = ranks[table.holds(table.evicted + ranks)]
    priorities = table.selector.priorities(table.ring.slot_of(table.evicted + ranks))
    if priorities is None or not len(ranks) or not table.spec.alpha:
        return None
    histogram = Histogram(_PRIORITY_BOUNDS)
    histogram.add_all(priorities * _ROUNDING, np.full(len(ranks), size / len(ranks)))
    return histogram.message()
