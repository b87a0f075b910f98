"""A learner's streams for one table. Updates and draws share them, and so keep their order."""

import functools
import itertools
import operator
import queue
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay_client.drawing.asking import Asking
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.link import TableLink
from replay_client.session.session import Session
from replay_client.session.shard import log
from replay_client.session.stream import Request, Stream, refusal_error
from replay_common import limits
from replay_common.arrays import Array, Rows
from replay_common.drawn import Drawn
from replay_common.schema import Schema
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.drawn import read_drawn
from replay_common.wire.framing import Frame
from replay_common.wire.inserts import write_updates

_REQUEST_BYTES = 2 * limits.MIB  # of updates
_UPDATE_LINGER = 0.04  # seconds that updates wait for a draw to go with
_NOTHING = Frame.of()
_BYTES_OF = operator.attrgetter("nbytes")


class Response(NamedTuple):
    message: pb.SampleResponse
    attachments: tuple[Rows, ...]

    def drawn(self) -> Drawn | None:
        has_drawn = self.message.HasField("drawn")
        return read_drawn(self.message.drawn, self.attachments) if has_drawn else None


Responses = dict[int, Response]  # by shard
_Update = tuple[Array, dict[int | None, Array]]  # keys, and values as `write_updates` takes them
_Answers = queue.SimpleQueue[tuple[int, Response | None]]  # with the shard's index


class SampleLink(TableLink):
    def __init__(self, session: Session, cluster: Cluster, table: str, seed: int | None) -> None:
        super().__init__(session, cluster, table)
        self.rng = np.random.default_rng(None if seed is None else [seed, *table.encode()])
        self.has_been_ready = False  # a mixture has seen that the table can be drawn from
        self._schema, self._spec_of_schema = Schema({}), self.spec
        self._waiting_bytes, self._updates_since = 0, 0.0  # these only tell when to send
        self._warned: set[str] = set()
        opening = pb.SampleRequest(open=pb.SampleRequest.Open(table=table))
        self.streams = [
            Stream(cluster, shard, "Sample", opening, self._refused) for shard in cluster.shards
        ]

    def _refused(self, refusal: pb.Refusal) -> None:
        self.session.report(refusal_error(refusal, "an update was refused: "))

    def schema(self, deadline: Deadline) -> Schema:
        """The last that was seen. It is false until the table's first insert."""
        # A stream that opens brings a new spec, and its shard may have restarted with other fields.
        if not self._schema or self._spec_of_schema is not self.spec:
            self.note_schema(self.cluster.schema(self.table, deadline) or self._schema)
        return self._schema

    def note_schema(self, schema: Schema) -> None:
        self._schema, self._spec_of_schema = schema, self.spec

    def update(self, keys: Array, values: dict[int | None, Array]) -> None:
        """The updates go with the next draw, or by themselves if none comes soon."""
        for piece in _pieces(keys, values):
            for stream in self.streams:
                if not stream.has_room():
                    _wait(stream, stream.has_room, self.session.deadline())
            self._unsent.append(piece)
            if self._closed:
                self._refuse_if_late(piece)
            if not self._waiting_bytes:
                self._updates_since = time.monotonic()
                self._worker.wake()
            self._waiting_bytes += _size(*piece)
            if self._waiting_bytes >= _REQUEST_BYTES:
                self._worker.run(lambda: self._send({}, None))

    def ask(self, draws: dict[int, bytes], deadline: Deadline) -> Asking[Responses]:
        """A shard that goes down meanwhile is left out."""
        self.check_exists()
        answers: _Answers = queue.SimpleQueue()
        self._worker.start(lambda: self._send(draws, answers))
        yield
        responses, due = {}, set(draws)
        while due:
            try:
                index, answer = answers.get(timeout=deadline.interval)
            except queue.Empty:
                self.check_exists()
                shard = self.cluster.shards[min(due)]
                deadline.check(deadline.reason or f"no answer yet from {shard}", answer_due=True)
                due = {index for index in due if self.cluster.shards[index].up}
                continue
            due.discard(index)
            if answer is not None:
                responses[index] = answer
            elif fault := self.streams[index].fault:
                raise fault
        for response, _ in responses.values():
            if response.HasField("refusal"):
                raise refusal_error(response.refusal)
            self._warn(response.warning)
        return responses

    def _confirmed(self, response: pb.SampleResponse) -> None:
        if response.HasField("refusal"):
            self._refused(response.refusal)
        self._warn(response.warning)

    def _warn(self, warning: str) -> None:
        if warning and warning not in self._warned:
            self._warned.add(warning)
            log.warning("%s", warning)

    def _send(
        self, draws: dict[int, bytes], answers: _Answers | None, closing: bool = False
    ) -> None:
        self._waiting_bytes = 0
        updates: dict[int, list[Request]] = {}
        for update in _merged(self._take_unsent(closing)):
            for index, part in enumerate(_by_shard(*update, len(self.streams))):
                for keys, values in _pieces(*part):
                    message = pb.SampleRequest()
                    write_updates(message.updates, keys, values)
                    payload = Frame.of(message.SerializeToString())
                    request = Request(payload, payload, len(keys), self._confirmed)
                    updates.setdefault(index, []).append(request)
        for index in updates.keys() | draws.keys():
            *earlier, last = updates.get(index) or [Request(_NOTHING, _NOTHING, 0)]
            if answers is not None and index in draws:
                # Messages that are joined end to end parse as one.
                last.payload = Frame.of(*last.payload.buffers, draws[index])
                last.answer = functools.partial(_deliver, answers, index)
            for request in (*earlier, last):
                self.streams[index].send(request)

    def tick(self) -> bool:
        if time.monotonic() - self._updates_since > _UPDATE_LINGER:
            self._send({}, None)
        return bool(self._unsent) and not self._closed

    def flush(self, deadline: Deadline, closing: bool) -> None:
        self._worker.run(lambda: self._send({}, None, closing))
        for stream, confirmed in [(stream, stream.confirmation()) for stream in self.streams]:
            _wait(stream, confirmed, deadline)


