"""What `queue-2` holds: a queue in format 2, with every kind of record.

It was made by `python -m tests.server.storage.queue_2 FOLDER`. Once released, it never changes.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np

from replay_common.leases import Ack, Take
from tests.server.queue.rows import FIRST_FIELDS, LATER_FIELDS, columns_of, queue_table, row
from tests.server.storage.inline import serve_queue

TABLE = queue_table(order="priority")


def first_rows(number):
    return [row(FIRST_FIELDS, 10 * number + each) for each in range(1 + number % 2)]


def later_rows(number):
    return [row(LATER_FIELDS, 100 + 10 * number + each) for each in range(3)]


async def make(folder):
    async def insert(*numbers):
        groups = columns_of(list(map(first_rows, numbers)))
        groups.versions, groups.priorities = np.array(numbers), 3.5 - np.array(numbers)
        assert await served.insert(0, groups, 7, numbers[0]) is None

    async def take(lease, stage, count, min_version=0):
        return (await served.take(lease, Take(stage, count, count, min_version), 0)).keys

    async with serve_queue(TABLE, folder) as served:
        await insert(1, 2, 3, 4, 5)
        rows = columns_of(list(map(later_rows, (1, 2, 3))))
        await served.ack(Ack(1, await take(1, 0, 3), rows, replace=True), 8)
        await take(2, 0, 1)  # 4 stays leased
        scoring = await take(3, 1, 2)
        await served.changes._compactor.take_snapshot()
        await insert(6, 7)
        added = columns_of([[row(["reward"], 9)] * 3] * 2)
        await served.ack(Ack(3, scoring, added, version=20, keep=np.array([True, False])), 8)
        await take(4, 0, 1, min_version=6)  # which drops 5
        served.release([4])
        await served.end_input()


if __name__ == "__main__":
    asyncio.run(make(Path(sys.argv[1])))
