"""Turns an outbox's entries into steps with stamps and priorities, in the worker's jobs."""

import itertools
import operator

import numpy as np

from replay_client.writing.builder import CLOSE, EVENT, Entry, StepBuilder
from replay_client.writing.dealer import Dealer
from replay_common.arrays import Array
from replay_common.steps import LatePriorities, Steps

_NO_PRIORITIES = np.zeros(0, np.int64), np.zeros(0)


class Stamper:
    """Each step gets a stamp, and shards store steps in the order of their stamps.

    So a table's contents depend on the order of the calls alone, not on when requests were sent.
    """

    def __init__(self, dealer: Dealer, bulk: StepBuilder) -> None:
        self._dealer = dealer
        self._builders: dict[int, StepBuilder] = {id(bulk): bulk}
        self._stamp = 0  # of the next step
        self._first_unsent = 0  # a stamp
        self._any_lag = False  # it stays true, so that shards hear when nothing is awaited any more

    def send(self, entries: list[Entry], closing: bool) -> None:
        for key, group in itertools.groupby(entries, operator.itemgetter(0)):
            if key == EVENT:
                for _, builder, count, apply in group:
                    self._builders[id(builder)] = builder
                    truncated = apply(self._stamp)
                    self._stamp += count
                    if truncated:  # now, since an episodic table takes episodes as they end
                        self._send_built(truncated)
            elif key == CLOSE:
                for _, builder in group:
                    self._close(builder)
            else:
                self._stamp += self._builders[key].add_rows(group, self._stamp)
        self._send_built([])
        if closing:
            self._send_built(self._dealer.open_episodes)

    def _close(self, builder: StepBuilder) -> None:
        if id(builder) in self._builders:
            self._send_built(builder.truncate())
            builder.forget_lag()
            del self._builders[id(builder)]

    def _send_built(self, truncated: list[int]) -> None:
        builders = self._builders.values()
        built = [each for builder in builders if (each := builder.build())]
        parts = [each.steps for each in built if each.steps]
        steps = Steps.concatenate(parts) if parts else None
        given = [each.priorities for each in built if each.priorities]
        late = self._attach_priorities(steps, given)
        self._first_unsent = self._stamp
        self._dealer.send(steps, late, truncated)

    def _attach_priorities(
        self, steps: Steps | None, given: list[tuple[Array, Array]]
    ) -> LatePriorities | None:
        """Gives these steps their priorities. Returns those that are for steps sent before."""
        if not given and not self._any_lag:
            return None
        stamps, values = map(np.concatenate, zip(_NO_PRIORITIES, *given, strict=True))
        known, current = ~np.isnan(values), stamps >= self._first_unsent
        if steps is not None and steps.stamps is not None and (known & current).any():
            by_stamp = np.full(self._stamp - self._first_unsent, np.nan)
            by_stamp[steps.stamps - self._first_unsent] = steps.priorities_or_nan()
            by_stamp[stamps[current] - self._first_unsent] = values[current]
            steps.priorities = by_stamp[steps.stamps - self._first_unsent]
        awaited = [builder.awaited() for builder in self._builders.values() if builder.lag]
        self._any_lag |= bool(awaited)
        if not self._any_lag:
            return None
        late = known & ~current
        return LatePriorities(stamps[late], values[late], np.concatenate([stamps[:0], *awaited]))
