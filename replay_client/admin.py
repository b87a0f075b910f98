"""The client that changes a running cluster."""

import functools
import json
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from replay_client.client import Connected
from replay_client.drawing.updates import checked_keys
from replay_client.reading import checkpoint_parts, list_checkpoints
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.interrupts import off_main_thread
from replay_client.session.session import BRIEF_FLUSH, Session
from replay_client.session.shard import Shard, log
from replay_common import limits
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import write_schema
from replay_common.wire.tensors import write_array

_FIRST_PROTOCOL = 3  # that has these calls
_NOTHING = pb.ChangeRequest.Nothing()


class Admin(Connected[Any]):
    """Each change is applied whole or not at all, and has reached every live shard on return.

    A shard that is down applies it when it is back, before it serves anything.
    """

    _token_variables = "REPLAY_ADMIN_TOKEN", "REPLAY_TOKEN"

    def create(
        self,
        name: str,
        kind: str = "uniform",
        capacity: int = 1_000_000,
        *,
        exist_ok: bool = False,
        **settings: Any,
    ) -> None:
        """Takes `Table`'s arguments. With `exist_ok`, a table of that name is left as it is."""
        text = _as_json({"kind": kind, "capacity": capacity, **settings})
        self._change(name, create=pb.ChangeRequest.Create(settings=text, exist_ok=bool(exist_ok)))

    def alter(self, name: str, **settings: Any) -> None:
        """Changes `capacity`, `max_bytes`, `min_size`, `alpha`, `epsilon`, `samples_per_insert`,
        `tolerance`, `max_started`, `lease`, or `kind` between uniform and prioritized.
        """
        if settings.get("max_bytes") is not None:
            self._spread_schema(name)
        self._change(name, alter=_as_json(settings))

    def clear(self, name: str) -> None:
        """Empties a table and zeroes its counters. Its schema stays, and writers go on."""
        self._change(name, clear=_NOTHING)

    def drop(self, name: str) -> None:
        """Removes a table and frees its name. Calls that wait on it raise."""
        self._change(name, drop=_NOTHING)

    def delete(self, name: str, keys: Any) -> int:
        """Removes items, a queue's groups, or the whole episodes that these steps are in.

        Returns the number of steps, not counting any on a shard that is down.
        """
        keys = checked_keys(keys, one_axis=False).reshape(-1)
        limits.within("keys in one delete", len(keys), limits.MAX_REQUEST_STEPS)
        write_array(tensor := pb.Tensor(), keys)
        return self._change(name, delete=tensor).deleted

    def checkpoint(self, name: str) -> None:
        """Saves all tables, weights and counters while work goes on. It needs every shard."""
        deadline = self._session.deadline()
        cluster = self._session.cluster(deadline)
        part = pb.Checkpoint(name=_checked_name(name), id=secrets.token_hex(16))
        _live_shards(cluster, deadline)
        try:
            _call_until_answered(cluster.shards, "SaveCheckpoint", part, deadline)
            self._change(name, publish=part.id)
        except BaseException:
            try:  # If it was published after all, this finds nothing to remove.
                self._change(name, self._session.deadline(BRIEF_FLUSH), abandon=part.id)
            except ReplayError as error:
                log.debug("the parts of checkpoint %r are left: %s", name, error)
            raise

    def checkpoints(self) -> list[str]:
        """Their names, oldest first."""
        return [each.name for each in list_checkpoints(self)]

    def remove_checkpoint(self, name: str) -> None:
        parts = checkpoint_parts(self)
        if _checked_name(name) not in parts:
            known = ", ".join(map(repr, parts))[:2000] or "none"
            raise InvalidInputError(f"there is no checkpoint {name!r}; the server has {known}")
        self._change(name, remove_checkpoint=_NOTHING)

    def _spread_schema(self, name: str) -> None:
        """The shard that takes a change judges it alone, and may have had none of the steps."""
        deadline = self._session.deadline()
        cluster = self._session.cluster(deadline)
        is_queue = cluster.table(_checked_name(name), deadline, fresh=True).traits.queue
        if not is_queue and (schema := cluster.schema(name, deadline)):
            request = pb.DeclareRequest(table=name, proposal=write_schema(schema))
            cluster.ask("Declare", request, deadline)

    def _change(
        self, name: str, deadline: Deadline | None = None, **change: Any
    ) -> pb.ChangeResponse:
        request = pb.ChangeRequest(name=_checked_name(name), **change)
        request.id, request.time = secrets.randbits(63) + 1, time.time_ns() // 1000
        deadline = deadline or self._session.deadline()
        cluster, reply = self._session.cluster(deadline), None
        while reply is None:  # Any shard will do, and the request takes effect once.
            shard = _live_shards(cluster, deadline)[0]
            call = functools.partial(_call, [shard], "Change", request, deadline)
            reply = off_main_thread(call, deadline).get(shard)
        for warning in reply.warnings:
            log.warning("%s", warning)
        return reply  # type: ignore[no-any-return]

    def _new_link(self, session: Session, cluster: Cluster, table: str) -> Any:
        raise cluster.tables[table].wrong_kind()


def _live_shards(cluster: Cluster, deadline: Deadline) -> list[Shard]:
    replies = cluster.ask("Describe", pb.DescribeRequest(), deadline)
    for index, reply in replies.items():
        if reply.protocol < _FIRST_PROTOCOL:
            raise ReplayError(
                f"changes need version {_FIRST_PROTOCOL} of the protocol, and "
                f"{cluster.shards[index]} speaks version {reply.protocol or 1}: upgrade the server"
            )
    return [cluster.shards[index] for index in sorted(replies)]


def _call_until_answered(
    shards: Sequence[Shard], method: str, request: Any, deadline: Deadline
) -> None:
    while True:
        replies = off_main_thread(
            functools.partial(_call, shards, method, request, deadline), deadline
        )
        if not (shards := [shard for shard in shards if shard not in replies]):
            return
        deadline.check_silent(shards, ", and a checkpoint needs every shard")
        time.sleep(deadline.interval)


def _call(
    shards: Sequence[Shard], method: str, request: Any, deadline: Deadline
) -> dict[Shard, Any]:
    """The replies of those that answer, however long they take. Pings show up a lost shard."""
    calls: dict[Shard, Future[Any]] = {s: s.connection.call(method, request) for s in shards}
    try:
        while wait(calls.values(), deadline.interval).not_done:
            working = next((shard for shard, call in calls.items() if not call.done()), shards[0])
            deadline.check(f"{working} is still working on it", answer_due=True)
        replies = {s: reply for s, call in calls.items() if (reply := s.reply(call)) is not None}
    finally:
        for call in calls.values():
            call.cancel()
    for shard in replies:
        shard.mark_up()
    return replies


def _checked_name(name: Any) -> str:
    is_text = isinstance(name, str) and name.encode(errors="replace").decode() == name
    if not is_text or not 0 < len(name) <= limits.MAX_NAME_LENGTH:
        raise InvalidInputError(
            f"a name is text of 1 to {limits.MAX_NAME_LENGTH} characters; got {repr(name)[:300]}"
        )
    return str(name)


def _as_json(settings: dict[str, Any]) -> str:
    for setting, value in settings.items():
        try:
            json.dumps(value, default=_plain)
        except (TypeError, ValueError):
            raise InvalidInputError(
                f"{setting}: expected a number, text or a list; got {repr(value)[:300]}"
            ) from None
    return json.dumps(settings, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError
