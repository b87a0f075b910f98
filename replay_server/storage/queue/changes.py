"""Changes of a queue.

Each record begins with the change's number. A change that a full disk held back can reach the
journal after a snapshot has it already, and the number shows that.
"""

import abc
import struct
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from replay_common.arrays import Array
from replay_common.groups import Groups
from replay_common.leases import Ack
from replay_common.limits import MAX_REQUEST_STEPS
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import frame, serialized
from replay_common.wire.queues import read_ack, read_groups, write_ack, write_groups
from replay_common.wire.schemas import serialized_schema
from replay_server.core.queue.queue import Queue
from replay_server.core.records import NUMBER, Buffers, Code
from replay_server.storage.change_log import Change, stored_schema


def encode_groups(groups: Groups) -> bytes:
    """As a request to insert them, so that the journal can keep such a request as it came."""
    request = pb.QueueRequest()
    framed = write_groups(request.Insert.GROUPS_FIELD_NUMBER, groups)
    return serialized(request, frame(request.INSERT_FIELD_NUMBER, request.Insert(), framed))


def decode_groups(buffer: memoryview, spec: TableSpec) -> Groups:
    message = pb.QueueRequest.FromString(bytes(buffer)).insert.groups
    _check_sizes(message)
    return read_groups(message, spec, trusted=True)


def _check_sizes(message: pb.Groups) -> None:
    """Before memory is set aside for that many rows."""
    sizes = np.frombuffer(message.sizes.data, "<u8")
    if sizes.max(initial=0) > MAX_REQUEST_STEPS:
        raise ValueError("a group's size is out of range")


class QueueChange(Change[Queue]):
    """A dataclass whose first fields are plain numbers. At most one other is stored."""

    numbers: ClassVar[str]  # their format, for `struct`

    def encode(self, queue: Queue) -> Buffers:
        values = list(vars(self).values())[: len(self.numbers)]
        return [NUMBER.pack(queue.changes), struct.pack(f"<{self.numbers}", *values), *self._rest()]

    @classmethod
    def decode(cls, buffers: Buffers, queue: Queue) -> Self:
        rest = [cls._read_rest(buffer, queue.spec) for buffer in buffers[2:3]]
        try:
            return cls(*struct.unpack(f"<{cls.numbers}", buffers[1]), *rest)
        except TypeError:
            raise ValueError("a record has the wrong number of parts") from None

    def apply(self, queue: Queue) -> None:
        try:
            self._apply(queue)
        finally:  # its number is in the journal either way
            queue.changes += 1

    @abc.abstractmethod
    def _apply(self, queue: Queue) -> None: ...

    def _rest(self) -> Buffers:
        return []

    @staticmethod
    def _read_rest(buffer: memoryview, spec: TableSpec) -> object:
        return None


@dataclass
class SetStageSchema(QueueChange):
    code, numbers = Code.STAGE_SCHEMA, "Q"
    stage: int
    schema: Schema

    def _apply(self, queue: Queue) -> None:
        if not queue.stages[self.stage].schema:
            queue.set_schema(self.stage, self.schema)

    def _rest(self) -> Buffers:
        return [serialized_schema(self.schema)]

    @staticmethod
    def _read_rest(buffer: memoryview, spec: TableSpec) -> Schema:
        return stored_schema(buffer)


@dataclass
class Enqueue(QueueChange):
    code, numbers = Code.ENQUEUE, "QqQQd"
    stage: int
    first_key: int
    sender: int
    sequence: int
    time: float
    groups: Groups
    request: bytes = b""  # if one came with just these groups, which saves encoding them again

    def _apply(self, queue: Queue) -> None:
        if self.first_key < queue.next_key:  # only a salvage reads a record twice
            raise LookupError("groups are inserted twice")
        queue.insert(self.stage, self.groups, self.first_key, self.time)
        queue.senders.applied(self.sender, self.sequence, len(self.groups))

    def _rest(self) -> Buffers:
        return [self.request or encode_groups(self.groups)]

    _read_rest = staticmethod(decode_groups)


@dataclass
class Grant(QueueChange):
    code, numbers = Code.LEASE, "QQd"
    lease: int
    stage: int
    time: float
    keys: Array

    def _apply(self, queue: Queue) -> None:
        queue.lease(self.lease, self.stage, self.keys, self.time)

    def _rest(self) -> Buffers:
        return [self.keys]

    @staticmethod
    def _read_rest(buffer: memoryview, spec: TableSpec) -> Array:
        if not len(buffer):
            raise ValueError("a lease has no groups")
        return np.frombuffer(buffer, "<i8")


@dataclass
class Acknowledge(QueueChange):
    code, numbers = Code.ACK, "Qd"
    sender: int
    time: float
    ack: Ack

    def _apply(self, queue: Queue) -> None:
        queue.ack(self.ack, self.sender, self.time)

    def _rest(self) -> Buffers:
        request = pb.QueueRequest()
        return [serialized(request, write_ack(request.ACK_FIELD_NUMBER, self.ack))]

    @staticmethod
    def _read_rest(buffer: memoryview, spec: TableSpec) -> Ack:
        message = pb.QueueRequest.FromString(bytes(buffer)).ack
        _check_sizes(message.data)
        return read_ack(message, spec, trusted=True)


@dataclass
class Release(QueueChange):
    code, numbers = Code.RELEASE, "Q"
    lease: int

    def _apply(self, queue: Queue) -> None:
        queue.release(self.lease)


@dataclass
class DropBelow(QueueChange):
    code, numbers = Code.DROP, "Qq"
    stage: int
    version: int

    def _apply(self, queue: Queue) -> None:
        queue.drop_below(self.stage, self.version)


@dataclass
class EndInput(QueueChange):
    code, numbers = Code.END_INPUT, ""

    def _apply(self, queue: Queue) -> None:
        queue.ended = True


@dataclass
class ClearQueue(QueueChange):
    code, numbers = Code.CLEAR_QUEUE, "Q"
    epoch: int

    def _apply(self, queue: Queue) -> None:
        queue.clear(self.epoch)


@dataclass
class DeleteGroups(QueueChange):
    code, numbers = Code.DELETE_GROUPS, ""
    keys: Array

    def _apply(self, queue: Queue) -> None:
        queue.delete(self.keys)

    def _rest(self) -> Buffers:
        return [self.keys]

    @staticmethod
    def _read_rest(buffer: memoryview, spec: TableSpec) -> Array:
        return np.frombuffer(buffer, "<i8")


CHANGES = {change.code: change for change in QueueChange.__subclasses__()}
