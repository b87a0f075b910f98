"""Gives a queue's handlers requests that are changed as some bytes say. Fuzzers share this."""

import asyncio
import functools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from google.protobuf.message import DecodeError

from replay_client import ReplayError
from replay_common.leases import Ack, Take
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import serialized
from replay_common.wire.queues import write_ack, write_groups
from replay_common.wire.schemas import write_schema
from tests.server.queue.damaged import drain
from tests.server.queue.rows import FIRST_FIELDS, LATER_FIELDS, columns_of, places, queue_table, row
from tests.server.rpc.mutated import Stream, mutated
from tests.server.storage.inline import handlers_of, serve_queue, serve_tables

ACTIONS = ["declare", "insert", "take", "add", "replace", "end"]
TABLE = queue_table()


def _groups(names):
    return columns_of([[row(names, 1), row(names, 2)], [row(names, 3)]])


def _sound_request(action, keys):
    request = pb.QueueRequest(open={"table": "t", "writer": 1}, renew=[1])
    if action == "declare":
        request.declare.stage = "score"
        request.declare.proposal.CopyFrom(write_schema(_groups(LATER_FIELDS).schema))
    elif action == "insert":
        request.insert.sequence = 1
        framed = write_groups(request.insert.GROUPS_FIELD_NUMBER, _groups(FIRST_FIELDS))
        request.insert.MergeFromString(b"".join(framed.buffers))
    elif action == "take":
        take = request.Take(lease=2, stage="generate", groups=2, fields=["text"], timeout=1)
        request.take.CopyFrom(take)
    elif action == "end":
        request.end.SetInParent()
    else:
        data = _groups(["reward"] if action == "add" else LATER_FIELDS)
        ack = Ack(1, keys, data, action == "replace", 3, np.array([True, False]))
        return request.FromString(serialized(request, write_ack(request.ACK_FIELD_NUMBER, ack)))
    return request


def check_mutation(data):
    if len(data) >= 2:
        check_call(ACTIONS[data[0] % len(ACTIONS)], functools.partial(mutated, data[1:]))


def check_call(action, change):
    """Sends `change([a sound request])`, and returns the reason of any refusal.

    Only a refusal may come of it. A restart must bring back what it did, and that must drain.
    """
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        return asyncio.run(_check(action, change, Path(folder)))


async def _check(action, change, folder):
    async with serve_tables(TABLE, folder) as tables:
        served, handlers, reason = tables.served["t"], handlers_of(tables), None
        for _ in range(2):
            assert await served.insert(0, _groups(FIRST_FIELDS), 9, 0) is None
        keys = (await served.take(1, Take(0, 2, 2), 0)).keys
        stream = Stream(change([_sound_request(action, keys)]))
        call = asyncio.create_task(handlers.queue(stream))
        for _ in range(10):  # it may have become a request that rightly waits
            await asyncio.sleep(0)
        if call.cancel():
            await asyncio.wait([call])
            reason = "it waits"
        elif error := call.exception():
            assert isinstance(error, ReplayError | DecodeError), repr(error)
            reason = str(error)
        for response in map(pb.QueueResponse.FromString, stream.responses):
            if response.HasField("refusal"):
                assert response.refusal.code != pb.Refusal.INTERNAL, response.refusal.reason
                reason = response.refusal.reason
        held = places(served.queue)
    async with serve_queue(TABLE, folder) as served:
        assert places(served.queue) == held
        await drain(served)
    return reason
