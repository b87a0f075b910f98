"""What all clients have in common, and what actors and learners add to that."""

import os
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from replay_client.info import TableInfo, table_info
from replay_client.queues.lease import Lease
from replay_client.queues.link import QueueLink
from replay_client.queues.taking import Leases, not_as_an_end, take_one
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.link import TableLink
from replay_client.session.session import BRIEF_FLUSH, Session
from replay_client.transport.choice import TRANSPORTS
from replay_common.addresses import parse_addresses
from replay_common.connection import Access, check_token
from replay_common.errors import InvalidInputError
from replay_common.leases import checked_take
from replay_common.limits import MAX_PREFETCHED_LEASES, real_number, whole_number
from replay_common.tls import TLS, tls_from_environment
from replay_common.views.choice import checked_paths

Link = TypeVar("Link", bound=TableLink)  # to a table that is no queue


class Connected(Generic[Link]):
    """Connects at its first call, can be pickled, and is safe to share between threads."""

    _token_variables: tuple[str, ...] = ("REPLAY_TOKEN",)

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        connect_timeout: float = 30,
        tls: TLS | None = None,
        transport: str | None = None,
    ) -> None:
        if address is None and not (address := os.environ.get("REPLAY_ADDRESS")):
            raise InvalidInputError("give the server's address, or set REPLAY_ADDRESS")
        if not isinstance(tls, TLS | None):
            raise InvalidInputError(f"tls must be a replay_client.TLS; got {tls!r}")
        transport = transport or os.environ.get("REPLAY_TRANSPORT") or "auto"
        if transport not in TRANSPORTS:
            raise InvalidInputError(
                f"transport and REPLAY_TRANSPORT must be one of {TRANSPORTS}; got {transport!r}"
            )
        self._addresses = parse_addresses(address)
        self._access = Access(
            check_token(token or next(filter(None, map(os.getenv, self._token_variables)), None)),
            tls or tls_from_environment(),
            real_number("connect_timeout", connect_timeout, 0),
            transport,
            os.environ.get("REPLAY_SOCKET_DIR") or None,
        )
        self._current: Session = Session(self._addresses, self._access, self)

    @property
    def _session(self) -> Session:
        if self._current.pid != os.getpid():
            self._current = Session(self._addresses, self._access, self)
        return self._current

    def _any_link(self, table: str, deadline: Deadline | None = None) -> Link | QueueLink:
        link = self._current.links.get(table) if type(table) is str else None
        if link is None or link.needs_check:
            session = self._session
            link = session.link(table, self._make_link, deadline or session.deadline())
            link.check()
        return link  # type: ignore[return-value]

    def _link(self, table: str, deadline: Deadline | None = None) -> Link:
        if isinstance(link := self._any_link(table, deadline), QueueLink):
            raise link.spec.wrong_kind()
        return link

    def _queue(self, table: str, deadline: Deadline | None = None) -> QueueLink:
        if not isinstance(link := self._any_link(table, deadline), QueueLink):
            raise link.spec.wrong_kind()
        return link

    def _make_link(self, session: Session, cluster: Cluster, table: str) -> TableLink:
        make = QueueLink if cluster.tables[table].traits.queue else self._new_link
        return make(session, cluster, table)

    def _new_link(self, session: Session, cluster: Cluster, table: str) -> Link:
        raise NotImplementedError

    def tables(self) -> list[str]:
        deadline = self._session.deadline()
        return list(self._session.cluster(deadline).refresh(deadline))

    def info(self, table: str) -> TableInfo:
        """The table's counters. They include this client's writes once it has flushed."""
        deadline = self._session.deadline()
        return table_info(self._session.cluster(deadline), table, deadline)

    def close(self) -> None:
        """Truncates open episodes, releases leases, flushes, and disconnects even if that fails."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:  # neither hide that error, nor keep a Ctrl-C waiting
            self._session.close_or_log(BRIEF_FLUSH)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_current"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._current = Session(self._addresses, self._access, self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({','.join(self._addresses)!r})"


class Client(Connected[Link]):
    """An actor or a learner."""

    def take(
        self,
        table: str,
        groups: int = 1,
        *,
        stage: str | None = None,
        at_least: int | None = None,
        min_version: int | None = None,
        fields: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> Lease:
        """Waits until `at_least` of a queue's groups are ready, and leases up to `groups`.

        `at_least` defaults to `groups` at the last stage, and to 1 before it. Ready groups below
        `min_version` are dropped. Once none can come any more, it raises `QueueEndedError`.
        """
        deadline = self._session.deadline(timeout)
        link = self._queue_to_take_from(table, deadline)
        take = checked_take(link.spec, stage, groups, at_least, min_version, checked_paths(fields))
        return take_one(self, link, take, deadline)

    def leases(
        self,
        table: str,
        groups: int = 1,
        *,
        prefetch: int = 0,
        stage: str | None = None,
        at_least: int | None = None,
        min_version: int | None = None,
        fields: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> Leases:
        """Takes, up to `prefetch` ahead, until the queue has ended. `timeout` is for each one."""
        link = self._queue_to_take_from(table, self._session.deadline(timeout))
        take = checked_take(link.spec, stage, groups, at_least, min_version, checked_paths(fields))
        prefetch = whole_number("prefetch", prefetch, 0, MAX_PREFETCHED_LEASES)
        return Leases(self, link, take, prefetch, timeout)

    def end_input(self, table: str) -> None:
        """Flushes this client's inserts. Then the queue refuses all others, and drains."""
        self._queue(table).end_input()

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the shards have confirmed all that this client has written."""
        self._session.flush(self._session.deadline(timeout))

    def _queue_to_take_from(self, table: str, deadline: Deadline) -> QueueLink:
        with not_as_an_end():
            return self._queue(table, deadline)
