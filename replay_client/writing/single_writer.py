"""The writer for one environment. `step` is the hottest path that an actor has."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replay_client.writing import records
from replay_client.writing.builder import (
    ENDING,
    FIELDS,
    NO_PRIORITY,
    PRIORITY,
    BuiltSteps,
    Entry,
    StepBuilder,
)
from replay_client.writing.outbox import Outbox
from replay_client.writing.writer import Writer, endings, flags
from replay_common.arrays import Array, ranges
from replay_common.errors import InvalidInputError
from replay_common.fields import Copies
from replay_common.schema import Schema
from replay_common.steps import RUN, TERMINATED, TRUNCATED, Steps

_BOOLS = (bool, np.bool_)
_ALL = np.ones(1, bool)


class SingleWriter(Writer):
    def __init__(self, actor: object, outbox: Outbox, lag: int) -> None:
        super().__init__(actor, outbox, (), lag)
        self._open = False
        self._pack: records.Pack | None = None

    def reset(self, obs: Any, mask: Any = None) -> None:
        if mask is None or flags(mask, "mask", ()):
            row = self._copied_obs(obs, replaces_all=True)
            self._open = False
            self._commit_reset(row, _ALL)
            self._open = True

    def step(
        self,
        action: Any,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        *,
        priority: Any = None,
        extras: Any = None,
        final_obs: Any = None,
    ) -> None:
        outbox = self._outbox
        if outbox.needs_check:
            outbox.check()
        if not self._open:
            raise InvalidInputError(
                "no episode is open: call writer.reset(obs) first, and again after each ending"
            )
        if final_obs is not None:
            raise InvalidInputError("final_obs is for writers with autoreset='same_step'")
        if terminated is False and truncated is False:
            ending = 0
        elif type(terminated) in _BOOLS and type(truncated) in _BOOLS:
            ending = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
        else:
            ending = int(endings(terminated, truncated, ()))
        priority = NO_PRIORITY if priority is None else outbox.checked_priority(priority)
        if self._schema is None:
            self._first_step(action, obs, reward, extras)
        weight: float = 1
        if (pack := self._pack) is not None and extras is None:
            entry: Entry = self._builder_id, pack(ending, priority, obs, action, reward)
        else:
            row: list[Any] = [self._builder_id, ending, priority]
            self._copy_obs(obs, row)
            self._copy_action(action, row)
            self._copy_reward(reward, row)
            if extras is not None or self._has_extras:
                self._copy_extras(extras, row)
            entry, weight = tuple(row), outbox.scale.weigh(row[FIELDS:]) if outbox.scale else 1
        if ending:
            self._open = False
        outbox.commit(entry, weight)

    def _refuse_steps(self) -> None:
        self._open = False

    def _new_builder(self, schema: Schema) -> StepBuilder:
        self._pack = records.packer(schema) if records.suits(schema) else None
        kind = _SingleBuilder if self._pack is None else _RecordBuilder
        return kind(schema, int(self._first_names[0]), self._lag)


class _SingleBuilder(StepBuilder):
    def __init__(self, schema: Schema, first_name: int, lag: int) -> None:
        super().__init__(schema, 1, lag)
        self._name = first_name - 1  # each reset counts up
        self._stride = FIELDS + len(schema.fields)
        self._rows: list[Any] = []  # the rows, end to end
        self._spans: list[tuple[int, int]] = []  # of consecutive stamps: the first, and how many
        self._runs: list[tuple[int, int, int, int, int]] = []  # in the order of RUN's fields
        self._first_obs: list[Copies] = []  # of each run
        self._obs: Copies = []  # the observation that the next action acts on
        self._length = 0  # of the open episode

    def reset(self, obs: Copies, chosen: Array) -> list[int]:
        names = self.truncate()
        self._name, self._obs = self._name + 1, obs
        return names

    def truncate(self) -> list[int]:
        length, self._length = self._length, 0
        return [self._name] if length else []

    def add_rows(self, rows: Iterable[Entry], stamp: int) -> int:
        """Only the last row can have an ending, since a reset must come before another."""
        count, ending, obs = self._keep(rows)
        self._spans.append((stamp, count))
        start = self._length
        if start and self._runs:  # the last run goes on
            _, _, start, _, _ = self._runs.pop()
        else:
            self._first_obs.append(self._obs)
        self._runs.append((0, self._name, start, self._length + count - start, ending))
        self._obs, self._length = obs, 0 if ending else self._length + count
        return count

    def build(self) -> BuiltSteps | None:
        if not self._runs:
            return None
        split, (given, *columns) = self.schema.obs_fields, self._columns()
        runs, stamps = np.array(self._runs, RUN), ranges(*np.array(self._spans).T)
        steps = Steps(len(stamps), columns[:split], columns[split:], runs, stamps=stamps)
        self._rows, self._spans, self._runs, self._first_obs = [], [], [], []
        return BuiltSteps(steps, self._lagged(stamps, given))

    def _keep(self, rows: Iterable[Entry]) -> tuple[int, int, Copies]:
        """Returns how many there are, and the last one's ending and observation."""
        before = len(self._rows)
        self._rows += itertools.chain.from_iterable(rows)
        count, last = (len(self._rows) - before) // self._stride, self._rows[-self._stride :]
        return count, last[ENDING], last[FIELDS : FIELDS + self.schema.obs_fields]

    def _columns(self) -> list[Array]:
        """The priorities, and then each field's rows."""
        columns: list[Array] = [np.fromiter(self._rows[PRIORITY :: self._stride], np.float64)]
        for number, field in enumerate(self.schema.fields):
            parts = self._rows[FIELDS + number :: self._stride]
            if number < self.schema.obs_fields:
                later, parts = parts, []
                for first, span in self._by_run():
                    parts += [first[number], *later[span]]
            columns.append(field.rows(parts, len(parts)))
        return columns

    def _by_run(self) -> Iterator[tuple[Copies, slice]]:
        """The one more observation that each run starts with, and the places of its steps."""
        done = 0
        for first, (*_, length, _) in zip(self._first_obs, self._runs, strict=True):
            yield first, slice(done, done := done + length)


class _RecordBuilder(_SingleBuilder):
    def _keep(self, rows: Iterable[Entry]) -> tuple[int, int, Copies]:
        before = len(self._rows)
        self._rows += map(operator.itemgetter(1), rows)
        return len(self._rows) - before, *records.ending_and_obs(self.schema, self._rows[-1])

    def _columns(self) -> list[Array]:
        priorities, later, *rest = records.columns(self.schema, self._rows)
        obs: list[Array] = []
        for first, span in self._by_run():
            obs += self.schema.fields[0].rows(first, 1), later[span]
        return [priorities.copy().view(np.float64)[:, 0], np.concatenate(obs), *rest]
