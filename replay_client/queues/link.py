"""A client's side of one queue, and the way of its inserts to the shard."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_client.queues.builder import GroupBuilder, ItemEntry
from replay_client.queues.calls import Calls
from replay_client.queues.claims import Claims
from replay_client.queues.schemas import Schemas
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.link import TableLink
from replay_client.session.session import Session
from replay_client.session.stream import Request, Stream, refusal_error
from replay_client.writing.request_size import USUAL_BYTES, USUAL_STEPS
from replay_common.arrays import spans
from replay_common.errors import InputEndedError, UnavailableError
from replay_common.groups import Groups
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame, frame, serialized
from replay_common.wire.queues import write_groups

# An actor may have as many rows unconfirmed as the queue has room for. When it is full, that is
# this many, or this part of its capacity: more would be played by a stale policy.
_LEAST_WINDOW, _WINDOW_SHARE = 16, 1 / 16
_PACKING = 4  # a request may have so many times its usual bytes once unpacked

Entry = ItemEntry | tuple[int, Groups]  # or a stage, and groups for it that are built already


class QueueLink(TableLink):
    """An insert is sent at once, unless one is unanswered: then all that follow go together."""

    def __init__(self, session: Session, cluster: Cluster, table: str) -> None:
        super().__init__(session, cluster, table)
        self.calls = Calls(session, cluster, table, self.streams)
        self.schemas, self.claims = Schemas(self.calls), Claims(self.calls)
        self.builder: GroupBuilder | None = None  # from the first item or group on
        self._stream: Stream | None = None
        self._sequence, self._in_flight = 1, 0  # the next group's number; unanswered requests
        self._window, self._ended = _LEAST_WINDOW, False  # as the shard last said
        # These only tell when to send, so an interrupt that leaves them wrong loses nothing.
        self._unsent_rows = self._unsent_bytes = 0
        self._is_busy = False

    def commit(self, entry: Entry, rows: int, size: int, by_rows: bool = True) -> None:
        """Waits until the link can take more, and then takes the entry."""
        self.check_exists()
        if (stream := self._stream) is None:
            stream = self._worker.run(self._open)
        if not self._is_busy:  # others may have filled the room since the shard last told of it
            self._window = self._least_window()
        window = self._window if by_rows else np.inf
        if self._unsent_rows + stream.unconfirmed >= window or not stream.has_room():
            self._worker.run(self._send)
            self._wait(
                lambda: stream.has_room() and (not by_rows or stream.unconfirmed < self._window),
                self.session.deadline(),
            )
        self._unsent.append(entry)  # from here on, the call has taken effect
        self._unsent_rows += rows
        self._unsent_bytes += size
        if self._closed:
            self._refuse_if_late(entry)
        elif self._ended:  # so it will be refused, and this call can say so
            self.flush(self.session.deadline(), closing=False)
            self.session.check()
        elif self._unsent_bytes >= USUAL_BYTES:
            self._worker.run(self._send)
        elif not self._is_busy:
            self._is_busy = True
            self._worker.start(self._send)

    def commit_groups(self, stage: int, groups: Groups) -> None:
        """In pieces, so an error may leave the first ones."""
        for span in _requests(groups):
            piece = groups.select(span)
            try:
                # Later pieces don't wait for room in the queue: the caller may be its only worker.
                self.commit((stage, piece), piece.rows, int(piece.bytes.sum()), not span.start)
            except UnavailableError as error:
                taken = f"Only the first {span.start:,} of this call's {len(groups):,} were taken"
                raise UnavailableError(f"{error}. {taken}") from None

    def end_input(self) -> None:
        self.flush(self.session.deadline(), closing=False)
        self.session.check()
        self.calls.ask(pb.QueueRequest(end=pb.QueueRequest.End()))
        self._ended = True

    def tick(self) -> bool:
        if not self._in_flight:
            self._send()
        return self.claims.tick()

    def flush(self, deadline: Deadline, closing: bool) -> None:
        self._worker.run(lambda: self._send(closing))
        if closing:  # first, since the inserts may be waiting for these groups to finish
            self.claims.close(deadline)
        if self._stream is not None:
            self._wait(self._stream.confirmation(), deadline)

    def _wait(self, done: Callable[[], bool], deadline: Deadline) -> None:
        stream = self._stream
        assert stream is not None

        def why() -> str:
            reason = self.calls.explain(deadline, None)
            return f"{stream.unconfirmed:,} rows for queue {self.table!r} are unconfirmed: {reason}"

        stream.wait(done, deadline, why, "rows")

    def _holds_steps(self) -> bool:
        return bool(self._unsent or (self._stream and self._stream.unconfirmed))

    def _open(self) -> Stream:
        self._stream = self._stream or self.calls.open_stream()
        return self._stream

    def _send(self, closing: bool = False) -> None:
        self._is_busy = self._in_flight > 0  # before the entries are taken, so that none is missed
        self._unsent_rows = self._unsent_bytes = 0
        for stage, groups in self._merged(self._take_unsent(closing)):
            for span in _requests(groups):
                self._send_request(stage, groups.select(span))

    def _merged(self, entries: list[Any]) -> Iterator[tuple[int, Groups]]:
        batches: list[tuple[int, Groups]] = []
        for kind, run in itertools.groupby(entries, type):
            if kind is not tuple and self.builder:
                batches.append((0, self.builder.build(run)))
            else:
                batches += run
        for (stage, _), alike in itertools.groupby(batches, lambda each: (each[0], each[1].schema)):
            yield stage, Groups.concatenate(list(map(operator.itemgetter(1), alike)))

    def _send_request(self, stage: int, groups: Groups) -> None:
        request = pb.QueueRequest()
        insert = request.Insert(sequence=self._sequence, stage=self.spec.stages[stage])
        framed = write_groups(insert.GROUPS_FIELD_NUMBER, groups)
        payload = Frame.of(serialized(request, frame(request.INSERT_FIELD_NUMBER, insert, framed)))
        self._sequence += len(groups)
        self._in_flight, self._is_busy = self._in_flight + 1, True
        self._open().send(Request(payload, payload, groups.rows, self._answered))

    def _least_window(self) -> int:
        return min(max(_LEAST_WINDOW, int(self.spec.capacity * _WINDOW_SHARE)), USUAL_STEPS)

    def _answered(self, response: pb.QueueResponse) -> None:
        """On the stream's thread."""
        self._window = max(min(response.room, USUAL_STEPS), self._least_window())
        self._ended = response.refusal.code == pb.Refusal.ENDED
        if response.HasField("refusal"):
            rows = response.refusal.steps
            lost = f"{rows:,} of the rows inserted earlier were not stored: " if rows else ""
            error = refusal_error(response.refusal, lost)
            self.session.report(InputEndedError(*error.args) if self._ended else error)
        self._worker.post(self._send_if_quiet)

    def _send_if_quiet(self) -> None:
        self._in_flight -= 1
        if not self._in_flight:
            self._send()


def _requests(groups: Groups) -> Iterator[slice]:
    if len(groups) == 1:
        return iter([slice(0, 1)])
    unpacked = groups.sizes * groups.schema.row_bytes
    # Twice the bytes at which a send starts, so that it leaves no small request over.
    return spans(np.maximum(groups.bytes, unpacked // _PACKING), USUAL_STEPS, 2 * USUAL_BYTES)
