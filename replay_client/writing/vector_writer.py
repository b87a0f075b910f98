"""The writer for a vector environment, with no Python for each environment."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replay_client.writing.builder import BuiltSteps, StepBuilder
from replay_client.writing.outbox import Outbox
from replay_client.writing.writer import Writer, endings, flags, merge_rows
from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_common.fields import Copies
from replay_common.nests import fields_of
from replay_common.priorities import checked_priorities
from replay_common.schema import Schema
from replay_common.steps import RUN, TERMINATED, Steps

AUTORESET_MODES = ("next_step", "same_step", "disabled")


class _Step(NamedTuple):
    """One `step`. Arrays have an entry for each environment, and never change."""

    seen: Copies  # the observations that the next actions act on
    after: Copies  # the same, but with final observations
    rest: Copies  # the other fields
    stored: Array  # false where the call was a reset, or has no final observation
    endings: Array
    priorities: Array | None
    starting: Array | None  # where `seen` starts an episode
    truncating: Array | None  # where an episode ends without this step


class _Call(NamedTuple):
    """A `_Step`, and its place in each environment's episode."""

    step: _Step
    before: Copies  # the observations acted on
    names: Array
    numbers: Array  # of each step in its episode
    stamp: int


class VectorWriter(Writer):
    def __init__(self, actor: object, outbox: Outbox, count: int, mode: str, lag: int) -> None:
        super().__init__(actor, outbox, (count,), lag)
        self._mode = mode
        self._nowhere = np.zeros(count, bool)
        self._refuse_steps()

    def _refuse_steps(self) -> None:
        # Where an episode is open, and where the next call will be the environment's reset.
        self._state = self._nowhere, self._nowhere

    def _new_builder(self, schema: Schema) -> StepBuilder:
        self._vector_builder = _VectorBuilder(schema, self._first_names, self._lag)
        return self._vector_builder

    def reset(self, obs: Any, mask: Any = None) -> None:
        # A copy, since the worker reads it later.
        chosen = ~self._nowhere if mask is None else flags(mask, "mask", self._lead).copy()
        row = self._copied_obs(obs, replaces_all=bool(chosen.all()))
        opened, restarting = self._state
        self._state = opened & ~chosen, restarting & ~chosen
        self._commit_reset(row, chosen)
        self._state = opened | chosen, restarting & ~chosen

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
        outbox, (stored, restarting) = self._outbox, self._state
        if outbox.needs_check:
            outbox.check()
        # `count_nonzero` takes a fifth of the time of `all` or `any`.
        if np.count_nonzero(ready := stored | restarting) < self._width:
            raise InvalidInputError(
                f"no episode is open in environments {np.flatnonzero(~ready)[:20].tolist()}: call "
                f"writer.reset(obs, mask) first, and with autoreset='disabled' after each ending"
            )
        ending = endings(terminated, truncated, self._lead) * stored
        ended = ending != 0
        any_ended = bool(np.count_nonzero(ended))
        if any_ended or final_obs is not None:
            final_obs = self._find_final_obs(final_obs, info, ended)
        if priority is not None:
            priority = checked_priorities(
                priority, self._width, "environments", outbox.spec.max_priority
            )
        if self._schema is None:
            self._first_step(action, obs, reward, extras)
        seen: Copies = []
        rest: Copies = []
        self._copy_obs(obs, seen)
        self._copy_action(action, rest)
        self._copy_reward(reward, rest)
        if extras is not None or self._has_extras:
            self._copy_extras(extras, rest)
        after, truncating, fields = seen, None, self._vector_builder.schema.fields
        if any_ended and final_obs is False:
            # A terminated step gets zeros. A truncated one is useless without its observation.
            zeros = [field.copy_of(field.padding(self._width)) for field in fields[: len(seen)]]
            after = merge_rows(fields, ended, zeros, seen)
            stored = ~ended | (ending & TERMINATED != 0)
            truncating = ~stored
        elif any_ended and final_obs is not None:
            after = merge_rows(fields, ended, self._final_rows(final_obs, ended), seen)
        weight = self._weigh(seen + rest)
        if after is not seen:
            self._weigh(after + rest)

        state, starting = self._state, None
        if self._mode == "same_step":
            starting = ended if any_ended else None
        elif any_ended or np.count_nonzero(restarting):
            starting = restarting
            state = ~ended, ended if self._mode == "next_step" else restarting
            self._refuse_steps()
        step = _Step(seen, after, rest, stored, ending, priority, starting, truncating)
        outbox.commit_event(
            self._vector_builder, partial(self._vector_builder.add, step), self._width, weight
        )
        self._state = state

    def _find_final_obs(self, given: Any, info: Any, ended: Array) -> Any:
        if given is None and isinstance(info, Mapping):
            given = info.get("final_obs")
        if self._mode != "same_step" and given is not None:
            raise InvalidInputError(
                f"a final_obs came, as from an environment that resets in the same step, but this "
                f"writer has autoreset={self._mode!r}"
            )
        if self._mode == "same_step" and given is None:
            raise _no_final_obs(int(ended.argmax()))
        return given

    def _final_rows(self, final_obs: Any, ended: Array) -> Copies:
        """Gymnasium gives an object array, with None where nothing ended; ALE gives all rows."""
        assert self._obs_nest is not None
        rows: Copies = []
        is_list = isinstance(final_obs, list | tuple) and any(each is None for each in final_obs)
        if not is_list and getattr(final_obs, "dtype", None) != np.dtype(object):
            self._copy_obs(final_obs, rows)
            return rows
        if len(final_obs) != self._width:
            raise InvalidInputError(
                f"final_obs: expected {self._width} environments, got {len(final_obs)}"
            )
        copy, fields = self._obs_nest.copier(), list(fields_of(self._obs_nest))
        for environment in np.flatnonzero(ended).tolist():
            if final_obs[environment] is None:
                raise _no_final_obs(environment)
            copy(final_obs[environment], rows)
        columns = [field.padding(self._width) for field in fields]
        for number, (field, column) in enumerate(zip(fields, columns, strict=True)):
            column[ended] = field.rows(rows[number :: len(fields)], int(ended.sum()))
        return [field.copy_of(column) for field, column in zip(fields, columns, strict=True)]


