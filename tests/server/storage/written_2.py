"""What `written-2` holds: items in format 2, written back before a snapshot and after it.

It was made by `python -m tests.server.storage.written_2 FOLDER`. Once released, it never changes.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np

from replay_common.nests import infer
from replay_common.schema import Schema
from replay_common.steps import Steps
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.inserts import pack_steps
from replay_server import Table
from tests.server.core.columns import as_columns
from tests.server.storage.inline import insert, serve, steps_message

TABLE = Table("t", mutable=["large", "small"])
SCHEMA = Schema({"item": infer({"large": np.zeros(2048, np.uint8), "small": np.int16(0)}, "item")})


def columns(numbers):
    numbers = np.array(numbers)
    return as_columns(
        SCHEMA, {"item": {"large": numbers[:, None].repeat(2048, 1), "small": numbers}}
    )


async def make(folder):
    async def add(*numbers):
        packed = pack_steps(Steps(len(numbers), [], columns(numbers)), SCHEMA, served.spec)
        await insert(served, 1, pb.InsertRequest(steps=steps_message(packed, SCHEMA)))

    async def write_back(positions, added, fields):
        rows = columns(np.add(positions, added))
        keys = served.table.keys.of(np.array(positions))
        await served.write_back(keys, {number: rows[number] for number in fields})

    async with serve(TABLE, folder) as served:
        served.declare(SCHEMA)
        await add(0, 1, 2, 3)
        await served.changes._compactor.take_snapshot()  # so that the block has the first values
        await write_back([2, 0], 10, [0, 1])
        await served.changes._compactor.take_snapshot()
        await add(4, 5)
        await write_back([1, 4], 20, [1])
        await write_back([5], 20, [0])


if __name__ == "__main__":
    asyncio.run(make(Path(sys.argv[1])))
