"""Where an actor's calls for one table leave their records, and wait if there are too many."""

import functools
import threading
import time
import weakref

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.session import Session
from replay_client.session.stream import Stream, refusal_error
from replay_client.writing.declaration import Declaration
from replay_client.writing.lanes import Lanes
from replay_client.writing.pieces import chunk_rows, request_steps
from replay_client.writing.records import CLOSE, EVENT, Apply, Record, Source
from replay_client.writing.sealer import Loose, Sealer
from replay_common import limits
from replay_common.errors import ReplayError
from replay_common.fields import Copier
from replay_common.priorities import checked_priorities
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import Steps
from replay_common.wire import replay_pb2 as pb

_CHUNK_LINGER = 1.5  # seconds that steps wait for enough others to compress well


class Outbox:
    def __init__(self, session: "Session[Outbox]", cluster: Cluster, table: str) -> None:
        self._session, self._sender, self._cluster = session, session.sender, cluster
        self._table = table
        self.schema: Schema | None = None
        self.pack_item: Copier | None = None
        self.streams: list[Stream] = []
        self.attention = self._closed = False
        self.request_steps = 1
        self.declaration = Declaration(
            cluster,
            table,
            session.deadline,
            lambda schema, turn: self._sender.run(lambda: self._open(schema, turn)),
        )
        self._records: list[Record] = []
        # These only tell when to seal, so an interrupt that leaves them wrong loses nothing.
        self._staged, self._checkpoint_at, self._staged_since = 0, 0, 0.0
        self._writers_lock = threading.Lock()
        self._environments = 0
        self._widths: dict[Source, int] = {}  # of the writers that have begun and not closed
        self._lagging: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    @property
    def spec(self) -> TableSpec:
        return self._cluster.tables[self._table]

    def alert(self) -> None:
        self.attention = True

    def attend(self) -> None:
        """Call this, if `attention` is set, before taking any steps."""
        try:
            self.attention = False
            self._session.check()
            if self.schema is not None:
                self._lanes.wait_for_room(self._session.deadline(), by_ratio=True)
        except BaseException:
            self.attention = True
            raise

    def _open(self, schema: Schema, turn: int) -> None:
        if self.schema is not None:  # another thread was quicker
            return
        if self._closed:
            raise ReplayError("the client was closed")
        self._chunk_rows = chunk_rows(schema, self.spec)
        self.request_steps = request_steps(schema, self.spec)
        self._lanes = Lanes(self._cluster, self._table, schema, turn, self._refused)
        self.streams = self._lanes.streams
        self._loose = Loose(schema)
        self.items_id = id(self._loose)
        self._sealer = Sealer(self._lanes, self._loose, self.spec.traits.prioritized)
        if not schema.episodic:
            self.pack_item = schema.parts["item"].copier()
        self.schema = schema  # last, since callers take it to mean that all else is there

    def _refused(self, refusal: pb.Refusal) -> None:
        lost = f"{refusal.steps:,} steps written earlier were not stored: " if refusal.steps else ""
        self._session.report(refusal_error(refusal, lost))

    def new_environments(self, count: int) -> int:
        """The first of `count` numbers that no other writer here has."""
        with self._writers_lock:
            first = self._environments if self._environments + count <= 2**32 else 0
            self._environments = first + count
            return first

    def reserve_lag(self, writer: object, steps: int) -> None:
        """One request lists the steps that await a priority, for all the writers together."""
        with self._writers_lock:
            what = "priority_lag times num_envs, over this actor's writers for the table"
            limits.within(what, steps + sum(self._lagging.values()), limits.MAX_AWAITED_STEPS)
            self._lagging[writer] = steps

    def magnitude(self, priority: object) -> float:
        if type(priority) is float and abs(priority) <= self.spec.max_priority:
            return abs(priority)
        return float(checked_priorities(priority, None, "step", self.spec.max_priority)[0])

    def commit(self, record: Record, steps: int = 1) -> None:
        self._records.append(record)  # from here on, the call has taken effect
        self._staged += steps
        if self._staged >= self._checkpoint_at or self._closed:
            self._checkpoint(record)

    def commit_event(self, source: Source, apply: Apply, steps: int = 0) -> None:
        self.commit((EVENT, source, steps, apply), steps)

    def commit_steps(self, steps: Steps) -> None:
        """Items, or one run, in memory that nobody else holds."""
        self.commit_event(self._loose, functools.partial(self._loose.add, steps), steps.count)

    def truncate(self, names: list[int]) -> None:
        self._post((EVENT, self._loose, 0, lambda stamp: names))

    def open_source(self, source: Source) -> None:
        self._widths[source] = source.width

    def close_source(self, source: Source) -> None:
        self._widths.pop(source, None)
        self._post((CLOSE, source))

    def _post(self, record: Record) -> None:
        """Neither waits nor raises nor takes a lock, so a finalizer may call it."""
        self._records.append(record)
        self._sender.wake()

    def make_room(self) -> None:
        """Call this between the pieces of one call, since a request has one run of an episode."""
        self._sender.run(self._seal)
        # Not by the ratio: the caller may be the thread that has to draw.
        self._lanes.wait_for_room(self._session.deadline(), by_ratio=False)

    def _checkpoint(self, record: Record) -> None:
        """Comes at the first record after a seal, and when a request is full."""
        if self._closed:  # by another thread, during this call
            if self._sender.run(lambda: any(each is record for each in self._records)):
                raise ReplayError("the client was closed")
        elif self._staged >= self.request_steps:
            self._sender.run(self._seal)
        else:
            self._checkpoint_at, self._staged_since = self.request_steps, time.monotonic()
            self._sender.wake()

    def _seal(self, closing: bool = False) -> None:
        if self._closed:
            return
        self._closed, self._staged, self._checkpoint_at = closing, 0, 0
        if self.schema is not None:
            records = self._records[:]
            del self._records[: len(records)]
            self._sealer.seal(records, closing)
            if self._lanes.blocking(by_ratio=True):
                self.attention = True

    def tick(self) -> bool:
        if self._closed or not self._records:
            self._checkpoint_at = 0
            return False
        too_few = 0 < self._staged < self._chunk_rows * max(sum(self._widths.copy().values()), 1)
        if too_few and time.monotonic() < self._staged_since + _CHUNK_LINGER:
            return True
        self._seal()
        return False

    def flush(self, deadline: Deadline, closing: bool) -> None:
        self._sender.run(lambda: self._seal(closing))
        if self.schema is not None:
            self._lanes.wait_for_confirmation(deadline)
