"""The client that writes experience."""

from collections.abc import Mapping
from typing import Any, Literal

from replay_client.client import Client
from replay_client.queues import inserts
from replay_client.queues.link import QueueLink
from replay_client.session.cluster import Cluster
from replay_client.session.session import Session
from replay_client.weights import fetch
from replay_client.writing import bulk
from replay_client.writing.builder import FIELDS, NO_PRIORITY
from replay_client.writing.outbox import Outbox
from replay_client.writing.request_size import check_first_call
from replay_client.writing.single_writer import SingleWriter
from replay_client.writing.vector_writer import AUTORESET_MODES, VectorWriter
from replay_client.writing.writer import Writer
from replay_common import limits
from replay_common.errors import InvalidInputError
from replay_common.nests import flatten
from replay_common.schema import Schema


class Actor(Client[Outbox]):
    """Checks and copies each value at its call, and sends it in the background, exactly once."""

    def insert(self, table: str, item: Any, priority: Any = None) -> None:
        """One item: arrays, scalars, text or bytes, nested in dicts, tuples or lists."""
        if isinstance(outbox := self._any_link(table), QueueLink):
            return inserts.insert(outbox, item, priority)
        priority = NO_PRIORITY if priority is None else outbox.checked_priority(priority)
        if outbox.copy_item is None:
            outbox.declaration.declare(False, lambda: _proposal(outbox, item))
            assert outbox.copy_item is not None
        row: list[Any] = [outbox.bulk_id, 0, priority]
        outbox.copy_item(item, row)
        outbox.commit(tuple(row), outbox.scale.weigh(row[FIELDS:]) if outbox.scale else 1)

    def insert_batch(self, table: str, batch: Any, priorities: Any = None) -> None:
        """Many items, as one with a leading axis on every leaf."""
        if isinstance(link := self._any_link(table), QueueLink):
            return inserts.insert_batch(link, batch, priorities)
        bulk.insert_batch(link, batch, priorities)

    def insert_group(
        self, table: str, batch: Any, *, priority: Any = None, version: int = 0
    ) -> None:
        """One group for a queue, with a leading axis on every leaf. It is stored whole, or not."""
        inserts.insert_group(self._queue(table), batch, priority, version)

    def insert_episode(
        self, table: str, episode: Mapping[str, Any], priorities: Any = None
    ) -> None:
        """`obs` has T+1 rows; `action`, `reward`, `terminated`, `truncated` and `extras` have T.

        An episode whose last step has neither flag is truncated.
        """
        bulk.insert_episode(self._link(table), episode, priorities)

    def writer(
        self,
        table: str,
        *,
        num_envs: int | None = None,
        autoreset: Literal["next_step", "same_step", "disabled"] | None = None,
        priority_lag: int = 0,
    ) -> Writer:
        """A writer of episodes: for one environment, or for `num_envs` with a leading axis.

        With `priority_lag`, a call's priority is for the step that many calls ago.
        """
        lag = limits.whole_number("priority_lag", priority_lag, 0, limits.MAX_VIEW_LENGTH)
        if num_envs is None:
            if autoreset is not None:
                raise InvalidInputError("autoreset is for vector environments: give num_envs too")
            return SingleWriter(self, self._link(table), lag)
        count = limits.whole_number("num_envs", num_envs, 1, limits.MAX_ENVIRONMENTS)
        limits.within("priority_lag times num_envs", lag * count, limits.MAX_AWAITED_STEPS)
        if autoreset not in AUTORESET_MODES:
            raise InvalidInputError(
                f"with num_envs, autoreset must be one of {AUTORESET_MODES}, as the environment's "
                f"metadata['autoreset_mode'] says; got {autoreset!r}"
            )
        return VectorWriter(self, self._link(table), count, autoreset, lag)

    def weights(
        self, newer_than: int | None = None, timeout: float | None = None
    ) -> tuple[int, Any]:
        """The newest published `(version, weights)`: it waits for one, above `newer_than` if given.

        Each call gives new arrays, but a version crosses the network once. Tied leaves are one
        array. To poll, pass your version as `newer_than`, with `timeout=0`: if there is nothing
        newer, that raises `ReplayTimeoutError` at once, and copies nothing.
        """
        floor = 0 if newer_than is None else newer_than
        floor = limits.whole_number("newer_than", floor, -1, 2**63)
        deadline = self._session.deadline(timeout)
        return fetch(self._session.cluster(deadline), max(floor, 0), deadline)

    def _new_link(self, session: Session, cluster: Cluster, table: str) -> Outbox:
        return Outbox(session, cluster, table)


def _proposal(outbox: Outbox, item: Any) -> Schema:
    schema = Schema({"item": outbox.spec.field_types.infer(item, "item")})
    # An item that is refused must fix no schema.
    check_first_call(schema, flatten(schema.parts["item"], item), outbox.declaration.max_bytes)
    return schema
