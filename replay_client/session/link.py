"""A client's side of one table."""

import abc
from typing import TYPE_CHECKING, Any

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.stream import Stream
from replay_common.errors import ReplayError, TableDroppedError
from replay_common.settings import TableSpec

if TYPE_CHECKING:
    from replay_client.session.session import Session


class TableLink(abc.ABC):
    """A call takes effect by one append to `_unsent`, which no interrupt can split.

    The session's worker empties that list, and sends its entries on `streams`.
    """

    def __init__(self, session: "Session", cluster: Cluster, table: str) -> None:
        self.session, self.cluster, self.table = session, cluster, table
        self.streams: list[Stream] = []
        self.needs_check = False  # hot paths test this flag, and call `check` only if it is set
        self._worker = session.worker
        self._unsent: list[Any] = []
        self._closed = self._dropped = False

    @property
    def spec(self) -> TableSpec:
        return self.cluster.tables[self.table]

    @abc.abstractmethod
    def tick(self) -> bool:
        """Sends what has waited long enough. Returns whether some is still waiting."""

    @abc.abstractmethod
    def flush(self, deadline: Deadline, closing: bool) -> None: ...

    def check(self) -> None:
        """Raises what went wrong in the background, or waits until the link can take more."""
        try:
            self.needs_check = False
            self._check()
        except BaseException:
            self.needs_check = True
            raise

    def _check(self) -> None:
        self.session.check()
        self.check_exists()

    def check_exists(self) -> None:
        if self._dropped:
            raise TableDroppedError(f"table {self.table!r} was dropped")

    def retire(self) -> None:
        """For the worker's jobs, once the table was dropped. Whoever still uses the link raises."""
        self._closed = self._dropped = self.needs_check = True
        for stream in self.streams:
            stream.close(TableDroppedError(f"table {self.table!r} was dropped"))
        if self._holds_steps():
            lost = f"table {self.table!r} was dropped before the last writes to it were stored"
            self.session.report(TableDroppedError(lost))

    def _holds_steps(self) -> bool:
        """Whether some are unconfirmed. Updates don't count, since their steps are gone."""
        return False

    def _take_unsent(self, closing: bool) -> list[Any]:
        """For the worker's jobs. Entries that come after the closing are never taken."""
        if self._closed:
            return []
        self._closed = closing  # before the copy, so that a caller who misses it sees the flag
        taken = self._unsent[:]
        del self._unsent[: len(taken)]
        return taken

    def _refuse_if_late(self, entry: object) -> None:
        """Call this if another thread has closed the client while `entry` was appended."""
        self.check_exists()
        if self._worker.run(lambda: any(each is entry for each in self._unsent)):
            raise ReplayError("the client was closed")
