"""A learner's streams for one table. Updates and draws share them, and so keep their order."""

import functools
import itertools
import queue
import threading
import time

import numpy as np

from replay_client.cluster.cluster import Cluster
from replay_client.cluster.patience import Patience
from replay_client.cluster.session import Session
from replay_client.cluster.shard import log
from replay_client.cluster.stream import Request, Stream, refusal_error
from replay_client.data.arrays import Array
from replay_client.data.spec import TableSpec
from replay_client.errors import ReplayError
from replay_client.wire import replay_pb2 as pb
from replay_client.wire.inserts import write_updates

_UPDATES_PER_REQUEST = 1 << 17
_UPDATE_LINGER = 0.04  # seconds


class Exchange:
    def __init__(
        self, session: "Session[Exchange]", cluster: Cluster, table: str, seed: int | None
    ) -> None:
        self.session, self.cluster, self._table = session, cluster, table
        self.rng = np.random.default_rng(None if seed is None else [seed, *table.encode()])
        self.attention = False
        self._lock = threading.Lock()
        self._updates: list[tuple[Array, Array]] = []
        self._waiting_updates, self._updates_since = 0, 0.0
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

    def update(self, keys: Array, priorities: Array) -> None:
        """They ride with the next draw, or go by themselves if none comes soon."""
        for start in range(0, len(keys), _UPDATES_PER_REQUEST):
            for stream in self.streams:
                if stream.full:
                    self._wait(stream, None, self.session.patience())
            piece = slice(start, start + _UPDATES_PER_REQUEST)
            with self._lock:
                if self._closed:  # by another thread, while this call was under way
                    raise ReplayError("the client was closed")
                if not self._updates:
                    self._updates_since = time.monotonic()
                    self.session.wake()
                self._updates.append((keys[piece], priorities[piece]))
                self._waiting_updates += len(keys[piece])
                if self._waiting_updates >= _UPDATES_PER_REQUEST:
                    self._send({}, None)

    def ask(self, draws: dict[int, pb.Draw], patience: Patience) -> dict[int, pb.SampleResponse]:
        """The responses by shard. One that is lost meanwhile is left out."""
        answers: queue.SimpleQueue[tuple[int, pb.SampleResponse | None]] = queue.SimpleQueue()
        with self._lock:
            self._send(draws, answers)
        responses, due = {}, set(draws)
        while due:
            try:
                index, response = answers.get(timeout=patience.tick)
            except queue.Empty:
                shard = self.cluster.shards[min(due)]
                patience.check(patience.reason or f"no answer yet from {shard}", answer_due=True)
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
        self,
        draws: dict[int, pb.Draw],
        answers: "queue.SimpleQueue[tuple[int, pb.SampleResponse | None]] | None",
    ) -> None:
        updates = self._take_updates()
        for index in updates.keys() | draws.keys():
            lasting, count = updates.get(index, (b"", 0))
            request = Request(lasting, lasting, count)
            if answers is not None and index in draws:
                # Messages that are joined end to end parse as one.
                request.payload += pb.SampleRequest(draw=draws[index]).SerializeToString()
                request.answer = functools.partial(_deliver, answers, index)
            self.streams[index].send(request)

    def _take_updates(self) -> dict[int, tuple[bytes, int]]:
        if not self._updates:
            return {}
        keys, priorities = map(np.concatenate, zip(*self._updates, strict=True))
        self._updates, self._waiting_updates = [], 0
        bounds = [0, len(keys)]
        if len(self.streams) > 1:
            owners = (keys % len(self.streams)).astype(np.uint16)  # small enough for a radix sort
            order = np.argsort(owners, kind="stable")
            keys, priorities = keys[order], priorities[order]
            bounds = [0, *np.cumsum(np.bincount(owners)).tolist()]
        requests = {}
        for index, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if start < stop:
                request = pb.SampleRequest()
                write_updates(request.updates, keys[start:stop], priorities[start:stop])
                requests[index] = request.SerializeToString(), stop - start
        return requests

    def tick(self) -> bool:
        with self._lock:
            if time.monotonic() - self._updates_since > _UPDATE_LINGER:
                self._send({}, None)
            return bool(self._updates)

    def flush(self, patience: Patience, closing: bool) -> None:
        with self._lock:
            self._send({}, None)
            self._closed |= closing
        for stream, sent in [(stream, stream.sent) for stream in self.streams]:
            self._wait(stream, sent, patience)

    def _wait(self, stream: Stream, sent: int | None, patience: Patience) -> None:
        """Until the first `sent` requests are confirmed or, without it, there is room."""
        stream.wait(
            lambda: not stream.full if sent is None else stream.confirmed(sent),
            patience,
            lambda: f"{stream.shard} has yet to confirm {stream.unconfirmed:,} updates",
            "priority updates",
        )


def _deliver(
    answers: "queue.SimpleQueue[tuple[int, pb.SampleResponse | None]]",
    index: int,
    response: pb.SampleResponse | None,
) -> None:
    answers.put((index, response))
