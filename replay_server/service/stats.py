"""All that a shard has measured, as one message: for the Stats call, and for Prometheus."""

import asyncio
import time
from collections.abc import Iterable

import numpy as np

from replay_client.wire import replay_pb2 as pb
from replay_server.core.state import TableState
from replay_server.service.hosted import HostedTable
from replay_server.service.meters import Histogram, round_numbers

_PRIORITY_BOUNDS = round_numbers(-9, 9)
_LOOKED_AT = 4096  # steps, for a histogram of priorities
_ROUNDING = 1 - 1e-9  # so that a priority of 1, worked back from its mass, is not above 1


class Stats:
    def __init__(self, tables: Iterable[HostedTable]) -> None:
        self._tables = list(tables)
        self._started, self._clock_at_start = time.time(), time.monotonic()
        self._rng = np.random.default_rng()  # a table's own must give the same draws, seen or not

    async def read(self) -> pb.StatsResponse:
        response = pb.StatsResponse(
            started=self._started,
            uptime=time.monotonic() - self._clock_at_start,
            cpu_seconds=time.process_time(),
        )
        for table in self._tables:
            response.tables.append(self._of_table(table))
            await asyncio.sleep(0)  # there may be a thousand
        return response

    def _of_table(self, table: HostedTable) -> pb.TableStats:
        state = table.state
        return pb.TableStats(
            name=state.spec.name,
            info=table.info(),
            max_bytes=state.max_bytes,
            raw_bytes=state.size * state.table.schema.row_bytes if state.table else 0,
            updates=table.updates,
            actors=table.gate.actors.message(),
            learners=table.gate.learners.message(),
            latencies={kind: each.message() for kind, each in table.latencies.items()},
            ages=table.ages.message(),
            priorities=priorities_of(state, self._rng),
        )


def priorities_of(state: TableState, rng: np.random.Generator) -> pb.Histogram | None:
    table, size = state.table, state.size
    if table is None or table.masses is None or not size or not state.spec.alpha:
        return None
    ranks = rng.integers(size, size=_LOOKED_AT) if size > _LOOKED_AT else np.arange(size)
    masses = table.masses[table.ring.slot_of(state.evicted + ranks)]
    histogram = Histogram(_PRIORITY_BOUNDS)
    histogram.add_all(
        state.priorities.of_masses(masses) * _ROUNDING, np.full(len(ranks), size / len(ranks))
    )
    return histogram.message()
