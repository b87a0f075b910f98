"""Moments that random play seldom reaches."""

import asyncio

from replay_server.shard.lapses import Lapses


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
