"""What actors and learners have in common."""

import os
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Generic, Self

from replay_client.info import TableInfo, table_info
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.session import BRIEF_FLUSH, Link, Session
from replay_common.addresses import parse_addresses
from replay_common.connection import Access, check_token
from replay_common.errors import InvalidInputError
from replay_common.limits import real_number
from replay_common.tls import TLS, tls_from_environment


class Client(Generic[Link]):
    """Connects at its first call, can be pickled, and is safe to share between threads."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        connect_timeout: float = 30,
        tls: TLS | None = None,
    ) -> None:
        if address is None and not (address := os.environ.get("REPLAY_ADDRESS")):
            raise InvalidInputError("give the server's address, or set REPLAY_ADDRESS")
        if not isinstance(tls, TLS | None):
            raise InvalidInputError(f"tls must be a replay_client.TLS; got {tls!r}")
        self._addresses = parse_addresses(address)
        self._access = Access(
            check_token(token or os.environ.get("REPLAY_TOKEN") or None),
            tls or tls_from_environment(),
            real_number("connect_timeout", connect_timeout, 0),
        )
        self._current: Session[Link] = Session(self._addresses, self._access, self)

    @property
    def _session(self) -> Session[Link]:
        if self._current.pid != os.getpid():
            self._current = Session(self._addresses, self._access, self)
        return self._current

    def _link(self, table: str, deadline: Deadline | None = None) -> Link:
        link = self._current.links.get(table) if type(table) is str else None
        if link is None or link.needs_check:
            session = self._session
            link = session.link(table, self._new_link, deadline or session.deadline())
            link.check()
        return link

    def _new_link(self, session: Session[Link], cluster: Cluster, table: str) -> Link:
        raise NotImplementedError

    def tables(self) -> list[str]:
        deadline = self._session.deadline()
        cluster = self._session.cluster(deadline)
        cluster.refresh(deadline)
        return list(cluster.tables)

    def info(self, table: str) -> TableInfo:
        """The table's counters. They include this client's writes once it has flushed."""
        deadline = self._session.deadline()
        return table_info(self._session.cluster(deadline), table, deadline)

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the shards have confirmed all that this client has written."""
        self._session.flush(self._session.deadline(timeout))

    def close(self) -> None:
        """Truncates open episodes, flushes, and disconnects even if that fails."""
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
