"""The writer for one environment. `step` is the hottest path that an actor has."""

from typing import Any

import numpy as np

from replay_client.data.arrays import joined_rows
from replay_client.data.steps import RUN, TERMINATED, TRUNCATED, Steps
from replay_client.errors import InvalidInputError
from replay_client.writing.outbox import Outbox
from replay_client.writing.writer import Writer, endings, flags

_BOOLS = (bool, np.bool_)


class SingleWriter(Writer):
    def __init__(self, actor: object, outbox: Outbox, lag: int) -> None:
        super().__init__(actor, outbox, (), lag)
        self._open = False
        self._name = (self._environment << 32) - 1
        self._rows: list[bytes] = []  # each staged step's fields, with the observation after it
        self._stamps: list[int] = []
        self._runs: list[tuple[int, int, int, int, int]] = []  # as RUN
        self._first_rows: list[list[bytes]] = []  # each run's first observation
        # The run in progress began with `_obs`, at this step of its episode and of `_stamps`.
        self._start = self._mark = 0

    def reset(self, obs: Any, mask: Any = None) -> None:
        if mask is not None and not flags(mask, "mask", ()):
            return
        row = self._first_obs(obs, replaces_all=True)
        outbox = self._outbox
        with outbox.lock:
            if self._open and (self._start or len(self._stamps) > self._mark):
                outbox.seal([self._name])
            self._obs, self._open, self._start = row, True, 0
            self._name += 1
            outbox.sources[self] = None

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
        if outbox.attention:
            outbox.attend()
        if not self._open:
            raise InvalidInputError(
                "no episode is open: call writer.reset(obs) first, and again after each ending"
            )
        if final_obs is not None:
            raise InvalidInputError("final_obs is for writers with autoreset='same_step'")
        if type(terminated) in _BOOLS and type(truncated) in _BOOLS:
            ending = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
        else:
            ending = int(endings(terminated, truncated, ()))
        if priority is not None:
            priority = outbox.magnitude(priority)
        if self._schema is None:
            self._bind(action, obs, reward, extras)
        row: list[bytes] = []
        self._pack_obs(obs, row)
        self._pack_action(action, row)
        self._pack_reward(reward, row)
        if extras is not None or self._has_extras:
            self._pack_extras(extras, row)

        with outbox.lock:
            stamp = outbox.stamp
            self._rows += row
            self._stamps.append(stamp)
            outbox.stamp = stamp + 1
            target = self._lagged(stamp) if self._lag else stamp
            if priority is not None and target is not None:
                outbox.priority_stamps.append(target)
                outbox.priority_values.append(priority)
            if ending:
                self._end_run(ending)
                self._open = False
            if outbox.stamp >= outbox.checkpoint_at:
                outbox.checkpoint()

    def _end_run(self, ending: int) -> None:
        length = len(self._stamps) - self._mark
        if length and self._schema is not None:
            self._runs.append((0, self._name, self._start, length, ending))
            self._first_rows.append(self._obs)
            self._obs = self._rows[-len(self._schema.fields) :][: self._schema.obs_fields]
            self._start += length
            self._mark += length

    def _drain(self) -> Steps | None:
        self._end_run(0)
        if not self._runs or self._schema is None:
            return None
        fields, obs_fields = self._schema.fields, self._schema.obs_fields
        runs, count = np.array(self._runs, RUN), len(self._stamps)
        columns = []
        for number, field in enumerate(fields):
            parts = self._rows[number :: len(fields)]
            if number < obs_fields:
                later, parts, done = parts, [], 0
                for first, run in zip(self._first_rows, self._runs, strict=True):
                    parts += [first[number], *later[done : done + run[3]]]
                    done += run[3]
            columns.append(joined_rows(parts, len(parts), field.row_bytes))
        stamps = np.array(self._stamps, np.int64)
        self._rows, self._stamps, self._runs, self._first_rows, self._mark = [], [], [], [], 0
        return Steps(count, columns[:obs_fields], columns[obs_fields:], runs, stamps=stamps)

    def _abandon(self) -> list[int]:
        was_open, self._open = self._open, False
        return [self._name] if was_open else []

    def _idle(self) -> bool:
        return not self._open
