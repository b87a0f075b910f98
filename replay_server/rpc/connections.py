"""The limits on connections and on the calls that are open."""

import collections
import contextlib
import resource
from collections.abc import Iterator

MAX_CONNECTIONS = 10_000
MAX_CALLS = 50_000
_FILES_PER_CONNECTION = 4  # A client on the same host has sockets for its streams too.
_OWN_FILES = 128  # descriptors that the process keeps for itself


class TooManyCallsError(Exception):
    pass


def raise_file_limit(kept: int) -> int:
    """Returns how many sockets the process can then have, beside so many files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    kept += _OWN_FILES
    files = _FILES_PER_CONNECTION * MAX_CONNECTIONS + kept
    files = files if hard == resource.RLIM_INFINITY else min(files, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS has a lower, unstated ceiling
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - kept, 32)


class ConnectionLimits:
    """Counts the connections that have a call open, so that a refusal can name the limit.

    gRPC drops those past `sockets` without a word. Between the two limits the health check, which
    is not counted, still gets through.
    """

    def __init__(self, sockets: int = 2 * MAX_CONNECTIONS) -> None:
        self.sockets = sockets
        self._most = min(MAX_CONNECTIONS, self.sockets * 7 // 8)
        self._by_peer: collections.Counter[str] = collections.Counter()
        self._calls = 0

    @property
    def connections(self) -> int:
        return len(self._by_peer)

    @contextlib.contextmanager
    def call_from(self, peer: str) -> Iterator[None]:
        if peer not in self._by_peer and self.connections >= self._most:
            hint = "" if self._most == MAX_CONNECTIONS else ", which a higher `ulimit -Hn` raises"
            raise TooManyCallsError(
                f"connections to one shard: at the limit of {self._most:,}{hint}"
            )
        if self._calls >= MAX_CALLS:
            raise TooManyCallsError(f"open calls on one shard: at the limit of {MAX_CALLS:,}")
        self._by_peer[peer] += 1
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._by_peer[peer] -= 1
            if not self._by_peer[peer]:
                del self._by_peer[peer]
