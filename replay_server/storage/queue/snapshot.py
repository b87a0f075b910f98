"""A snapshot of a queue: all its groups, written anew each time, since they leave in any order."""

import dataclasses
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from pydantic import Field

from replay_server.core.queue.group import Group, headers_of, joined, pages
from replay_server.core.queue.queue import Counters, Lease, Queue
from replay_server.core.records import Buffers, Code, Encoded, decode_tuples, encode_tuples
from replay_server.storage import layout
from replay_server.storage.layout import Count, Settings, State
from replay_server.storage.queue.changes import SetStageSchema, decode_groups, encode_groups
from replay_server.storage.snapshot import SnapshotWriter

_PLACE = struct.Struct("<QQd")  # of some groups: their stage, their lease or 0, and its time


class QueueState(State):
    changes: Count
    next_key: int
    ended: bool
    counters: tuple[Count, ...] = Field(min_length=5, max_length=6)  # as in `Counters`


def fixed_settings(queue: Queue) -> Settings:
    spec = queue.spec
    settings: Settings = {name: getattr(spec, name) for name in ("kind", "compression", "order")}
    return settings | {"stages": list(spec.stages)}


class QueueSnapshot(SnapshotWriter):
    def __init__(self, directory: Path, queue: Queue, generation: int) -> None:
        super().__init__(directory)
        state = QueueState(
            name=queue.spec.name,
            settings=fixed_settings(queue),
            generation=generation,
            epoch=queue.epoch,
            changes=queue.changes,
            next_key=queue.next_key,
            ended=queue.ended,
            counters=dataclasses.astuple(queue.counters),
        )
        self._schemas = [stage.schema for stage in queue.stages]
        senders = queue.senders.sequences.items(), queue.senders.gaps, queue.last_acks.items()
        self._first: list[Encoded] = [
            (Code.STATE, [state.model_dump_json().encode()]),
            *(SetStageSchema(*each).record(queue) for each in enumerate(self._schemas) if each[1]),
            (Code.QUEUE_SENDERS, list(map(encode_tuples, senders))),
        ]
        self._held: list[tuple[int, int, float, Iterable[Group]]] = [
            *((number, 0, 0, iter(stage.ready)) for number, stage in enumerate(queue.stages)),
            *((each.stage, name, each.taken, each.groups) for name, each in queue.leases.items()),
        ]

    async def write(self) -> None:
        await self._write_file(layout.NEW_SNAPSHOT, self._records())

    def _records(self) -> Iterator[Encoded]:
        yield from self._first
        for stage, lease, taken, groups in self._held:
            for page in pages(groups):
                columns = encode_groups(joined(page, self._schemas[stage]))
                arrivals = headers_of(page)["arrived"]
                yield Code.GROUPS, [_PLACE.pack(stage, lease, taken), arrivals, columns]


def load_state(queue: Queue, state: QueueState) -> None:
    queue.changes, queue.next_key, queue.ended = state.changes, state.next_key, state.ended
    queue.counters, queue.epoch = Counters(*state.counters), state.epoch


def load_senders(queue: Queue, buffers: Buffers) -> None:
    queue.senders.sequences.update(decode_tuples(buffers[0], 2))
    queue.senders.gaps += decode_tuples(buffers[1], 3)
    queue.last_acks.update(decode_tuples(buffers[2], 2))


def load_groups(queue: Queue, buffers: Buffers) -> None:
    stage, lease, taken = _PLACE.unpack(buffers[0])
    arrivals, columns = np.frombuffer(buffers[1], "<f8"), decode_groups(buffers[2], queue.spec)
    assert columns.keys is not None and columns.deliveries is not None
    groups = queue.take_in(stage, columns, columns.keys, arrivals, columns.deliveries)
    if not lease:
        queue.stages[stage].ready.add(groups)
    else:  # a large lease takes several records
        earlier = queue.end_lease(lease).groups if lease in queue.leases else []
        queue.hold(lease, Lease(stage, earlier + groups, taken))
