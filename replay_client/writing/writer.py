"""What the writers for one environment and for many have in common."""

import abc
from collections.abc import Iterable
from typing import Any

import numpy as np

from replay_client.writing.builder import StepBuilder
from replay_client.writing.outbox import Outbox
from replay_client.writing.request_size import check_first_call
from replay_common.arrays import Array, as_array
from replay_common.errors import InvalidInputError
from replay_common.fields import Copier, Copies, Field
from replay_common.nests import Nest, fields_of, flatten, unflatten
from replay_common.schema import Schema
from replay_common.steps import TERMINATED, TRUNCATED


class Writer(abc.ABC):
    """Writes episodes, step by step. `Actor.writer` makes one. A call that raises takes nothing."""

    # A writer checks and copies values. From the first step on, its builder tracks the episodes.
    # The writer counts an episode as ended before it commits the end, and as open after it commits
    # the start. So the worst that an interrupt can do is make it ask for a reset.
    _builder: StepBuilder | None = None

    def __init__(self, actor: object, outbox: Outbox, lead: tuple[int, ...], lag: int) -> None:
        self._actor = actor  # kept alive, since a dropped client closes
        self._outbox, self._lead, self._lag = outbox, lead, lag
        self._width = lead[0] if lead else 1
        self._first_names = outbox.new_episode_names(self._width)
        self._schema: Schema | None = None
        # Until the first step there may be no schema, and the first observation stands in for it.
        self._obs_nest: Nest | None = None
        self._first_obs: Copies = []
        if lag:
            outbox.reserve_lag(self, lag * self._width)

    @abc.abstractmethod
    def reset(self, obs: Any, mask: Any = None) -> None:
        """Starts an episode, in the environments that `mask` picks. An open one is truncated."""

    @abc.abstractmethod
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
        """An action, then the results of `env.step(action)` in their order.

        `extras` and `priority` belong to the observation acted on. `info` is not stored.
        """

    def close(self) -> None:
        """Truncates open episodes, as dropping the writer or closing the actor does."""
        self._refuse_steps()
        if self._builder is not None:
            self._outbox.close_builder(self._builder)

    def __del__(self) -> None:
        if self._builder is not None:
            self._outbox.close_builder(self._builder)

    @abc.abstractmethod
    def _refuse_steps(self) -> None:
        """Until the next reset."""

    @abc.abstractmethod
    def _new_builder(self, schema: Schema) -> StepBuilder: ...

    def _copied_obs(self, obs: Any, replaces_all: bool) -> Copies:
        if self._outbox.needs_check:
            self._outbox.check()
        row: Copies = []
        if self._schema is not None:
            self._copy_obs(obs, row)
            self._weigh(row)
            return row
        nest = self._obs_nest
        if nest is None or replaces_all:
            schema = self._outbox.declaration.existing(episodic=True)
            nest = schema.parts["obs"] if schema else self._infer(obs, "obs")
        nest.copier(self._lead)(obs, row)
        self._weigh(row)
        self._obs_nest = nest
        return row

    def _infer(self, value: Any, part: str) -> Nest:
        return self._outbox.spec.field_types.infer(value, part, batched=bool(self._lead))

    def _weigh(self, copies: list[Any]) -> float:
        """The steps that a call counts as. Raises if one of them is too large."""
        return self._outbox.scale.weigh(copies, self._width) if self._outbox.scale else self._width

    def _commit_reset(self, row: Copies, chosen: Array) -> None:
        if self._schema is None or self._builder is None:
            assert self._obs_nest is not None
            fields = fields_of(self._obs_nest)
            self._first_obs = merge_rows(fields, chosen, row, self._first_obs or row)
        else:
            self._start(self._builder, row, chosen)

    def _start(self, builder: StepBuilder, row: Copies, chosen: Array) -> None:
        self._outbox.open_builder(builder)
        self._outbox.commit_event(builder, lambda stamp: builder.reset(row, chosen))

    def _first_step(self, action: Any, obs: Any, reward: Any, extras: Any) -> None:
        """Learns the schema at the first step, or proposes this step's."""
        first_nest, lead = self._obs_nest, self._lead
        assert first_nest is not None

        def propose() -> Schema:
            values = {"action": action, "reward": reward}
            values |= {} if extras is None else {"extras": extras}
            parts = {"obs": first_nest} | {n: self._infer(v, n) for n, v in values.items()}
            values["obs"] = obs
            arrays = [each for n, nest in parts.items() for each in flatten(nest, values[n], lead)]
            check_first_call(schema := Schema(parts), arrays, self._outbox.declaration.max_bytes)
            return schema

        schema = self._outbox.declaration.declare(True, propose)
        self._copy_obs, self._copy_action, self._copy_reward = (
            schema.parts[name].copier(lead) for name in ("obs", "action", "reward")
        )
        self._copy_extras: Copier = _refuse_extras
        if "extras" in schema.parts:
            self._copy_extras = _required(schema.parts["extras"].copier(lead))
        self._has_extras = "extras" in schema.parts
        row = self._first_obs
        if first_nest != schema.parts["obs"]:  # another actor declared the schema meanwhile
            pairs = zip(fields_of(first_nest), row, strict=True)
            values = (field.decode(field.rows([copy], self._width), lead) for field, copy in pairs)
            self._copy_obs(unflatten(first_nest, values), row := [])
        self._weigh(row)
        self._builder = self._builder or self._new_builder(schema)
        self._builder_id = id(self._builder)
        self._start(self._builder, row, np.ones(self._width, bool))
        self._obs_nest, self._schema = schema.parts["obs"], schema


def _refuse_extras(value: Any, row: Copies) -> None:
    raise InvalidInputError("extras: the table's first step had none, so no step may have any")


def _required(copy: Copier) -> Copier:
    def copy_required(value: Any, row: Copies) -> None:
        if value is None:
            raise InvalidInputError("extras: the table's first step had some, so every step must")
        copy(value, row)

    return copy_required


def merge_rows(fields: Iterable[Field], chosen: Array, these: Copies, others: Copies) -> Copies:
    """For each field: the rows of `these` where `chosen`, and elsewhere those of `others`."""
    if chosen.all():
        return these
    merged = []
    for field, new, old in zip(fields, these, others, strict=False):  # `fields` may go on
        rows = field.rows([old], len(chosen)).copy()
        rows[chosen] = field.rows([new], len(chosen))[chosen]
        merged.append(field.copy_of(rows))
    return merged


def flags(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    if isinstance(value, dict):
        raise InvalidInputError(f"{name}: expected one bool for each environment, got a dict")
    array = as_array(value, name)
    if array.shape != shape:
        raise InvalidInputError(f"{name}: expected bools of shape {shape}, got {array.shape}")
    if array.dtype != bool and not ((array == 0) | (array == 1)).all():
        raise InvalidInputError(f"{name}: expected bools, got {array.dtype} other than 0 and 1")
    return array.astype(bool, copy=False)


def endings(terminated: Any, truncated: Any, shape: tuple[int, ...]) -> Array:
    ended: Array = flags(terminated, "terminated", shape) * np.uint8(TERMINATED)
    return ended | flags(truncated, "truncated", shape) * np.uint8(TRUNCATED)
