"""Requests to the shard that holds a queue. Each is sent again until it is answered."""

import contextlib
import secrets
from collections.abc import Callable

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.interrupts import Notifier, off_main_thread
from replay_client.session.session import Session
from replay_client.session.shard import Shard
from replay_client.session.stream import Request, Stream, refusal_error
from replay_common.errors import ReplayError, TableDroppedError
from replay_common.settings import TableSpec
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame

_EXPLAIN_TIMEOUT = 1.0  # seconds that the shard gets to say why a call is waiting


class Call:
    def __init__(self, shard: Shard, payload: bytes) -> None:
        self._shard, self.payload = shard, payload
        self.stream: Stream | None = None
        self.response: pb.QueueResponse | None = None
        self._answered = Notifier()

    @property
    def is_answered(self) -> bool:
        return self.response is not None

    def answer(self, response: pb.QueueResponse) -> None:
        self.payload, self.response = b"", response
        self._answered.notify()

    def wait(
        self, deadline: Deadline, why: Callable[[], str] | None = None, answer_due: bool = True
    ) -> pb.QueueResponse:
        """The response, which may be a refusal."""
        while self.response is None:
            if self.stream and (fault := self.stream.fault):
                raise fault
            deadline.check_silent([self._shard])
            deadline.check(why or f"no answer yet from {self._shard}", answer_due=answer_due)
            self._answered.wait(lambda: self.is_answered, deadline.interval)
        return self.response

    def wait_while_up(self, deadline: Deadline) -> None:
        """For a request that can be done without."""
        with contextlib.suppress(ReplayError):
            while not self.is_answered and self._shard.up and self.stream and not self.stream.fault:
                deadline.check(f"no answer yet from {self._shard}")
                self._answered.wait(lambda: self.is_answered, deadline.interval)


class Calls:
    """A request may wait on the shard, so each goes on a stream that has no other unanswered."""

    def __init__(
        self, session: Session, cluster: Cluster, table: str, streams: list[Stream]
    ) -> None:
        """It adds each stream that it opens to `streams`."""
        self.session, self._cluster, self._table, self._streams = session, cluster, table, streams
        self.shard = cluster.shards[self.spec.holders[0]]
        self._unanswered: dict[Stream, list[Call]] = {}

    @property
    def spec(self) -> TableSpec:
        return self._cluster.tables[self._table]

    def open_stream(self) -> Stream:
        """For the worker's jobs, as `send` is."""
        opening = pb.QueueRequest.Open(table=self._table, writer=secrets.randbits(63) + 1)
        if self._streams and isinstance(self._streams[0].fault, TableDroppedError):
            return self._streams[0]  # whose fault ends every wait
        stream = Stream(self._cluster, self.shard, "Queue", pb.QueueRequest(open=opening), _ignore)
        self._streams.append(stream)
        return stream

    def send(self, call: Call, after: Call | None = None) -> None:
        """With `after`, the shard gets to this call only once it has answered that one."""
        stream = after.stream if after and not after.is_answered else None
        stream = stream or next((s for s, calls in self._unanswered.items() if not calls), None)
        try:
            call.stream = stream = stream or self.open_stream()
        except RuntimeError as error:  # no thread can start
            return call.answer(pb.QueueResponse(refusal=pb.Refusal(reason=str(error))))
        unanswered = self._unanswered.setdefault(stream, [])
        unanswered.append(call)
        payload = Frame.of(call.payload)
        stream.send(Request(payload, payload, 0, lambda reply: unanswered.pop(0).answer(reply)))

    def ask(self, request: pb.QueueRequest) -> pb.QueueResponse:
        call = Call(self.shard, request.SerializeToString())
        self.session.worker.start(lambda: self.send(call))
        if (response := call.wait(self.session.deadline())).HasField("refusal"):
            raise refusal_error(response.refusal)
        return response

    def explain(self, deadline: Deadline, stage: int | None) -> str:
        """Why takes wait at this stage; or with None, who waits anywhere."""

        def ask() -> str:
            try:
                request = pb.InfoRequest(table=self._table)
                call = self.shard.connection.call("Info", request, _EXPLAIN_TIMEOUT)
                info = call.result(_EXPLAIN_TIMEOUT)
            except (ReplayError, TimeoutError):
                return f"{self.shard} does not answer"
            reason = ". ".join(info.waiting) if stage is None else info.stages[stage].reason
            return reason or f"{self.shard} is still working on it"

        return off_main_thread(ask, deadline)


def _ignore(refusal: pb.Refusal) -> None:
    """Every request has an `answer`, which sees its refusal."""
