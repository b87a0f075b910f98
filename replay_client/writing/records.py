"""What a call leaves in an outbox, and how the sender reads it.

A call takes effect by appending one tuple to a list, which no interrupt can split. All else is
done by a `Source`, in the sender's jobs. A record is either

- a row, `(id(source), ending, priority, *fields)`, for one item or one step. It holds only numbers
  and bytes, so the garbage collector loses sight of it; or
- an event, `(EVENT, source, steps, apply)`, for anything rarer. `apply` takes the stamp of the
  event's first step, and returns the names of the episodes to truncate; or
- a writer's end, `(CLOSE, source)`.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from replay_common.arrays import Array
from replay_common.schema import Schema
from replay_common.steps import Steps

Record = tuple[Any, ...]
Apply = Callable[[int], list[int]]
EVENT, CLOSE = 0, 1
ENDING, PRIORITY, FIELDS = 1, 2, 3  # places in a row
NO_PRIORITY = float("nan")


class Drained(NamedTuple):
    steps: Steps | None
    # In a prioritized table: the stamps of steps, and the priorities given for them or NaN.
    priorities: tuple[Array, Array] | None


class Source:
    """Turns the records of one writer into steps. Only the sender's jobs use it."""

    def __init__(self, schema: Schema, width: int = 1, lag: int = 0) -> None:
        self.schema, self.width, self.lag = schema, width, lag
        self._recent = np.zeros(0, np.int64)  # the stamps of the last `lag` calls

    def stage(self, rows: Iterable[Record], stamp: int) -> int:
        """Takes consecutive rows, of which the first has this stamp. Returns how many."""
        raise NotImplementedError

    def reset(self, obs: list[bytes], chosen: Array) -> list[int]:
        """Starts episodes in the chosen environments. Returns the names of those they truncate."""
        raise NotImplementedError

    def drain(self, prioritized: bool) -> Drained | None:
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
        return (calls[:, None] + np.arange(self.width)).reshape(-1)
