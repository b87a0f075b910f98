"""What the writers for one environment and for many have in common."""

import abc
from typing import Any

import numpy as np

from replay_client.writing.outbox import Outbox
from replay_client.writing.records import Source
from replay_common.arrays import Array, as_array, dtype_named, joined_rows
from replay_common.errors import InvalidInputError
from replay_common.fields import Copier
from replay_common.nests import Nest, fields_of, flatten, infer, unflatten
from replay_common.schema import Schema
from replay_common.steps import TERMINATED, TRUNCATED


class Writer(abc.ABC):
    """Writes episodes, step by step. `Actor.writer` makes one. A call that raises takes nothing."""

    # A writer checks and packs values. Its episodes are kept by its source, from the first step on.
    # It counts an episode as ended before it commits the end, and as open after it commits the
    # start. So an interrupt can only make it ask for a reset, which truncates what was left open.
    _source: Source | None = None

    def __init__(self, actor: object, outbox: Outbox, lead: tuple[int, ...], lag: int) -> None:
        self._actor = actor  # which would close if it were dropped
        self._outbox, self._lead, self._lag = outbox, lead, lag
        self._width = lead[0] if lead else 1
        self._environment = outbox.new_environments(self._width)
        self._schema: Schema | None = None
        # Until the first step there may be no schema, and the first observation stands in for it.
        self._obs_nest: Nest | None = None
        self._first_obs: list[bytes] = []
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
        """Keeps open episodes as truncated, as dropping the writer or closing the actor does."""
        self._refuse_steps()
        if self._source is not None:
            self._outbox.close_source(self._source)

    def __del__(self) -> None:
        if self._source is not None:
            self._outbox.close_source(self._source)

    @abc.abstractmethod
    def _refuse_steps(self) -> None:
        """Until the next reset."""

    @abc.abstractmethod
    def _new_source(self, schema: Schema) -> Source: ...

    def _packed_obs(self, obs: Any, replaces_all: bool) -> list[bytes]:
        if self._outbox.attention:
            self._outbox.attend()
        row: list[bytes] = []
        if self._schema is not None:
            self._pack_obs(obs, row)
            return row
        nest = self._obs_nest
        if nest is None or replaces_all:
            schema = self._outbox.declaration.known(episodic=True)
            nest = schema.parts["obs"] if schema else infer(obs, "obs", bool(self._lead))
        nest.copier(self._lead)(obs, row)
        self._obs_nest = nest
        return row

    def _commit_reset(self, row: list[bytes], chosen: Array) -> None:
        if self._schema is None or self._source is None:
            self._first_obs = mixed(chosen, row, self._first_obs or row)
        else:
            self._start(self._source, row, chosen)

    def _start(self, source: Source, row: list[bytes], chosen: Array) -> None:
        self._outbox.open_source(source)
        self._outbox.commit_event(source, lambda stamp: source.reset(row, chosen))

    def _bind(self, action: Any, obs: Any, reward: Any, extras: Any) -> None:
        """Learns the schema at the first step, or proposes this step's."""
        first_nest, lead = self._obs_nest, self._lead
        assert first_nest is not None

        def propose() -> Schema:
            values = {"obs": obs, "action": action, "reward": reward}
            values |= {} if extras is None else {"extras": extras}
            parts = {
                n: infer(v, n, bool(lead)) if n != "obs" else first_nest for n, v in values.items()
            }
            for name, nest in parts.items():
                flatten(nest, values[name], lead)
            return Schema(parts)

        schema = self._outbox.declaration.settle(True, propose)
        self._pack_obs, self._pack_action, self._pack_reward = (
            schema.parts[name].copier(lead) for name in ("obs", "action", "reward")
        )
        self._pack_extras: Copier = _refuse_extras
        if "extras" in schema.parts:
            self._pack_extras = _required(schema.parts["extras"].copier(lead))
        self._has_extras = "extras" in schema.parts
        arrays = (
            np.frombuffer(data, dtype_named(field.dtype)).reshape(lead + field.shape)
            for data, field in zip(self._first_obs, fields_of(first_nest), strict=True)
        )
        row: list[bytes] = []
        self._pack_obs(unflatten(first_nest, arrays), row)
        self._source = self._source or self._new_source(schema)
        self._source_id = id(self._source)
        self._start(self._source, row, np.ones(self._width, bool))
        self._obs_nest, self._schema = schema.parts["obs"], schema


def _refuse_extras(value: Any, row: list[bytes]) -> None:
    raise InvalidInputError("extras: the table's first step had none, so no step may have any")


def _required(pack: Copier) -> Copier:
    def pack_required(value: Any, row: list[bytes]) -> None:
        if value is None:
            raise InvalidInputError("extras: the table's first step had some, so every step must")
        pack(value, row)

    return pack_required


def mixed(chosen: Array, these: list[bytes], others: list[bytes]) -> list[bytes]:
    """For each field: the rows of `these` where `chosen`, and elsewhere those of `others`."""
    if chosen.all():
        return these
    fields = []
    for new, old in zip(these, others, strict=True):
        size = len(new) // len(chosen)
        rows = joined_rows([old], len(chosen), size).copy()
        rows[chosen] = joined_rows([new], len(chosen), size)[chosen]
        fields.append(rows.tobytes())
    return fields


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
