"""What one client keeps in one process, from its first call until it closes."""

import collections
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from typing import Self

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.interrupts import Task, off_main_thread, on_main_thread, start_thread
from replay_client.session.link import TableLink
from replay_client.session.shard import Shard, log
from replay_client.session.stream import Stream
from replay_client.session.worker import Worker
from replay_common.connection import Access
from replay_common.errors import ReplayError

BRIEF_FLUSH = 5.0  # seconds, for a close that must not keep the program waiting
_MOST_ERRORS = 100  # that are kept for the next call to raise

_sessions: set[weakref.ref["Session"]] = set()  # unlike a WeakSet, it is copied in one step


def open_sessions() -> list["Session"]:
    return [session for ref in _sessions.copy() if (session := ref()) and not session.closed]


def addresses_in_use() -> set[str]:
    return {address for session in open_sessions() for address in session.addresses}


class Session:
    worker: Worker  # once connected

    def __init__(self, addresses: list[str], access: Access, owner: object) -> None:
        self.addresses, self.access = addresses, access
        self._connecting = threading.Lock()
        self._cluster: Cluster | None = None
        self._errors: collections.deque[ReplayError] = collections.deque(maxlen=_MOST_ERRORS)
        self.links: dict[str, TableLink] = {}  # replaced, never changed: other threads iterate
        self.pid = os.getpid()
        self.closed = self._closing = False
        _sessions.add(weakref.ref(self, _sessions.discard))
        weakref.finalize(owner, self._close_dropped).atexit = False

    @property
    def shards(self) -> list[Shard]:
        return self._cluster.shards if self._cluster else []

    def deadline(self, timeout: float | None = None) -> Deadline:
        return Deadline(timeout, self.access.connect_timeout, lambda: self.closed)

    def cluster(self, deadline: Deadline) -> Cluster:
        self.check()
        while self._cluster is None:
            off_main_thread(lambda: self._connect(deadline), deadline)
            self.check()
        return self._cluster

    def _connect(self, deadline: Deadline) -> None:
        found = Cluster(self.addresses, self.access, deadline)
        with self._connecting:
            if self._cluster is None and not self.closed:
                self.worker = Worker(self._tick, self.report)
                # Unlike atexit, this also runs when a multiprocessing child returns.
                self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=10)
                found.on_dropped = lambda stream: self.worker.post(lambda: self._retire(stream))
                self._cluster = found
        if self._cluster is not found:  # another thread was quicker
            found.close()

    def link(
        self, table: str, make: Callable[[Self, Cluster, str], TableLink], deadline: Deadline
    ) -> TableLink:
        # Since the client connected, another table may have taken the name.
        may_be_stale = self._cluster is not None
        cluster = self.cluster(deadline)
        if not isinstance(table, str) or table not in self.links:
            cluster.table(table, deadline, fresh=may_be_stale)

        def add() -> TableLink:
            if self._closing:
                raise ReplayError("the client was closed")
            if table not in self.links:
                self.links = {**self.links, table: make(self, cluster, table)}
            return self.links[table]

        return (None if self._closing else self.links.get(table)) or self.worker.run(add)

    def _retire(self, stream: Stream) -> None:
        """The stream's table was dropped. The next call that names it makes a new link."""
        for name, link in self.links.items():
            if stream in link.streams:
                self.links = {other: each for other, each in self.links.items() if other != name}
                link.retire()

    def _tick(self) -> bool:
        waiting = [link.tick() for link in self.links.values()]
        return any(waiting)

    def report(self, error: ReplayError) -> None:
        """Has the client's next call raise this."""
        self._errors.append(error)
        self.alert()

    def alert(self) -> None:
        """Has the next call on each table `check` the session, which hot paths otherwise skip."""
        for link in self.links.values():
            link.needs_check = True

    @property
    def is_open(self) -> bool:
        return not self.closed and self.pid == os.getpid()

    def check_open(self) -> None:
        if self.pid != os.getpid():
            raise ReplayError(
                "a writer, an iterator or a lease can't cross a fork: make it in the child"
            )
        if self.closed:
            raise ReplayError("the client was closed")

    def check(self) -> None:
        self.check_open()
        if self._errors:
            first, *others = [self._errors.popleft() for _ in range(len(self._errors))]
            for other in others:
                first.add_note(f"Also: {other}")
            raise first

    def flush(self, deadline: Deadline, closing: bool = False) -> None:
        for link in self.links.values():
            link.flush(deadline, closing)
        self.check()

    def close(self, timeout: float | None = None) -> None:
        """If it is interrupted, sending goes on, and the next close or the exit finishes it."""
        if not self.is_open:
            return
        with self._connecting:
            self._closing = True
            if self._cluster is None:
                self.closed = True
                return
        try:
            self.worker.run(self.alert)  # also waits for a link that is being added
            self.flush(self.deadline(timeout), closing=True)
        except Exception:
            self.worker.run(self._disconnect)
            raise
        self.worker.run(self._disconnect)

    def close_or_log(self, timeout: float | None = None) -> None:
        try:
            self.close(timeout)
        except ReplayError as error:
            log.error("while closing: %s", error)

    def _exit(self) -> None:
        self.close_or_log(BRIEF_FLUSH if self._closing else None)

    def _close_dropped(self) -> None:
        """The garbage collector may call this on any thread, so the worker does the closing."""
        if not self.is_open or self._cluster is None:
            self.closed = True
            return
        task = Task(self.close_or_log)
        self.worker.post(task.run)
        # A daemon may be one of the client's own threads, which the closing waits for.
        may_wait = on_main_thread() or not threading.current_thread().daemon
        if may_wait and not task.wait(BRIEF_FLUSH):
            log.warning("a client was dropped with writes unconfirmed; it goes on sending them")

    def _disconnect(self) -> None:
        if self.closed or self._cluster is None:
            return
        self.closed = True
        self.alert()
        self._at_exit.cancel()
        self.worker.stop()
        streams = [stream for link in self.links.values() for stream in link.streams]
        for stream in streams:
            stream.close()
        # If no thread can start, a connection may have none to end its calls, and never close.
        if start_thread(lambda: None):
            self._cluster.close()
        for stream in streams:
            stream.join()
