"""A learner's streams for one table. Updates and draws share them, and so keep their order."""

import functools
import itertools
import queue
import time
from collections.abc import Callable

import numpy as np

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.link import TableLink
from replay_client.session.session import Session
from replay_client.session.shard import log
from replay_client.session.stream import Request, Stream, refusal_error
from replay_common import limits
from replay_common.arrays import Array
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.inserts import write_updates

_UPDATES_PER_REQUEST = 1 << 17
_UPDATE_LINGER = 0.04  # seconds that updates wait for a draw to go with

_Answers = queue.SimpleQueue[tuple[int, pb.SampleResponse | None]]  # with the shard's index


class SampleLink(TableLink):
    def __init__(self, session: Session, cluster: Cluster, table: str, seed: int | None) -> None:
        super().__init__(session, cluster, table)
        self.rng = np.random.default_rng(None if seed is None else [seed, *table.encode()])
        self._waiting_updates, self._updates_since = 0, 0.0  # these only tell when to send
        self._warned: set[str] = set()
        opening = pb.SampleRequest(open=pb.SampleRequest.Open(table=table))
        self.streams = [
            Stream(cluster, shard, "Sample", opening, self._refused) for shard in cluster.shards
        ]

    def _refused(self, refusal: pb.Refusal) -> None:
        self.session.report(refusal_error(refusal, "an update was refused: "))

    def update(self, keys: Array, priorities: Array) -> None:
        """The updates go with the next draw, or by themselves if none comes soon."""
        for start in range(0, len(keys), _UPDATES_PER_REQUEST):
            for stream in self.streams:
                if not stream.has_room():
                    _wait(stream, stream.has_room, self.session.deadline())
            piece = slice(start, start + _UPDATES_PER_REQUEST)
            self._unsent.append(entry := (keys[piece], priorities[piece]))
            if self._closed:
                self._refuse_if_late(entry)
            if not self._waiting_updates:
                self._updates_since = time.monotonic()
                self._worker.wake()
            self._waiting_updates += len(entry[0])
            if self._waiting_updates >= _UPDATES_PER_REQUEST:
                self._worker.run(lambda: self._send({}, None))

    def ask(self, draws: dict[int, bytes], deadline: Deadline) -> dict[int, pb.SampleResponse]:
        """The responses by shard. A shard that goes down meanwhile is left out."""
        answers: _Answers = queue.SimpleQueue()
        self._worker.start(lambda: self._send(draws, answers))
        responses, due = {}, set(draws)
        while due:
            try:
                index, response = answers.get(timeout=deadline.interval)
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
        self, draws: dict[int, bytes], answers: _Answers | None, closing: bool = False
    ) -> None:
        self._waiting_updates = 0
        updates = self._update_requests(self._take_unsent(closing))
        for index in updates.keys() | draws.keys():
            *earlier, last = updates.get(index) or [Request(b"", b"", 0)]
            if answers is not None and index in draws:
                # Messages that are joined end to end parse as one.
                last.payload += draws[index]
                last.answer = functools.partial(_deliver, answers, index)
            for request in (*earlier, last):
                self.streams[index].send(request)

    def _update_requests(self, taken: list[tuple[Array, Array]]) -> dict[int, list[Request]]:
        """Each shard's requests: one, unless many threads updated at once."""
        if not taken:
            return {}
        keys, priorities = (
            taken[0] if len(taken) == 1 else map(np.concatenate, zip(*taken, strict=True))
        )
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
        return bool(self._unsent) and not self._closed

    def flush(self, deadline: Deadline, closing: bool) -> None:
        self._worker.run(lambda: self._send({}, None, closing))
        for stream, confirmed in [(stream, stream.confirmation()) for stream in self.streams]:
            _wait(stream, confirmed, deadline)


def _wait(stream: Stream, done: Callable[[], bool], deadline: Deadline) -> None:
    def why() -> str:
        return f"{stream.shard} has yet to confirm {stream.unconfirmed:,} updates"

    stream.wait(done, deadline, why, "priority updates")


def _deliver(answers: _Answers, index: int, response: pb.SampleResponse | None) -> None:
    answers.put((index, response))
