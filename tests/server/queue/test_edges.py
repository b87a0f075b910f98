"""Moments that random play seldom reaches."""

import asyncio
from unittest import mock

from replay_common.leases import Ack, Take
from replay_server.shard.lapses import Lapses
from replay_server.storage.change_log import DiskError
from tests.server.queue.rows import FIRST_FIELDS, columns_of, queue_table, row
from tests.server.storage.inline import serve_queue


def test_a_restored_lease_delays_no_other_lapse():
    now, lapsed = [0.0], []

    async def run():
        lapses = Lapses(2.5, [1], lapsed.extend, lambda: now[0])
        while now[0] < 4.5:  # the last moment of the restored lease
            now[0] += 0.25
            lapses.check()
            if now[0] == 1.75:
                lapses.heard([2])

    asyncio.run(run())
    assert lapsed == [2]


def test_a_resent_insert_that_was_partly_refused_counts_only_the_refused_rows():
    def groups(count):
        return columns_of([[row(FIRST_FIELDS, 1)]] * count)

    async def run():
        async with serve_queue(queue_table(capacity=3)) as served:
            inserting = asyncio.create_task(served.insert(0, groups(5), 1, 1))
            keys = (await served.take(1, Take(0, 3, 3), None)).keys
            await served.ack(Ack(1, keys, keep=keys != keys), 2)
            with mock.patch.object(served.changes, "append", side_effect=DiskError("full")):
                assert (await inserting)[1] == 2
            assert await served.insert(0, groups(1), 1, 6) is None
            assert (await served.insert(0, groups(5), 1, 1))[1] == 2  # that answer was lost
            assert served.queue.counters.inserted == 4

    asyncio.run(run())
