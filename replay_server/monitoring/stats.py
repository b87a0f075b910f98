"""All that a shard has measured, as one message: for the Stats call, and for Prometheus."""

import asyncio
import time
from collections.abc import Collection

import numpy as np

from replay_common.wire import replay_pb2 as pb
from replay_common.wire.versions import PROTOCOL
from replay_server.core.table import TableShard
from replay_server.monitoring.ages import Ages
from replay_server.monitoring.histogram import Histogram, round_numbers
from replay_server.monitoring.queues import queue_stats
from replay_server.shard.served_queue import ServedQueue
from replay_server.shard.served_table import ServedTable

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
            max_bytes=table.max_bytes,
            raw_bytes=table.store.raw_bytes,
            updates=self.updates,
            actors=pb.Waiters(count=waiting.actors.count, seconds=waiting.actors.seconds),
            learners=pb.Waiters(count=waiting.learners.count, seconds=waiting.learners.seconds),
            latencies={request: each.message() for request, each in self._latencies.items()},
            ages=self.ages.message(),
            priorities=priorities_of(table, rng),
        )


class Stats(dict[ServedTable, TableMeters]):
    def __init__(self, tables: Collection[ServedTable | ServedQueue]) -> None:
        super().__init__({t: TableMeters(t) for t in tables if isinstance(t, ServedTable)})
        self._tables = tables
        self._started, self._clock_at_start = time.time(), time.monotonic()
        self._rng = np.random.default_rng()  # not a table's own, whose draws it would change

    async def read(self) -> pb.StatsResponse:
        response = pb.StatsResponse(
            started=self._started,
            uptime=time.monotonic() - self._clock_at_start,
            cpu_seconds=time.process_time(),
        )
        for served in self._tables:
            if isinstance(served, ServedQueue):
                response.tables.append(queue_stats(served))
            else:
                response.tables.append(self[served].message(self._rng))
            await asyncio.sleep(0)  # there may be a thousand
        return response


def table_info(served: ServedTable) -> pb.InfoResponse:
    table = served.table
    counters = ["size", "bytes", "inserted", "sampled", "evicted", "stale_updates"]
    return pb.InfoResponse(
        **{name: getattr(table, name) for name in counters},
        capacity=table.spec.share(table.shard),
        episodes=table.store.episodes,
        dropped=table.intake.dropped,
        waiting=served.waiting.reasons(),
        lead=table.ledger.lead if table.spec.ratio else 0,
        protocol=PROTOCOL,
    )


def priorities_of(table: TableShard, rng: np.random.Generator) -> pb.Histogram | None:
    size = table.size
    ranks = rng.integers(size, size=_LOOKED_AT) if size > _LOOKED_AT else np.arange(size)
    priorities = table.selector.priorities(table.ring.slot_of(table.evicted + ranks))
    if priorities is None or not size or not table.spec.alpha:
        return None
    histogram = Histogram(_PRIORITY_BOUNDS)
    histogram.add_all(priorities * _ROUNDING, np.full(len(ranks), size / len(ranks)))
    return histogram.message()