def _size(keys: Array, values: dict[int | None, Array]) -> int:
    return keys.nbytes + sum(map(_BYTES_OF, values.values()))


def _part(keys: Array, values: dict[int | None, Array], rows: slice | Array) -> _Update:
    return keys[rows], {number: each[rows] for number, each in values.items()}


def _pieces(keys: Array, values: dict[int | None, Array]) -> list[_Update]:
    """Each is small enough for one request."""
    if (size := _size(keys, values)) <= _REQUEST_BYTES:
        return [(keys, values)] if size else []
    rows = max(len(keys) * _REQUEST_BYTES // size, 1)
    return [_part(keys, values, slice(n, n + rows)) for n in range(0, len(keys), rows)]


def _by_shard(keys: Array, values: dict[int | None, Array], shards: int) -> list[_Update]:
    if shards == 1:
        return [(keys, values)]
    owners = (keys % shards).astype(np.uint16)  # small enough for a radix sort
    keys, values = _part(keys, values, np.argsort(owners, kind="stable"))
    bounds = [0, *np.cumsum(np.bincount(owners)).tolist()]
    return [_part(keys, values, slice(*each)) for each in itertools.pairwise(bounds)]


def _merged(updates: list[_Update]) -> list[_Update]:
    """Consecutive updates of the same fields become one."""
    if len(updates) < 2:
        return updates
    merged = []
    for _, alike in itertools.groupby(updates, lambda each: each[1].keys()):
        keys, values = zip(*alike, strict=True)
        columns = {n: np.concatenate([each[n] for each in values]) for n in values[0]}
        merged.append((np.concatenate(keys), columns))
    return merged


def _wait(stream: Stream, done: Callable[[], bool], deadline: Deadline) -> None:
    def why() -> str:
        return f"{stream.shard} has yet to confirm {stream.unconfirmed:,} updates"

    stream.wait(done, deadline, why, "updates")


def _deliver(
    answers: _Answers, index: int, message: pb.SampleResponse | None, *attachments: Rows
) -> None:
    answers.put((index, None if message is None else Response(message, attachments)))
