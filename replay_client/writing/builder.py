"""The entries that calls leave in an outbox, and what builds steps from them.

A caller only appends an entry. The rest is done by a `StepBuilder`, in the worker's jobs.
An entry is one of:

- A row, `(id(builder), ending, priority, *fields)`, for one item or one step. It holds only numbers
  and bytes, so the garbage collector stops tracking it. A small step's is `(id(builder), record)`.
- An event, `(EVENT, builder, steps, apply)`, for anything rarer. `apply` takes the stamp of the
  event's first step, and returns the names of the episodes to truncate.
- A writer's end, `(CLOSE, builder)`.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from replay_client.writing.shelf import Shelved
from replay_common.arrays import Array
from replay_common.fields import Copies
from replay_common.schema import Schema
from replay_common.steps import Steps

Entry = tuple[Any, ...]
Apply = Callable[[int], list[int]]
EVENT, CLOSE = 0, 1
ENDING, PRIORITY, FIELDS = 1, 2, 3  # places in a row
NO_PRIORITY = float("nan")


class BuiltSteps(NamedTuple):
    steps: Steps | None
    # The stamps of steps, and the priorities given for them or NaN. They are sent to any table,
    # since an admin may just have made it prioritized.
    priorities: tuple[Array, Array] | None


class StepBuilder:
    """Turns one writer's entries into steps.

    A call has a step for each of `width` environments, and gives priorities for `lag` calls ago.
    """

    def __init__(self, schema: Schema, width: int = 1, lag: int = 0) -> None:
        self.schema, self.width, self.lag = schema, width, lag
        self._recent = np.zeros(0, np.int64)  # the stamps of the last `lag` calls

    def add_rows(self, rows: Iterable[Entry], stamp: int) -> int:
        """Takes consecutive rows, of which the first has this stamp. Returns how many."""
        raise NotImplementedError

    def reset(self, obs: Copies, chosen: Array) -> list[int]:
        """Starts episodes in the chosen environments. Returns the episodes that this truncates."""
        raise NotImplementedError

    def build(self) -> BuiltSteps | None:
        """Hands over what was added since the last `build`."""
        raise NotImplementedError

    def truncate(self) -> list[int]:
        """Forgets the open episodes, and returns their names."""
        return []

    def forget_lag(self) -> None:
        self._recent = self._recent[:0]

    def awaited(self) -> Array:
        """The stamps of the steps whose priority is still to come."""
        return self._each_step(self._recent)

    def _lagged(self, calls: Array, priorities: Array) -> tuple[Array, Array]:
        """Pairs the priorities that these calls gave with the steps `lag` calls before."""
        calls = np.concatenate([self._recent, calls])
        due = max(len(calls) - self.lag, 0)
        self._recent = calls[due:]
        return self._each_step(calls[:due]), priorities[len(priorities) - due * self.width :]

    def _each_step(self, calls: Array) -> Array:
        """From the first stamp of each call to the stamps of all its steps."""
        return (calls[:, None] + np.arange(self.width)).reshape(-1)


class BulkBuilder(StepBuilder):
    """For what comes from no writer: items, batches and whole episodes."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._parts: list[Steps | Shelved] = []

    def add_rows(self, rows: Iterable[Entry], stamp: int) -> int:
        flat, stride = list(itertools.chain.from_iterable(rows)), FIELDS + len(self.schema.fields)
        count = len(flat) // stride
        columns = [
            field.rows(flat[FIELDS + number :: stride], count)
            for number, field in enumerate(self.schema.fields)
        ]
        given = flat[PRIORITY::stride]
        priorities = None if given.count(NO_PRIORITY) == count else np.array(given)
        self.add(Steps(count, [], columns, priorities=priorities), stamp)
        return count

    def add(self, steps: Steps, stamp: int) -> list[int]:
        steps.stamps = np.arange(stamp, stamp + steps.count)
        self._parts.append(steps)
        return []

    def add_shelved(self, items: Shelved, stamp: int) -> list[int]:
        items.stamp, last = stamp, self._parts[-1] if self._parts else None
        if not (isinstance(last, Shelved) and last.extend(items)):
            self._parts.append(items)
        return []

    def build(self) -> BuiltSteps | None:
        parts = [each.steps() if isinstance(each, Shelved) else each for each in self._parts]
        self._parts = []
        return BuiltSteps(Steps.concatenate(parts), None) if parts else None
