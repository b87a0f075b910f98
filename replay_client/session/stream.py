"""A long stream to one shard, which reconnects and resends by itself."""

import collections
import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.interrupts import Notifier
from replay_client.session.shard import Shard
from replay_client.transport.connection import Call, NoAnswerError
from replay_common.arrays import Rows
from replay_common.errors import (
    InvalidInputError,
    LeaseLostError,
    QueueEndedError,
    ReplayError,
    TableDroppedError,
)
from replay_common.limits import MIB
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame

_BACKLOG_BYTES = 8 * MIB
_REQUEST_OVERHEAD = 1024  # bytes added to each request's, so that tiny ones fill the backlog too
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # seconds between attempts to reconnect
_ERRORS = {
    pb.Refusal.INVALID: InvalidInputError,
    pb.Refusal.LEASE_LOST: LeaseLostError,
    pb.Refusal.ENDED: QueueEndedError,
}


@dataclass(slots=True, eq=False)
class Request:
    payload: Frame  # whose buffers nobody changes
    resend: Frame  # what to send if the connection breaks first: the payload without any draw
    count: int  # of steps or priority updates
    # Called once, on the stream's thread: with the response and any attachments, or with None if
    # the connection broke and `resend` is not the payload itself.
    answer: Callable[..., None] | None = None


def refusal_error(refusal: pb.Refusal, prefix: str = "") -> ReplayError:
    return _ERRORS.get(refusal.code, ReplayError)(prefix + refusal.reason)


class Stream:
    """Requests are answered in order, and kept until they are.

    The main thread may `wait` and read. All else is for the worker's jobs.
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
        self._opening = copy.deepcopy(opening)
        self._opening.open.place.CopyFrom(pb.Place(index=shard.index, shards=len(cluster.shards)))
        self._lock = threading.Lock()
        self._changed = Notifier()
        self._pending: collections.deque[Request] = collections.deque()
        self._is_open = False  # the shard has answered the call's first request
        self._closed = threading.Event()
        self.sent = self._answered = 0  # requests
        self._last_write = 0  # the value of `sent` after the last request that must not be lost
        self.unconfirmed = self._bytes = 0  # the counts and sizes of the pending requests
        self._call: Call | None = None
        self._fault: ReplayError | None = None
        self._last_fault: ReplayError | None = None
        # Dialled now, since a call needs threads, which Python may refuse once the program ends.
        self._thread = threading.Thread(
            target=self._run,
            args=[self._dial(may_wait=False)],
            name=f"replay {method}",
            daemon=True,
        )
        self._thread.start()

    @property
    def fault(self) -> ReplayError | None:
        """Why the shard refuses this stream."""
        return self._last_fault or self._fault

    def has_room(self) -> bool:
        return self._bytes <= _BACKLOG_BYTES

    def send(self, request: Request) -> None:
        """Never blocks: callers wait until the stream `has_room`."""
        with self._lock:
            self._pending.append(request)
            self.sent += 1
            if request.resend.size:
                self._last_write = self.sent
            self.unconfirmed += request.count
            self._bytes += request.resend.size + _REQUEST_OVERHEAD
            if self._is_open and self._call is not None:
                self._call.send(request.payload)

    def confirmation(self) -> Callable[[], bool]:
        """A test of whether the shard has confirmed all that was written before this call."""
        last_write = self._last_write
        return lambda: self._answered >= last_write

    def wait(
        self,
        done: Callable[[], bool],
        deadline: Deadline,
        why: Callable[[], str],
        unit: str,
        among: Sequence["Stream"] = (),
    ) -> None:
        """Until `done`. If the shard stays silent, the error says how many `unit` are unconfirmed
        on this stream, or `among` several.
        """
        while not done():
            if self.fault:
                raise self.fault
            unconfirmed = sum(stream.unconfirmed for stream in among or [self])
            deadline.check_silent([self.shard], f": {unconfirmed:,} {unit} are unconfirmed")
            deadline.check(why)
            self._changed.wait(done, deadline.interval)

    def close(self, fault: ReplayError | None = None) -> None:
        """Whoever waits on it, now or later, raises `fault`."""
        self._closed.set()
        self._last_fault = fault
        with self._lock:
            if self._call is not None:
                self._call.cancel()

    def join(self) -> None:
        self._thread.join(timeout=5)

    def _dial(self, may_wait: bool) -> Call | None:
        """Starts a call, unless there are to be no more."""
        if self._closed.is_set():
            return None
        try:
            call = self.shard.connection.stream(self._method, may_wait)
        except ReplayError as error:
            self._fault = ReplayError(f"what is unconfirmed can't reach {self.shard}: {error}")
            return None
        with self._lock:
            self._call = call
            call.send(Frame.of(self._opening.SerializeToString()))
            if self._closed.is_set():
                call.cancel()
        return call

    def _run(self, call: Call | None) -> None:
        pause = _FIRST_PAUSE
        while call is not None:
            try:
                for answer in call:
                    if self._is_open:
                        self._receive(*answer)
                    else:
                        pause = _FIRST_PAUSE
                        self._opened(call, answer[0].spec)
                    del answer  # or its batch's memory would be held until the next
            except NoAnswerError as error:
                self._fault = None
                self.shard.mark_down(str(error))
            except ReplayError as error:
                self._fault = error.with_traceback(None)  # which would keep the call alive
            self.shard.open_streams.discard(call)
            if isinstance(self.fault, TableDroppedError):
                self._closed.set()
                self._cluster.on_dropped(self)
            self._disconnected()
            self._closed.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            call = self._dial(may_wait=True)

    def _opened(self, call: Call, spec: pb.TableSpec) -> None:
        self._cluster.update_spec(spec)
        if spec.HasField("id"):  # so that it never goes on with another table of the same name
            self._opening.open.id = spec.id
        self._fault = None
        self.shard.open_streams.add(call)
        self.shard.mark_up()
        with self._lock:
            self._is_open = True
            for request in self._pending:
                call.send(request.payload)

    def _receive(self, response: Any, attachments: list[Rows]) -> None:
        request = self._pending[0]
        if request.answer is not None:
            request.answer(response, *attachments)
        elif response.HasField("refusal"):
            self._report(response.refusal)  # before a flush can see the request confirmed
        with self._lock:
            self._pending.popleft()
            self._answered += 1
            self.unconfirmed -= request.count
            self._bytes -= request.resend.size + _REQUEST_OVERHEAD
        self._changed.notify()

    def _disconnected(self) -> None:
        with self._lock:
            self._call, self._is_open = None, False
            for request in self._pending:
                if request.resend is request.payload:
                    continue
                if request.answer is not None:
                    request.answer(None)
                request.payload, request.answer = request.resend, None
        self._changed.notify()
