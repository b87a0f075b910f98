"""A long stream to one shard, which reconnects and resends by itself."""

import collections
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.interrupts import Bell
from replay_client.session.shard import Shard
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.limits import MIB
from replay_common.wire import replay_pb2 as pb

_BACKLOG_BYTES = 8 * MIB
_REQUEST_OVERHEAD = 1024  # so that tiny requests are bounded too


@dataclass(slots=True, eq=False)
class Request:
    payload: bytes
    # What to send again if the connection breaks first, and how many steps or updates it holds.
    lasting: bytes
    count: int
    # Called once, on the stream's thread: with the response, or with None if the connection broke.
    answer: Callable[[Any], None] | None = None


def refusal_error(refusal: pb.Refusal, prefix: str = "") -> ReplayError:
    kind = InvalidInputError if refusal.code == pb.Refusal.INVALID else ReplayError
    return kind(prefix + refusal.reason)


class Stream:
    """Requests are answered in order, and kept until they are.

    The main thread may `wait` and read. All else is for the sender's jobs.
    """

    def __init__(
        self,
        cluster: Cluster,
        shard: Shard,
        method: str,
        opening: Any,
        report: Callable[[pb.Refusal], None],
    ) -> None:
        self._cluster, self.shard, self._method, self._report = cluster, shard, method, report
        self._opening = opening.SerializeToString()
        self._lock = threading.Lock()
        self._changed = Bell()
        self._pending: collections.deque[Request] = collections.deque()
        self._outgoing: queue.SimpleQueue[bytes | None] | None = None
        self._closed = threading.Event()
        self.sent = self._answered = self._bytes = self.unconfirmed = 0
        self.last_write = 0  # how many requests were sent, up to the last that must not be lost
        self._call: Any = None
        self.fault: ReplayError | None = None  # why the shard turns this stream away
        # Now, since gRPC starts threads for a call, which Python may refuse once the program ends.
        outgoing = self._dial()
        self._thread = threading.Thread(
            target=self._run, args=[outgoing], name=f"replay {method}", daemon=True
        )
        self._thread.start()

    @property
    def full(self) -> bool:
        return self._bytes > _BACKLOG_BYTES

    def send(self, request: Request) -> None:
        """Never blocks: callers wait while the stream is `full`."""
        with self._lock:
            self._pending.append(request)
            self.sent += 1
            if request.lasting:
                self.last_write = self.sent
            self.unconfirmed += request.count
            self._bytes += len(request.lasting) + _REQUEST_OVERHEAD
            if self._outgoing is not None:
                self._outgoing.put(request.payload)

    def confirmed(self, sent: int) -> bool:
        """Whether the first `sent` requests are."""
        return self._answered >= sent

    def wait(
        self,
        done: Callable[[], bool],
        deadline: Deadline,
        why: Callable[[], str],
        unit: str,
        among: Sequence["Stream"] = (),
    ) -> None:
        """If the shard stays silent, the error counts what is unconfirmed `among` these."""
        while not done():
            if self.fault:
                raise self.fault
            unconfirmed = sum(stream.unconfirmed for stream in among or [self])
            deadline.check_silent([self.shard], f": {unconfirmed:,} {unit} are unconfirmed")
            deadline.check(why)
            self._changed.wait(done, deadline.tick)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            if self._call is not None:
                self._call.cancel()

    def join(self) -> None:
        self._thread.join(timeout=5)

    def _dial(self) -> "queue.SimpleQueue[bytes | None] | None":
        """Starts a call, and returns what feeds it, unless there are to be no more calls."""
        outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        outgoing.put(self._opening)
        with self._lock:
            if self._closed.is_set():
                return None
            try:
                method = self.shard.methods[self._method]
                self._call = method(iter(outgoing.get, None), metadata=self.shard.metadata)
            except (RuntimeError, ValueError) as error:  # no thread, or no channel any more
                self.fault = ReplayError(f"what is unconfirmed can't reach {self.shard}: {error}")
                return None
        return outgoing

    def _run(self, outgoing: "queue.SimpleQueue[bytes | None] | None") -> None:
        pause = 0.02
        while outgoing is not None:
            call = self._call
            try:
                self._cluster.adopt(next(call).spec)
                pause = 0.02
                self.shard.open_streams.add(call)
                self._opened(outgoing)
                for response in call:
                    self._receive(response)
            except grpc.RpcError as error:
                # The error is the call itself, which its traceback would keep alive until exit.
                # Freed then, it waits for ever for a lock that a stopped gRPC thread may hold.
                error.__traceback__ = None
                if not call.cancelled():  # or the shard is known to be lost already
                    self.fault = self.shard.failed(error)
            except (ValueError, StopIteration):
                pass  # the channel was closed, or the shard is stopping
            self.shard.open_streams.discard(call)
            outgoing.put(None)
            self._broke()
            self._closed.wait(pause)
            pause = min(2 * pause, 0.5)
            outgoing = self._dial()

    def _opened(self, outgoing: "queue.SimpleQueue[bytes | None]") -> None:
        self.fault = None
        self.shard.heard()
        with self._lock:
            self._outgoing = outgoing
            for request in self._pending:
                outgoing.put(request.payload)

    def _receive(self, response: Any) -> None:
        request = self._pending[0]
        if request.answer is not None:
            request.answer(response)
        elif response.HasField("refusal"):
            self._report(response.refusal)  # before a flush can see the request confirmed
        with self._lock:
            self._pending.popleft()
            self._answered += 1
            self.unconfirmed -= request.count
            self._bytes -= len(request.lasting) + _REQUEST_OVERHEAD
        self._changed.ring()

    def _broke(self) -> None:
        with self._lock:
            self._outgoing = self._call = None
            for request in self._pending:
                if request.answer is not None:
                    request.answer(None)
                request.payload, request.answer = request.lasting, None
        self._changed.ring()
