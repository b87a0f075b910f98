"""Collects all that an actor writes to one table, and seals it into requests."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np

from replay_client.cluster.cluster import Cluster
from replay_client.cluster.patience import Patience
from replay_client.cluster.session import Session
from replay_client.cluster.stream import Stream, refusal_error
from replay_client.data.arrays import Array, joined_rows
from replay_client.data.chunks import rows_per_chunk
from replay_client.data.packer import Packer, packer
from replay_client.data.schema import Schema
from replay_client.data.spec import TableSpec
from replay_client.data.steps import LatePriorities, Steps
from replay_client.errors import InvalidInputError, ReplayError
from replay_client.limits import MIB
from replay_client.wire import replay_pb2 as pb
from replay_client.wire.schemas import read_schema, write_schema
from replay_client.writing.lanes import Lanes

_REQUEST_BYTES = MIB
_REQUEST_STEPS = 16_384
_CHUNK_LINGER = 1.5  # seconds


class Source(Protocol):
    """A writer, which stages its own steps. The outbox's lock is held for all of these."""

    _width: int  # how many environments

    def _drain(self) -> Steps | None: ...
    def _awaited(self) -> Array: ...
    def _abandon(self) -> list[int]: ...
    def _idle(self) -> bool: ...


class Outbox:
    """Each step gets a stamp, and shards store steps in the order of their stamps.

    So a table's contents depend on the order of the calls alone, not on when requests were sealed.
    """

    def __init__(self, session: "Session[Outbox]", cluster: Cluster, table: str) -> None:
        self._session, self._cluster, self._table = session, cluster, table
        self.lock = threading.Lock()
        self.schema: Schema | None = None
        self.pack_item: Packer | None = None
        self.streams: list[Stream] = []
        self.attention = False
        self.request_steps = 1
        self._lanes: Lanes | None = None
        self._turn: int | None = None
        self._environments = self._chunk_rows = 0

        self.stamp = self._sealed = 0  # the next step's, and the first unsealed one's
        self.checkpoint_at = 1
        self._staged_since = 0.0
        self.sources: dict[Source, None] = {}
        self.item_rows: list[bytes] = []  # the fields of single items, end to end
        self._parts: list[Steps] = []
        self.priority_stamps: list[int] = []
        self.priority_values: list[float] = []
        self._priority_arrays: list[tuple[Array, Array]] = []
        # Writers with a priority lag, whose last steps may yet get one. Users may just drop them.
        self.lagging: weakref.WeakSet[Source] = weakref.WeakSet()
        self._closed = False

    @property
    def spec(self) -> TableSpec:
        return self._cluster.tables[self._table]

    def attend(self) -> None:
        """Call this, if `attention` is set, before taking any steps."""
        self.attention = False
        try:
            self._session.check()
            if self._lanes is not None:
                self._lanes.wait_for_room(self._session.patience(), by_ratio=True)
        except BaseException:
            self.attention = True
            raise

    def known_schema(self, episodic: bool) -> Schema | None:
        """The table's schema, if any shard has one yet. It must be of this kind."""
        if self.schema is None:
            request = pb.DeclareRequest(table=self.spec.name, take_turn=self._turn is None)
            replies = self._cluster.ask("Declare", request, self._session.patience())
            if self._turn is None:
                self._turn = replies[min(replies)].turn
            for reply in replies.values():
                if reply.HasField("schema"):
                    self._adopt(read_schema(reply.schema))
        if self.schema is not None and self.schema.episodic != episodic:
            holds, calls = "plain items", "insert or insert_batch"
            if self.schema.episodic:
                holds, calls = "episodes", "a writer or insert_episode"
            raise InvalidInputError(
                f"table {self.spec.name!r} holds {holds}, as its first insert decided: use {calls}"
            )
        return self.schema

    def settle_schema(self, episodic: bool, propose: Callable[[], Schema]) -> Schema:
        """The table's schema. If it has none, `propose` checks the first value and gives one."""
        while (schema := self.known_schema(episodic)) is None:
            proposal = propose()
            self.spec.check_schema(proposal)
            request = pb.DeclareRequest(table=self.spec.name, proposal=write_schema(proposal))
            decider = self._cluster.shards[:1]
            replies = self._cluster.ask("Declare", request, self._session.patience(), decider)
            self._adopt(read_schema(replies[0].schema))
        return schema

    def _adopt(self, schema: Schema) -> None:
        spec = self.spec
        with self.lock:
            if self.schema is not None:
                return
            chunked = [field for field in schema.fields if spec.chunked(field)]
            self._chunk_rows = max((rows_per_chunk(f.row_bytes) for f in chunked), default=0)
            room = _REQUEST_BYTES * (4 if chunked else 1)
            steps = min(room / max(schema.row_bytes, 1), _REQUEST_STEPS)
            if spec.samples_per_insert:  # a shard lets a whole request in, however large
                steps = min(steps, spec.tolerance / spec.samples_per_insert / 2)
            self.request_steps = max(int(steps), 1)
            self._lanes = Lanes(self._cluster, spec.name, schema, self._turn or 0, self._refused)
            self.streams = self._lanes.streams
            if not schema.episodic:
                self.pack_item = packer(schema.parts["item"])
            self.schema = schema  # last, since other threads read it without the lock

    def _refused(self, refusal: pb.Refusal) -> None:
        prefix = f"{refusal.steps:,} steps written earlier were not stored: "
        self._session.report(refusal_error(refusal, prefix))

    def new_environments(self, count: int) -> int:
        """The first of `count` numbers that no other writer here has."""
        with self.lock:
            first = self._environments if self._environments + count <= 2**32 else 0
            self._environments = first + count
            return first

    def magnitude(self, priority: object) -> float:
        if type(priority) is float and abs(priority) <= self.spec.max_priority:
            return abs(priority)
        return float(self.spec.magnitudes(priority, None, "step")[0])

    def add(self, steps: Steps, priorities: Array | None, *, more: bool) -> None:
        """Stages steps that nobody else holds. With `more` to follow, they go at once."""
        with self.lock:
            self._gather_items()
            steps.stamps = np.arange(self.stamp, self.stamp + steps.count)
            self._parts.append(steps)
            if priorities is not None:
                self.prioritize(steps.stamps, priorities)
            self.stamp += steps.count
            if more:
                self.seal()
            elif self.stamp >= self.checkpoint_at:
                self.checkpoint()
        if more and self._lanes is not None:
            # Not by the ratio: the caller may be the thread that has to draw.
            self._lanes.wait_for_room(self._session.patience(), by_ratio=False)

    # The caller holds the lock for the next four.

    def prioritize(self, stamps: Array, priorities: Array) -> None:
        self._priority_arrays.append((stamps, priorities))

    def checkpoint(self) -> None:
        """Call this once `stamp` reaches `checkpoint_at`: at a first step, and when full."""
        if self._closed or self.stamp >= self._sealed + self.request_steps:
            self.seal()
        else:
            self.checkpoint_at = self._sealed + self.request_steps
            self._staged_since = time.monotonic()
            self._session.wake()

    def seal(self, cut: list[int] | None = None) -> None:
        if self._lanes is None or (self.stamp == self._sealed and not cut):
            return
        if self._closed:  # by another thread, while this call was under way
            raise ReplayError("the client was closed")
        self._gather_items()
        parts = self._parts + [steps for source in self.sources if (steps := source._drain())]
        steps = Steps.concatenate(parts) if parts else None
        late = self._attach_priorities(steps) if self.spec.kind == "prioritized" else None
        self._parts, self._priority_arrays = [], []
        self.priority_stamps, self.priority_values = [], []
        self.sources = {source: None for source in self.sources if not source._idle()}
        self._sealed, self.checkpoint_at = self.stamp, self.stamp + 1
        self._lanes.send(steps, late, cut or [])
        if self._lanes.blocking(by_ratio=True):
            self.attention = True

    def _gather_items(self) -> None:
        if self.item_rows and self.schema is not None:
            fields, rows, self.item_rows = self.schema.fields, self.item_rows, []
            count = len(rows) // len(fields)
            columns = [
                joined_rows(rows[number :: len(fields)], count, field.row_bytes)
                for number, field in enumerate(fields)
            ]
            stamps = np.arange(self.stamp - count, self.stamp)
            self._parts.append(Steps(count, [], columns, stamps=stamps))

    def _attach_priorities(self, steps: Steps | None) -> LatePriorities | None:
        """Gives these steps their priorities. Returns those that are for steps sent before."""
        singles = np.array(self.priority_stamps, np.int64), np.array(self.priority_values)
        stamps, values = map(np.concatenate, zip(singles, *self._priority_arrays, strict=True))
        current = stamps >= self._sealed
        if steps is not None and steps.stamps is not None and current.any():
            by_stamp = np.full(self.stamp - self._sealed, np.nan)
            by_stamp[stamps[current] - self._sealed] = values[current]
            steps.priorities = by_stamp[steps.stamps - self._sealed]
        awaited = [source._awaited() for source in self.lagging]
        if not awaited:
            return None
        return LatePriorities(stamps[~current], values[~current], np.concatenate(awaited))

    def tick(self) -> bool:
        with self.lock:
            if self._closed:
                return False
            staged = self.stamp - self._sealed
            chunk_steps = self._chunk_rows * max(sum(each._width for each in self.sources), 1)
            if 0 < staged < chunk_steps and time.monotonic() < self._staged_since + _CHUNK_LINGER:
                return True
            self.seal()
            return False

    def flush(self, patience: Patience, closing: bool) -> None:
        with self.lock:
            if not self._closed:
                self.seal()
                if closing:
                    self.seal([name for source in self.sources for name in source._abandon()])
                    self._closed, self.checkpoint_at = True, 0
        if self._lanes is not None:
            self._lanes.wait_for_confirmation(patience)
