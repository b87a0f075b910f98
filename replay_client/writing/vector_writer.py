"""The writer for a vector environment, with no Python for each environment."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay_client.data.arrays import Array, joined_rows
from replay_client.data.packer import packer
from replay_client.data.steps import RUN, TERMINATED, Steps
from replay_client.errors import InvalidInputError
from replay_client.writing.outbox import Outbox
from replay_client.writing.writer import Writer, endings, flags

AUTORESET_MODES = ("next_step", "same_step", "disabled")


class _Call(NamedTuple):
    """One `step`. Arrays have an entry for each environment, and never change."""

    before: list[bytes]
    after: list[bytes]
    rest: list[bytes]
    stored: Array  # false where the call was no step
    names: Array
    numbers: Array  # of each step in its episode
    endings: Array
    stamp: int


class VectorWriter(Writer):
    def __init__(self, actor: object, outbox: Outbox, count: int, mode: str, lag: int) -> None:
        super().__init__(actor, outbox, (count,), lag)
        self._mode = mode
        self._open = np.zeros(count, bool)
        self._restarting = np.zeros(count, bool)  # the next call will be their reset
        self._names = (
            np.arange(count, dtype=np.uint64) + np.uint64(self._environment)
        ) << np.uint64(32)
        self._numbers = np.zeros(count, np.int64)
        self._calls: list[_Call] = []

    def reset(self, obs: Any, mask: Any = None) -> None:
        chosen = np.ones(self._lead, bool) if mask is None else flags(mask, "mask", self._lead)
        row = self._first_obs(obs, replaces_all=bool(chosen.all()))
        outbox = self._outbox
        with outbox.lock:
            cut = self._names[chosen & self._open & (self._numbers > 0)].tolist()
            self._obs = _mixed(chosen, row, self._obs) if self._obs else row
            self._begin(chosen)
            self._open, self._restarting = self._open | chosen, self._restarting & ~chosen
            outbox.sources[self] = None
            if cut:
                outbox.seal(cut)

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
        outbox, stored = self._outbox, self._open
        if outbox.attention:
            outbox.attend()
        if not (ready := stored | self._restarting).all():
            raise InvalidInputError(
                f"no episode is open in environments {np.flatnonzero(~ready)[:20].tolist()}: call "
                f"writer.reset(obs, mask) first, and with autoreset='disabled' after each ending"
            )
        ending = endings(terminated, truncated, self._lead) * stored
        ended = ending != 0
        any_ended = bool(ended.any())
        if any_ended or final_obs is not None:
            final_obs = self._final_source(final_obs, info, ended)
        if priority is not None:
            priority = outbox.spec.magnitudes(priority, self._width, "environments")
        if self._schema is None:
            self._bind(action, obs, reward, extras)
        seen: list[bytes] = []
        rest: list[bytes] = []
        self._pack_obs(obs, seen)
        self._pack_action(action, rest)
        self._pack_reward(reward, rest)
        if extras is not None or self._has_extras:
            self._pack_extras(extras, rest)
        after, cut = seen, []
        if any_ended and final_obs is False:
            after = _mixed(ended, [bytes(len(field)) for field in seen], seen)
            stored = ~ended | (ending & TERMINATED != 0)
            cut = self._names[~stored].tolist()
        elif any_ended and final_obs is not None:
            after = _mixed(ended, self._final_rows(final_obs, ended, seen), seen)

        with outbox.lock:
            stamp = outbox.stamp
            self._calls.append(
                _Call(self._obs, after, rest, stored, self._names, self._numbers, ending, stamp)
            )
            outbox.stamp += self._width
            target = self._lagged(stamp) if self._lag else stamp
            if priority is not None and target is not None:
                outbox.prioritize(np.arange(target, target + self._width), priority)
            self._obs, self._numbers = seen, self._numbers + 1
            if any_ended or self._restarting.any():
                self._follow_autoreset(ended)
            if cut:
                outbox.seal(cut)
            elif outbox.stamp >= outbox.checkpoint_at:
                outbox.checkpoint()

    def _follow_autoreset(self, ended: Array) -> None:
        if self._mode == "same_step":
            self._begin(ended)
            return
        self._begin(self._restarting)
        self._open = ~ended
        if self._mode == "next_step":
            self._restarting = ended

    def _begin(self, chosen: Array) -> None:
        self._names = self._names + chosen
        self._numbers = self._numbers * ~chosen

    def _final_source(self, given: Any, info: Any, ended: Array) -> Any:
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

    def _final_rows(self, final_obs: Any, ended: Array, seen: list[bytes]) -> list[bytes]:
        """Gymnasium gives an object array, with None where nothing ended; ALE gives all rows."""
        assert self._obs_nest is not None
        rows: list[bytes] = []
        is_list = isinstance(final_obs, list | tuple) and any(each is None for each in final_obs)
        if not is_list and getattr(final_obs, "dtype", None) != np.dtype(object):
            self._pack_obs(final_obs, rows)
            return rows
        if len(final_obs) != self._width:
            raise InvalidInputError(
                f"final_obs: expected {self._width} environments, got {len(final_obs)}"
            )
        pack, fields = packer(self._obs_nest), [bytearray(len(field)) for field in seen]
        for environment in np.flatnonzero(ended).tolist():
            if final_obs[environment] is None:
                raise _no_final_obs(environment)
            pack(final_obs[environment], rows := [])
            for field, row in zip(fields, rows, strict=True):
                field[environment * len(row) : (environment + 1) * len(row)] = row
        return [bytes(field) for field in fields]

    def _drain(self) -> Steps | None:
        calls, self._calls, width = self._calls, [], self._width
        if not calls or self._schema is None:
            return None
        by_call = _Call(*zip(*calls, strict=True))  # type: ignore[arg-type]
        environment, call = np.nonzero(np.array(by_call.stored).T)  # each one's steps together
        if not len(call):
            return None
        cells = call * width + environment
        names = np.concatenate(by_call.names)[cells]
        firsts = np.flatnonzero(np.concatenate([[True], names[1:] != names[:-1]]))
        ends = np.append(firsts[1:], len(cells))
        runs = np.zeros(len(firsts), RUN)
        runs["episode"], runs["length"] = names[firsts], ends - firsts
        runs["start"] = np.concatenate(by_call.numbers)[cells[firsts]]
        runs["ending"] = np.concatenate(by_call.endings)[cells[ends - 1]]

        # Only calls in which a run starts need their earlier observations.
        starting, which = np.unique(call[firsts], return_inverse=True)
        blocks = [each.after for each in calls] + [calls[n].before for n in starting.tolist()]
        obs_cells = np.insert(cells, firsts, (len(calls) + which) * width + environment[firsts])
        fields, split = self._schema.fields, self._schema.obs_fields

        def gather(blocks: list[list[bytes]], cells: Array, first: int) -> list[Array]:
            return [
                joined_rows(list(parts), len(blocks) * width, field.row_bytes).take(cells, axis=0)
                for parts, field in zip(zip(*blocks, strict=True), fields[first:], strict=False)
            ]

        obs, rest = gather(blocks, obs_cells, 0), gather([c.rest for c in calls], cells, split)
        return Steps(
            len(cells), obs, rest, runs, stamps=np.array(by_call.stamp)[call] + environment
        )

    def _abandon(self) -> list[int]:
        names: list[int] = self._names[self._open].tolist()
        self._open = self._restarting = np.zeros(self._lead, bool)
        return names

    def _idle(self) -> bool:
        return not (self._open.any() or self._restarting.any())


def _mixed(chosen: Array, these: list[bytes], others: list[bytes]) -> list[bytes]:
    """For each field: the rows of `these` where `chosen`, and elsewhere those of `others`."""
    if chosen.all():
        return these
    mixed = []
    for new, old in zip(these, others, strict=True):
        size = len(new) // len(chosen)
        rows = joined_rows([old], len(chosen), size).copy()
        rows[chosen] = joined_rows([new], len(chosen), size)[chosen]
        mixed.append(rows.tobytes())
    return mixed


def _no_final_obs(environment: int) -> InvalidInputError:
    return InvalidInputError(
        f"environment {environment} ended, so under autoreset='same_step' its obs starts the next "
        f"episode, and no final_obs came. Pass the step's info, or final_obs=..., or "
        f"final_obs=False to do without it"
    )
