"""Where an actor's calls for one table leave their entries, and wait if there are too many."""

import functools
import threading
import time
import weakref

import numpy as np

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.link import TableLink
from replay_client.session.session import Session
from replay_client.session.stream import refusal_error
from replay_client.writing.builder import CLOSE, EVENT, Apply, BulkBuilder, Entry, StepBuilder
from replay_client.writing.dealer import Dealer
from replay_client.writing.declaration import Declaration
from replay_client.writing.request_size import BlobScale, chunk_rows, request_steps
from replay_client.writing.shelf import Shelf
from replay_client.writing.stamper import Stamper
from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import ReplayError
from replay_common.fields import Copier
from replay_common.priorities import checked_priorities
from replay_common.schema import Schema
from replay_common.steps import Steps
from replay_common.wire import replay_pb2 as pb

_CHUNK_LINGER = 1.5  # seconds that steps wait for enough others to compress well
_NAME_BITS = 32  # an episode's name is its environment's number, then a count, of so many bits each


class Outbox(TableLink):
    def __init__(self, session: Session, cluster: Cluster, table: str) -> None:
        super().__init__(session, cluster, table)
        self.schema: Schema | None = None
        self.copy_item: Copier | None = None
        self.request_steps, self.has_shelves = 1, False
        self.scale: BlobScale | None = None  # only if some fields vary in size
        self.declaration = Declaration(
            self, lambda schema, turn: self._worker.run(lambda: self._open(schema, turn))
        )
        # These only tell when to send, so an interrupt that leaves them wrong loses nothing.
        self._unsent_steps, self._unsent_since = 0.0, 0.0
        self._schedule_at = 0  # the number of unsent steps at which `commit` calls `_schedule`
        self._shelves: list[Shelf] = []  # with room for a request. A thread takes one out to use.
        self._writers_lock = threading.Lock()
        self._environments = 0
        self._widths: dict[StepBuilder, int] = {}  # of the writers that have begun and not closed
        self._lagging: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def _check(self) -> None:
        super()._check()
        if self.schema is not None:
            self._dealer.wait_for_room(self.session.deadline(), by_ratio=True)

    def _holds_steps(self) -> bool:
        return bool(self._unsent_steps) or any(stream.unconfirmed for stream in self.streams)

    def _open(self, schema: Schema, turn: int) -> None:
        if self.schema is not None:  # another thread was quicker
            return
        if self._closed:
            raise ReplayError("the client was closed")
        self._chunk_rows = chunk_rows(schema, self.spec)
        self.request_steps = request_steps(schema, self.spec)
        # An unconfirmed request keeps its shelf, so it must not be much smaller than that.
        self.has_shelves = not (schema.episodic or schema.varying or self._chunk_rows)
        if schema.varying:
            self.scale = BlobScale(
                schema,
                self.request_steps,
                self.declaration.max_bytes,
                self.declaration.ask_max_bytes,
            )
        self._dealer = Dealer(self.cluster, self.table, schema, turn, self._refused)
        self.streams = self._dealer.streams
        self._bulk = BulkBuilder(schema)
        self.bulk_id = id(self._bulk)
        self._stamper = Stamper(self._dealer, self._bulk)
        if not schema.episodic:
            self.copy_item = schema.parts["item"].copier()
        self.schema = schema  # last, since callers take it to mean that all else is there

    def _refused(self, refusal: pb.Refusal) -> None:
        lost = f"{refusal.steps:,} steps written earlier were not stored: " if refusal.steps else ""
        self.session.report(refusal_error(refusal, lost))

    def new_episode_names(self, count: int) -> Array:
        """A name for each of `count` new environments. Each names its episodes by counting up."""
        with self._writers_lock:
            first = self._environments if self._environments + count <= 2**_NAME_BITS else 0
            self._environments = first + count
        return np.arange(first, first + count, dtype=np.uint64) << np.uint64(_NAME_BITS)

    def reserve_lag(self, writer: object, steps: int) -> None:
        """The limit is on all writers together, since one request lists all the awaited steps."""
        with self._writers_lock:
            what = "priority_lag times num_envs, over this actor's writers for the table"
            limits.within(what, steps + sum(self._lagging.values()), limits.MAX_AWAITED_STEPS)
            self._lagging[writer] = steps

    def checked_priority(self, priority: object) -> float:
        if type(priority) is float and abs(priority) <= self.spec.max_priority:
            return abs(priority)
        return float(checked_priorities(priority, None, "step", self.spec.max_priority)[0])

    def commit(self, entry: Entry, weight: float = 1) -> None:
        """`weight` is the entry's steps, or what the scale counts them as."""
        self._unsent.append(entry)  # from here on, the call has taken effect
        self._unsent_steps += weight
        if self._unsent_steps >= self._schedule_at or self._closed:
            self._schedule(entry)

    def commit_event(
        self, builder: StepBuilder, apply: Apply, steps: int = 0, weight: float = 0
    ) -> None:
        self.commit((EVENT, builder, steps, apply), weight or steps)

    def commit_steps(self, steps: Steps, blob_bytes: int) -> None:
        """Items, or one run, in memory that nobody else holds."""
        weight = self.scale.as_steps(steps.count, blob_bytes) if self.scale else 0
        self.commit_event(self._bulk, functools.partial(self._bulk.add, steps), steps.count, weight)

    def commit_items(self, items: Steps) -> None:
        """If it `has_shelves`: at most `request_steps`, in the caller's memory."""
        assert self.schema is not None
        try:
            shelf = self._shelves.pop()
        except IndexError:
            shelf = Shelf(self.schema, 2 * self.request_steps)
        add = functools.partial(self._bulk.add_shelved, shelf.put(items))
        if shelf.used < self.request_steps:
            self._shelves.append(shelf)
        self.commit_event(self._bulk, add, items.count)

    def truncate(self, names: list[int]) -> None:
        self._post((EVENT, self._bulk, 0, lambda stamp: names))

    def open_builder(self, builder: StepBuilder) -> None:
        self._widths[builder] = builder.width

    def close_builder(self, builder: StepBuilder) -> None:
        self._widths.pop(builder, None)
        self._post((CLOSE, builder))

    def _post(self, entry: Entry) -> None:
        """Neither waits nor raises nor takes a lock, so a finalizer may call it."""
        self._unsent.append(entry)
        self._worker.wake()

    def make_room(self) -> None:
        """Call this between the pieces of one call, since a request has one run of an episode."""
        self._worker.run(self._send)
        self.check_exists()
        # Not by the ratio: the caller may be the thread that has to draw.
        self._dealer.wait_for_room(self.session.deadline(), by_ratio=False)

    def _schedule(self, entry: Entry) -> None:
        """Runs for the first entry after a send, and when a request is full."""
        if self._closed:
            self._refuse_if_late(entry)
        elif self._unsent_steps >= self.request_steps:
            self._worker.run(self._send)
        else:
            self._schedule_at, self._unsent_since = self.request_steps, time.monotonic()
            self._worker.wake()

    def _send(self, closing: bool = False) -> None:
        if self._closed:
            return
        self._unsent_steps = self._schedule_at = 0
        entries = self._take_unsent(closing)
        if self.schema is not None:
            self._stamper.send(entries, closing)
            if self._dealer.stream_without_room(by_ratio=True):
                self.needs_check = True

    def tick(self) -> bool:
        if self._closed or not self._unsent:
            self._schedule_at = 0
            return False
        full_chunks = self._chunk_rows * max(sum(self._widths.copy().values()), 1)
        may_linger = time.monotonic() < self._unsent_since + _CHUNK_LINGER
        if may_linger and 0 < self._unsent_steps < full_chunks:
            return True
        self._send()
        return False

    def flush(self, deadline: Deadline, closing: bool) -> None:
        self._worker.run(lambda: self._send(closing))
        if self.schema is not None:
            self._dealer.wait_for_confirmation(deadline)
