"""A learner's streams for one table. Updates and draws share them, and so keep their order."""

import functools
import itertools
import queue
import time

import numpy as np

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.session import Session
from replay_client.session.shard import log
from replay_client.session.stream import Request, Stream, refusal_error
from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import ReplayError
from replay_common.settings import TableSpec
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.inserts import write_updates

_UPDATES_PER_REQUEST = 1 << 17
_UPDATE_LINGER = 0.04  # seconds

_Answers = queue.SimpleQueue[tuple[int, pb.SampleResponse | None]]  # with the shard's index


class Exchange:
    def __init__(
        self, session: "Session[Exchange]", cluster: Cluster, table: str, seed: int | None
    ) -> None:
        self.session, self.cluster, self._table = session, cluster, table
        self.rng = np.random.default_rng(None if seed is None else [seed, *table.encode()])
        self.attention = False
        # A call takes effect by one append, which no interrupt can split. The sender empties it.
        self._updates: list[tuple[Array, Array]] = []
        self._waiting_updates, self._updates_since = 0, 0.0  # only to tell when to send
        self._closed = False
        self._warned: set[str] = set()
        self.streams = [
            Stream(
                cluster,
                shard,
                "Sample",
                pb.SampleRequest(
                    open=pb.SampleRequest.Open(table=table, place=cluster.place(shard))
                ),
                lambda refusal: session.report(refusal_error(refusal, "an update was refused: ")),
            )
            for shard in cluster.shards
        ]

    @property
    def spec(self) -> TableSpec:
        return self.cluster.tables[self._table]

    def alert(self) -> None:
        self.attention = True

    def attend(self) -> None:
        """Call this, if `attention` is set, before any use."""
        self.attention = False
        try:
            self.session.check()
        except BaseException:
            self.attention = True
            raise

    def update(self, keys: Array, priorities: Array) -> None:
        """They ride with the next draw, or go by themselves if none comes soon."""
        for start in range(0, len(keys), _UPDATES_PER_REQUEST):
            for stream in self.streams:
                if stream.full:
                    self._wait(stream, None, self.session.deadline())
            piece = slice(start, start + _UPDATES_PER_REQUEST)
            self._commit((keys[piece], priorities[piece]))

    def _commit(self, update: tuple[Array, Array]) -> None:
        sender = self.session.sender
        self._updates.append(update)
        if self._closed and sender.run(lambda: any(each is update for each in self._updates)):
            raise ReplayError("the client was closed")  # by another thread, during this call
        if not self._waiting_updates:
            self._updates_since = time.monotonic()
            sender.wake()
        self._waiting_updates += len(update[0])
        if self._waiting_updates >= _UPDATES_PER_REQUEST:
            sender.run(lambda: self._send({}, None))

    def ask(self, draws: dict[int, pb.Draw], deadline: Deadline) -> dict[int, pb.SampleResponse]:
        """The responses by shard. One that is lost meanwhile is left out."""
        answers: _Answers = queue.SimpleQueue()
        self.session.sender.start(lambda: self._send(draws, answers))
        responses, due = {}, set(draws)
        while due:
            try:
                index, response = answers.get(timeout=deadline.tick)
            except queue.Empty:
                shard = self.cluster.shards[min(due)]
                deadline.check(deadline.reason or f"no answer yet from {shard}", answer_due=True)
                due = {index for index in due if self.cluster.shards[index].up}
                continue
            due.discard(index)
            if response is not None:
                responses[index] = response
            elif fault := self.streams[index].fault:
                raise fault
        for response in responses.values():
            if response.HasField("refusal"):
                raise refusal_error(response.refusal)
            if response.warning and response.warning not in self._warned:
                self._warned.add(response.warning)
                log.warning("%s", response.warning)
        return responses

    def _send(
        self, draws: dict[int, pb.Draw], answers: _Answers | None, closing: bool = False
    ) -> None:
        was_closed, self._closed = self._closed, self._closed or closing
        updates = {} if was_closed else self._take_updates()
        for index in updates.keys() | draws.keys():
            *earlier, last = updates.get(index) or [Request(b"", b"", 0)]
            if answers is not None and index in draws:
                # Messages that are joined end to end parse as one.
                last.payload += pb.SampleRequest(draw=draws[index]).SerializeToString()
                last.answer = functools.partial(_deliver, answers, index)
            for request in (*earlier, last):
                self.streams[index].send(request)

    def _take_updates(self) -> dict[int, list[Request]]:
        """Each shard's requests: one, unless many threads updated at once."""
        self._waiting_updates = 0
        if not (taken := self._updates[:]):
            return {}
        del self._updates[: len(taken)]
        keys, priorities = map(np.concatenate, zip(*taken, strict=True))
        bounds = [0, len(keys)]
        if len(self.streams) > 1:
            owners = (keys % len(self.streams)).astype(np.uint16)  # small enough for a radix sort
            order = np.argsort(owners, kind="stable")
            keys, priorities = keys[order], priorities[order]
            bounds = [0, *np.cumsum(np.bincount(owners)).tolist()]
        requests: dict[int, list[Request]] = {}
        for index, (start, stop) in enumerate(itertools.pairwise(bounds)):
            for first in range(start, stop, limits.MAX_REQUEST_STEPS):
                piece = slice(first, min(first + limits.MAX_REQUEST_STEPS, stop))
                message = pb.SampleRequest()
                write_updates(message.updates, keys[piece], priorities[piece])
                payload = message.SerializeToString()
                requests.setdefault(index, []).append(Request(payload, payload, piece.stop - first))
        return requests

    def tick(self) -> bool:
        if time.monotonic() - self._updates_since > _UPDATE_LINGER:
            self._send({}, None)
        return bool(self._updates) and not self._closed

    def flush(self, deadline: Deadline, closing: bool) -> None:
        self.session.sender.run(lambda: self._send({}, None, closing))
        for stream, sent in [(stream, stream.last_write) for stream in self.streams]:
            self._wait(stream, sent, deadline)

    def _wait(self, stream: Stream, sent: int | None, deadline: Deadline) -> None:
        """Until the first `sent` requests are confirmed or, without it, there is room."""
        stream.wait(
            lambda: not stream.full if sent is None else stream.confirmed(sent),
            deadline,
            lambda: f"{stream.shard} has yet to confirm {stream.unconfirmed:,} updates",
            "priority updates",
        )


def _deliver(answers: _Answers, index: int, response: pb.SampleResponse | None) -> None:
    answers.put((index, response))
