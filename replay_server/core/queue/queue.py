"""A queue's state, and each way in which it changes. A change that raises has changed nothing."""

import collections
import dataclasses
from dataclasses import dataclass, field

import numpy as np

from replay_common.arrays import Array
from replay_common.errors import InvalidInputError, LeaseLostError
from replay_common.groups import Groups
from replay_common.leases import Ack, check_sizes
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_server.core.queue.fitting import check_fit, fitted, merged_schema
from replay_server.core.queue.group import Group, headers_of, joined, redelivered, split
from replay_server.core.queue.line import Line
from replay_server.core.senders import MAX_SENDERS, Senders


@dataclass
class Stage:
    schema: Schema = field(default_factory=lambda: Schema({}))
    ready: Line = field(default_factory=Line)
    leased: int = 0

    def __len__(self) -> int:
        return len(self.ready) + self.leased


@dataclass
class Lease:
    stage: int
    groups: list[Group]
    taken: float  # in seconds since 1970
    headers: Array = field(init=False)

    def __post_init__(self) -> None:
        self.headers = headers_of(self.groups)

    @property
    def first_arrival(self) -> float:
        return float(self.headers["arrived"].min())


@dataclass
class Counters:
    inserted: int = 0  # rows
    sampled: int = 0  # rows leased at the last stage
    finished: int = 0  # groups, as the rest are
    dropped: int = 0
    redelivered: int = 0
    deleted: int = 0  # rows


