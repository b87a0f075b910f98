"""Turns an outbox's records into steps with stamps and priorities, in the sender's jobs."""

import itertools
import operator
from collections.abc import Iterable

import numpy as np

from replay_client.writing.lanes import Lanes
from replay_client.writing.records import (
    CLOSE,
    EVENT,
    FIELDS,
    NO_PRIORITY,
    PRIORITY,
    Drained,
    Record,
    Source,
)
from replay_common.arrays import Array, joined_rows
from replay_common.schema import Schema
from replay_common.steps import LatePriorities, Steps

_NO_PRIORITIES = np.zeros(0, np.int64), np.zeros(0)


class Loose(Source):
    """The source for what comes from no writer: items, batches and whole episodes."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema, width=0)
        self._parts: list[Steps] = []

    def stage(self, rows: Iterable[Record], stamp: int) -> int:
        flat, stride = list(itertools.chain.from_iterable(rows)), FIELDS + len(self.schema.fields)
        count = len(flat) // stride
        columns = [
            joined_rows(flat[FIELDS + number :: stride], count, field.row_bytes)
            for number, field in enumerate(self.schema.fields)
        ]
        given = flat[PRIORITY::stride]
        none = given.count(NO_PRIORITY) == count
        self.add(Steps(count, [], columns, priorities=None if none else np.array(given)), stamp)
        return count

    def add(self, steps: Steps, stamp: int) -> list[int]:
        steps.stamps = np.arange(stamp, stamp + steps.count)
        self._parts.append(steps)
        return []

    def drain(self, prioritized: bool) -> Drained | None:
        parts, self._parts = self._parts, []
        if not parts:
            return None
        steps = Steps.concatenate(parts)
        if not prioritized:
            steps.priorities = None
        return Drained(steps, None)


class Sealer:
    """Each step gets a stamp, and shards store steps in the order of their stamps.

    So a table's contents depend on the order of the calls alone, not on when requests were sealed.
    """

    def __init__(self, lanes: Lanes, loose: Loose, prioritized: bool) -> None:
        self._lanes, self._prioritized = lanes, prioritized
        self._sources: dict[int, Source] = {id(loose): loose}
        self._stamp = self._sent = 0  # the next step's, and the first unsent one's
        self._any_lag = False

    def seal(self, records: list[Record], closing: bool) -> None:
        for key, group in itertools.groupby(records, operator.itemgetter(0)):
            if key == EVENT:
                for _, source, count, apply in group:
                    self._sources[id(source)] = source
                    truncated = apply(self._stamp)
                    self._stamp += count
                    if truncated:  # now, since an episodic table takes episodes as they end
                        self._send(truncated)
            elif key == CLOSE:
                for _, source in group:
                    self._close(source)
            else:
                self._stamp += self._sources[key].stage(group, self._stamp)
        self._send([])
        if closing:
            self._send(self._lanes.open_episodes)

    def _close(self, source: Source) -> None:
        if id(source) in self._sources:
            self._send(source.truncate())
            source.forget_lag()
            del self._sources[id(source)]

    def _send(self, truncated: list[int]) -> None:
        sources = self._sources.values()
        drained = [each for source in sources if (each := source.drain(self._prioritized))]
        parts = [each.steps for each in drained if each.steps]
        steps = Steps.concatenate(parts) if parts else None
        late = self._attach(steps, [each.priorities for each in drained if each.priorities])
        self._sent = self._stamp
        self._lanes.send(steps, late, truncated)

    def _attach(
        self, steps: Steps | None, given: list[tuple[Array, Array]]
    ) -> LatePriorities | None:
        """Gives these steps their priorities. Returns those that are for steps sent before."""
        if not self._prioritized:
            return None
        stamps, values = map(np.concatenate, zip(_NO_PRIORITIES, *given, strict=True))
        known, current = ~np.isnan(values), stamps >= self._sent
        if steps is not None and steps.stamps is not None and (known & current).any():
            by_stamp = np.full(self._stamp - self._sent, np.nan)
            by_stamp[steps.stamps - self._sent] = steps.priorities_or_nan()
            by_stamp[stamps[current] - self._sent] = values[current]
            steps.priorities = by_stamp[steps.stamps - self._sent]
        awaited = [source.awaited() for source in self._sources.values() if source.lag]
        self._any_lag |= bool(awaited)
        if not self._any_lag:
            return None
        late = known & ~current
        return LatePriorities(stamps[late], values[late], np.concatenate([stamps[:0], *awaited]))
