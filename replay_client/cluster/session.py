"""What one client keeps in one process: its connections, its tables and its background thread."""

import collections
import contextlib
import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from replay_client.cluster.cluster import Cluster
from replay_client.cluster.patience import Patience
from replay_client.cluster.shard import Access, log
from replay_client.cluster.stream import Stream
from replay_client.data.memory import keep_freed_memory
from replay_client.errors import ReplayError

_LINGER = 0.04  # seconds that small writes wait for company


class TableLink(Protocol):
    """A client's side of one table."""

    streams: list[Stream]
    attention: bool  # hot paths read only this before they go on

    def tick(self) -> bool:
        """Sends what has waited long enough. Whether some is still waiting."""

    def flush(self, patience: Patience, closing: bool) -> None: ...


Link = TypeVar("Link", bound=TableLink)

_sessions: "set[weakref.ref[Session[Any]]]" = set()


def addresses_in_use() -> set[str]:
    """The addresses of this process's clients that are alive and not closed."""
    sessions = [session for ref in _sessions.copy() if (session := ref()) and not session.closed]
    return {address for session in sessions for address in session._addresses}


class Session(Generic[Link]):
    _connected: ClassVar["weakref.WeakSet[Session[Any]]"] = weakref.WeakSet()
    # The process that first used gRPC. Its threads outlive every channel, and their locks are
    # copied by a fork, so even closing all clients does not make a child safe.
    _grpc_pid: ClassVar[int | None] = None

    def __init__(self, addresses: list[str], access: Access, owner: object) -> None:
        self._addresses, self.access, self._owner = addresses, access, weakref.ref(owner)
        self._lock = threading.RLock()
        self._cluster: Cluster | None = None
        self._troubles: collections.deque[ReplayError] = collections.deque(maxlen=100)
        self.links: dict[str, Link] = {}
        # Held while no link needs a tick. An Event would do, but a Ctrl-C can leave one locked.
        self._idle = threading.Lock()
        self._idle.acquire()
        self.pid = os.getpid()
        self.closed = self._closing = False
        _sessions.add(weakref.ref(self, _sessions.discard))

    def patience(self, timeout: float | None = None) -> Patience:
        return Patience(timeout, self.access.connect_timeout, lambda: self.closed)

    def cluster(self, patience: Patience) -> Cluster:
        self.check()
        if self._cluster is None:
            self._claim_grpc()
            found = Cluster(self._addresses, self.access, patience)
            with self._lock:
                if self._cluster is None and not self.closed:
                    self._adopt(found)
            if self._cluster is not found:  # another thread was quicker
                found.close()
                return self.cluster(patience)
        return self._cluster

    def link(self, table: str, make: Callable[[Cluster], Link], patience: Patience) -> Link:
        cluster = self.cluster(patience)
        cluster.table(table)
        with self._lock:
            if self._closing:
                raise ReplayError("the client was closed")
            if table not in self.links:
                self.links = {**self.links, table: make(cluster)}  # others may be iterating
            return self.links[table]

    def wake(self) -> None:
        """Has the links ticked soon."""
        if self._idle.locked():
            with contextlib.suppress(RuntimeError):  # another thread was quicker
                self._idle.release()

    def report(self, trouble: ReplayError) -> None:
        """Has the client's next call raise this."""
        self._troubles.append(trouble)
        self._alert()

    def check(self) -> None:
        if self.pid != os.getpid():
            raise ReplayError("a writer or an iterator can't cross a fork: make it in the child")
        if self.closed:
            raise ReplayError("the client was closed")
        if self._troubles:
            first, *others = [self._troubles.popleft() for _ in range(len(self._troubles))]
            for other in others:
                first.add_note(f"Also: {other}")
            raise first

    def flush(self, patience: Patience, closing: bool = False) -> None:
        for link in self.links.values():
            link.flush(patience, closing)
        self.check()

    def close(self, timeout: float | None = None) -> None:
        if self.closed or self.pid != os.getpid():
            return
        with self._lock:
            self._closing = True
        try:
            self.flush(self.patience(timeout), closing=True)
        finally:
            self._disconnect()

    def _adopt(self, cluster: Cluster) -> None:
        self._cluster = cluster
        Session._connected.add(self)
        keep_freed_memory()
        # Unlike atexit, this also runs when a multiprocessing child returns.
        self._at_exit = multiprocessing.util.Finalize(None, self.close_or_log, exitpriority=10)
        threading.Thread(target=self._run, name="replay sender", daemon=True).start()

    def close_or_log(self, timeout: float | None = None) -> None:
        try:
            self.close(timeout)
        except ReplayError as error:
            log.error("while closing: %s", error)

    def _run(self) -> None:
        while not self.closed:
            if self._idle.acquire(timeout=2):
                time.sleep(_LINGER)
                self._idle.acquire(blocking=False)
                if [link for link in self.links.values() if link.tick()]:
                    self.wake()
            elif self._owner() is None:  # dropped without being closed
                self.close_or_log()

    def _disconnect(self) -> None:
        with self._lock:
            self.closed = True
        self._alert()
        self.wake()
        if self._cluster is not None:
            self._at_exit.cancel()
            streams = [stream for link in self.links.values() for stream in link.streams]
            for stream in streams:
                stream.close()
            self._cluster.close()
            for stream in streams:
                stream.join()
            Session._connected.discard(self)

    def _alert(self) -> None:
        for link in self.links.values():
            link.attention = True

    @classmethod
    def _after_fork(cls) -> None:
        for session in cls._connected:
            session._alert()

    @classmethod
    def _claim_grpc(cls) -> None:
        # gRPC's fork handlers restart its threads in a child, on locks that may be held. That
        # aborts about one child in 250, even one that has no use for gRPC.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        cls._grpc_pid = cls._grpc_pid or os.getpid()
        if cls._grpc_pid != os.getpid():
            raise ReplayError(
                "this process was forked after a client had connected, and gRPC can hang after "
                "that. Start it with multiprocessing.get_context('spawn') (for a DataLoader, "
                "multiprocessing_context='spawn'), or fork before any client's first call"
            )


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=Session._after_fork)
