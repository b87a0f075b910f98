"""The calls on queues, from messages to served queues and back. replay.proto is their contract."""

import itertools
import secrets
import sys
from collections.abc import Iterator

import numpy as np

from replay_common import limits
from replay_common.errors import InvalidInputError
from replay_common.schema import Schema
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame, joined_frames, serialized
from replay_common.wire.queues import (
    read_ack,
    read_groups,
    read_row_schema,
    read_take,
    write_groups,
)
from replay_common.wire.schemas import write_schema
from replay_common.wire.versions import refuse_unknown_fields
from replay_server.core.queue.group import Group, joined, pages
from replay_server.rpc.routing import Context, refusal_for
from replay_server.rpc.streams import introduce
from replay_server.shard.served_queue import ServedQueue


class QueueStream:
    """Answers the requests of one stream. Each action is the method of its name."""

    def __init__(self, served: ServedQueue, sender: int, context: Context) -> None:
        spec, shard = served.spec, served.queue.shard
        if shard not in spec.holders:
            raise InvalidInputError(
                f"queue {spec.name!r} lives on shard {spec.holders[0]}, and this is shard {shard}"
            )
        self._served, self._spec, self._context = served, spec, context
        self._sender = sender or secrets.randbits(63) + 1
        self._raw = b""  # the request that is being answered, as it came

    async def answer(self, request: pb.QueueRequest, raw: bytes) -> Frame:
        response, frames, self._raw = pb.QueueResponse(), [], raw
        if request.HasField("open"):
            introduce(response.spec, self._spec)
        try:
            refuse_unknown_fields(request)
            if request.release:
                self._served.release(request.release)
            if request.renew:
                self._served.renew(request.renew)
                response.not_open.extend(set(request.renew) - self._served.queue.leases.keys())
            if action := request.WhichOneof("action"):
                frames = await getattr(self, f"_{action}")(getattr(request, action), response)
        except Exception as error:
            rows = _rows_in(request.insert.groups)
            response.refusal.CopyFrom(refusal_for(error, self._context, rows))
        self._raw = b""
        return joined_frames(response, frames or ())

    async def _declare(self, message: pb.QueueRequest.Declare, response: pb.QueueResponse) -> None:
        stage, queue = self._spec.stage_number(message.stage or None), self._served.queue
        if message.HasField("proposal"):
            self._served.declare(stage, read_row_schema(message.proposal))
        if schema := queue.stages[stage].schema:
            response.schema.CopyFrom(write_schema(schema))
        response.max_bytes = queue.max_bytes

    async def _insert(self, message: pb.QueueRequest.Insert, response: pb.QueueResponse) -> None:
        stage = self._spec.stage_number(message.stage) if message.stage else 0
        sequence = limits.whole_number("sequence", message.sequence, 0, 2**63)
        groups, queue = read_groups(message.groups, self._spec), self._served.queue
        if failure := await self._served.insert(stage, groups, self._sender, sequence, self._raw):
            response.refusal.CopyFrom(refusal_for(failure[0], self._context, failure[1]))
        by_bytes = (queue.max_bytes - queue.bytes) * groups.rows // int(groups.bytes.sum())
        response.room = max(min(self._spec.capacity - queue.size, by_bytes), 0)

    async def _take(self, message: pb.QueueRequest.Take, response: pb.QueueResponse) -> list[Frame]:
        timeout = None
        if message.HasField("timeout"):
            timeout = limits.real_number("timeout", message.timeout, 0)
        groups = await self._served.take(message.lease, read_take(message, self._spec), timeout)
        return [write_groups(response.GROUPS_FIELD_NUMBER, groups)]

    async def _ack(self, message: pb.QueueRequest.Ack, response: pb.QueueResponse) -> None:
        ack = read_ack(message, self._spec)
        try:
            await self._served.ack(ack, self._sender)
        finally:
            response.counted = self._served.queue.last_acks.get(self._sender) == ack.lease

    async def _end(self, message: pb.QueueRequest.End, response: pb.QueueResponse) -> None:
        await self._served.end_input()


def _rows_in(groups: pb.Groups) -> int:
    """As far as a request that was refused says."""
    data = groups.sizes.data
    return int(np.frombuffer(data, np.int64, len(data) // 8).clip(0, 2**32).sum())


def group_pages(served: ServedQueue, most: int) -> Iterator[bytes]:
    queue, most = served.queue, min(most, sys.maxsize)
    held: list[tuple[Schema, Iterator[Group], list[Group]]]
    held = [(stage.schema, iter(stage.ready), []) for stage in queue.stages]
    for lease in queue.leases.values():
        held[lease.stage][2].extend(lease.groups)
    for name, (schema, ready, leased) in zip(served.spec.stages, held, strict=True):
        in_order = sorted([*itertools.islice(ready, most or None), *leased])[: most or None]
        for page in pages(in_order):
            response = pb.ReadGroupsResponse(stage=name)
            yield serialized(
                response, write_groups(response.GROUPS_FIELD_NUMBER, joined(page, schema))
            )