class _VectorBuilder(StepBuilder):
    def __init__(self, schema: Schema, names: Array, lag: int) -> None:
        super().__init__(schema, width := len(names), lag)
        self._names = names
        self._numbers = np.zeros(width, np.int64)
        self._obs: Copies = []
        self._endings: Array = np.zeros(width, np.uint8)  # of the last call
        self._calls: list[_Call] = []

    def reset(self, obs: Copies, chosen: Array) -> list[int]:
        still_open = chosen & (self._numbers > 0) & (self._endings == 0)
        names: list[int] = self._names[still_open].tolist()
        self._obs = merge_rows(self.schema.fields, chosen, obs, self._obs)
        self._begin(chosen)
        return names

    def truncate(self) -> list[int]:
        return self.reset(self._obs, np.ones(self.width, bool))

    def add(self, step: _Step, stamp: int) -> list[int]:
        names = self._names
        self._calls.append(_Call(step, self._obs, names, self._numbers, stamp))
        self._obs, self._numbers, self._endings = step.seen, self._numbers + 1, step.endings
        if step.starting is not None:
            self._begin(step.starting)
        return [] if step.truncating is None else names[step.truncating].tolist()

    def _begin(self, chosen: Array) -> None:
        self._names = self._names + chosen
        self._numbers = self._numbers * ~chosen

    def build(self) -> BuiltSteps | None:
        calls, self._calls = self._calls, []
        if not calls:
            return None
        none = np.full(self.width, np.nan)
        given = [none if c.step.priorities is None else c.step.priorities for c in calls]
        priorities = self._lagged(np.array([c.stamp for c in calls]), np.concatenate(given))
        return BuiltSteps(self._steps(calls), priorities)

    def _steps(self, calls: list[_Call]) -> Steps | None:
        width = self.width
        steps, before, call_names, numbers, stamps = zip(*calls, strict=True)
        # Transposed, so that each environment's steps come together.
        environment, call = np.nonzero(np.array([step.stored for step in steps]).T)
        if not len(call):
            return None
        cells = call * width + environment  # places in the calls' arrays, end to end
        names = np.concatenate(call_names)[cells]
        firsts = np.flatnonzero(np.concatenate([[True], names[1:] != names[:-1]]))
        ends = np.append(firsts[1:], len(cells))
        runs = np.zeros(len(firsts), RUN)
        runs["episode"], runs["length"] = names[firsts], ends - firsts
        runs["start"] = np.concatenate(numbers)[cells[firsts]]
        runs["ending"] = np.concatenate([step.endings for step in steps])[cells[ends - 1]]

        # Only calls in which a run starts need their earlier observations.
        starting, which = np.unique(call[firsts], return_inverse=True)
        blocks = [step.after for step in steps] + [before[n] for n in starting.tolist()]
        obs_cells = np.insert(cells, firsts, (len(calls) + which) * width + environment[firsts])
        fields, split = self.schema.fields, self.schema.obs_fields

        def gather(blocks: list[Copies], cells: Array, first: int) -> list[Array]:
            return [
                field.rows(list(parts), len(blocks) * width).take(cells, axis=0)
                for parts, field in zip(zip(*blocks, strict=True), fields[first:], strict=False)
            ]

        obs, rest = gather(blocks, obs_cells, 0), gather([s.rest for s in steps], cells, split)
        return Steps(len(cells), obs, rest, runs, stamps=np.array(stamps)[call] + environment)


def _no_final_obs(environment: int) -> InvalidInputError:
    return InvalidInputError(
        f"environment {environment} ended, so under autoreset='same_step' its obs starts the next "
        f"episode, and no final_obs came. Pass the step's info, or final_obs=..., or "
        f"final_obs=False to do without it"
    )