class Queue:
    def __init__(self, spec: TableSpec, shard: int, max_bytes: int) -> None:
        self.spec, self.shard, self.max_bytes = spec, shard, max_bytes
        self.stages = [Stage() for _ in spec.stages]
        self.leases: dict[int, Lease] = {}
        self.senders = Senders()  # whose sequences count groups
        self.last_acks: collections.OrderedDict[int, int] = collections.OrderedDict()  # by sender
        self.counters = Counters()
        self.size = self.bytes = 0
        self.next_key = 0
        self.ended = False
        self.changes = 0  # how many have been applied
        self.epoch = spec.id  # it rises when the queue is cleared

    @property
    def started(self) -> int:
        return sum(map(len, self.stages)) - len(self.stages[0].ready)

    def begin_keys(self, entropy: int, time_ns: int) -> None:
        """Keys must rise, since they give the order. The clock passes any that a start has lost.

        In microseconds they stay below 2**53, and so survive JSON and float64.
        """
        self.next_key = max(self.next_key, time_ns // 1000)

    def set_schema(self, stage: int, schema: Schema) -> None:
        self.spec.check_schema(schema)
        self.stages[stage].schema = schema

    def check_schema(self, stage: int, schema: Schema) -> None:
        """Refuses rows that can't join this stage."""
        if fixed := self.stages[stage].schema:
            check_fit(schema, fixed, self.spec.stage_title(stage))
        else:
            self.spec.check_schema(schema)

    # Inserting.

    def room_for(self, groups: Groups) -> int:
        """How many of the first groups fit now."""
        by_rows = groups.edges[1:].searchsorted(self.spec.capacity - self.size, "right")
        by_bytes = np.cumsum(groups.bytes).searchsorted(self.max_bytes - self.bytes, "right")
        return int(min(by_rows, by_bytes))

    def insert(self, stage: int, groups: Groups, first_key: int, time: float) -> None:
        keys = np.arange(first_key, first_key + len(groups))
        self.stages[stage].ready.add(self.take_in(stage, groups, keys, time))
        self.counters.inserted += groups.rows

    def take_in(
        self,
        stage: int,
        groups: Groups,
        keys: Array,
        time: Array | float,
        delivery: Array | int = 1,
    ) -> list[Group]:
        """Counts the groups as held. The caller puts them in a line or a lease."""
        self.check_schema(stage, groups.schema)
        self.stages[stage].schema = schema = self.stages[stage].schema or groups.schema
        if groups.schema is not schema:
            groups = fitted(schema, groups)
        held = split(groups, self.spec.order, keys, time, delivery)
        self.size += groups.rows
        self.bytes += int(groups.bytes.sum())
        self.next_key = max(self.next_key, int(keys.max()) + 1)
        return held

    # Leasing.

    def lease(self, name: int, stage: int, keys: Array, time: float) -> None:
        if name in self.leases:
            raise LookupError("a lease is taken twice")
        groups = self.stages[stage].ready.remove(keys)
        self.hold(name, lease := Lease(stage, groups, time))
        headers = lease.headers
        self.counters.redelivered += int(np.count_nonzero(headers["delivery"] > 1))
        if stage == len(self.stages) - 1:
            self.counters.sampled += int(headers["size"].sum())

    def hold(self, name: int, lease: Lease) -> None:
        self.leases[name] = lease
        self.stages[lease.stage].leased += len(lease.groups)

    def release(self, name: int) -> None:
        lease = self.end_lease(name)
        self.stages[lease.stage].ready.add(redelivered(lease.groups))

    def drop_below(self, stage: int, version: int) -> None:
        groups = self.stages[stage].ready.remove_below(version)
        self._forget(headers_of(groups))
        self.counters.dropped += len(groups)

    # What an admin does.

    def clear(self, epoch: int) -> None:
        self.stages, self.leases = [Stage(each.schema) for each in self.stages], {}
        self.counters, self.size, self.bytes = Counters(), 0, 0
        self.epoch, self.ended = epoch, False

    def delete(self, keys: Array) -> None:
        """A lease with one of these groups is released first, and its others go back in line."""
        for name, lease in list(self.leases.items()):
            if np.isin(lease.headers["key"], keys).any():
                self.release(name)
        before = self.size
        for stage in self.stages:
            self._forget(headers_of(stage.ready.discard(keys)))
        self.counters.deleted += before - self.size

    # Acknowledging.

    def check_ack(self, ack: Ack) -> Schema | None:
        """Raises unless `ack` can be applied. Returns the schema of any rows that it moves on."""
        lease, data = self.leases.get(ack.lease), ack.data
        if lease is None or lease.headers["key"].tolist() != ack.keys.tolist():
            raise LeaseLostError(
                f"this lease on queue {self.spec.name!r} is lost, and the ack changed nothing. "
                f"Either its client was not heard for lease={self.spec.lease:g} s, and its groups "
                f"went back in line; or they were cleared or deleted; or the shard has restarted "
                f"without them"
            )
        if lease.stage == len(self.stages) - 1:
            if data is not None:
                raise self.spec.no_next_stage()
            return None
        schema = self.stages[lease.stage].schema
        if data is not None and ack.replace:
            check_sizes(data.sizes, ack.keep)
            schema = data.schema
        elif data is not None:
            if not np.array_equal(data.sizes, lease.headers["size"]):
                raise InvalidInputError(
                    "sizes must be the lease's own, unless the rows are replaced"
                )
            schema = merged_schema(schema, data.schema)
        if ack.keep is not None and not ack.keep.any():
            return None
        self.check_schema(lease.stage + 1, schema)
        return schema

    def ack(self, ack: Ack, sender: int, time: float) -> None:
        schema, lease = self.check_ack(ack), self.leases[ack.lease]
        kept = len(ack.keys) if ack.keep is None else int(np.count_nonzero(ack.keep))
        if schema is None:
            self.counters.finished += kept
        else:
            groups, keys = self._rows_after(ack, lease, schema), ack.keys
            if ack.keep is not None:
                groups, keys = groups.select(ack.keep), keys[ack.keep]
            moved = self.take_in(lease.stage + 1, groups, keys, time)
            self.stages[lease.stage + 1].ready.add(moved)
        self._forget(self.end_lease(ack.lease).headers)
        self.counters.dropped += len(ack.keys) - kept
        self.last_acks[sender] = ack.lease
        self.last_acks.move_to_end(sender)
        if len(self.last_acks) > MAX_SENDERS:
            self.last_acks.popitem(last=False)

    def _rows_after(self, ack: Ack, lease: Lease, schema: Schema) -> Groups:
        groups = joined(lease.groups, self.stages[lease.stage].schema, () if ack.replace else None)
        if ack.data is not None:
            groups = dataclasses.replace(fitted(schema, groups, ack.data), sizes=ack.data.sizes)
        if ack.version is not None:
            groups.versions = np.full(len(groups), ack.version)
        return groups

    def end_lease(self, name: int) -> Lease:
        lease = self.leases.pop(name)
        self.stages[lease.stage].leased -= len(lease.groups)
        return lease

    def _forget(self, headers: Array) -> None:
        self.size -= int(headers["size"].sum())
        self.bytes -= int(headers["bytes"].sum())
