"""A queue's files, through crashes, damage, a full disk and changed settings."""

import asyncio
import contextlib
import os
import random
import shutil

import numpy as np
import psutil
import pytest

from replay_client import Actor, InvalidInputError, ReplayError
from replay_common.wire import replay_pb2 as pb
from replay_server import Table
from replay_server.core.queue import group
from replay_server.core.records import Code
from replay_server.storage.files import read_records
from tests.server.queue import damaged
from tests.server.queue.damaged import TABLE, assert_own_rows, lay_out, reopen, sound_files
from tests.server.queue.play import Play
from tests.server.queue.rows import STAGES, contents, queue_table
from tests.server.storage.damaged import assert_refused_as_damaged, forging
from tests.server.storage.inline import files, serve, serve_queue
from tests.support import PATIENCE, SEED, raises_naming
from tests.support.shards import Shards, full_disk


@pytest.fixture(autouse=True)
def unsynced(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)


def test_a_crash_at_any_moment_of_a_snapshot_loses_nothing(monkeypatch, tmp_path):
    play, live, crashes, real = Play(TABLE, SEED), tmp_path / "live", [], asyncio.to_thread

    async def then_a_request_and_a_crash(function, *arguments):
        result = function(*arguments)
        await play.act()
        copy = shutil.copytree(live, tmp_path / str(len(crashes)))
        crashes.append((copy, contents(play.served.queue)))
        return result

    async def run():
        async with serve_queue(TABLE, live, clock=play.clock) as served:
            await play.connect(served)
            for _ in range(50):
                await play.act()
            monkeypatch.setattr(asyncio, "to_thread", then_a_request_and_a_crash)
            await served.changes._compactor.take_snapshot()
            monkeypatch.setattr(asyncio, "to_thread", real)
            await play.hang_up()

    monkeypatch.setattr(group, "_PAGE_GROUPS", 8)
    asyncio.run(run())
    assert any(tmp_path.glob("*/*/*/snapshot.new"))
    for copy, held in crashes:
        assert reopen(copy) == held


def test_a_torn_record_is_dropped_and_the_journal_goes_on(tmp_path):
    def cut_at(length):
        journal, _, synced = lay_out(folder := tmp_path / str(length))
        synced.unlink()
        os.truncate(journal, length)
        return folder

    async def drain(folder):
        async with serve_queue(TABLE, folder) as served:
            await damaged.drain(served)

    rng = random.Random(SEED)
    ends = [record.end for record in read_records(lay_out(tmp_path / "whole")[0])]
    for at in rng.sample(range(1, len(ends)), 4):
        torn = cut_at(rng.randrange(ends[at - 1] + 1, ends[at] - 8))
        assert_own_rows(held := reopen(torn))
        assert held == reopen(cut_at(ends[at - 1]))
        asyncio.run(drain(torn))
        assert reopen(torn)["groups"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("file", [0, 1], ids=["journal", "snapshot"])
def test_a_salvage_gets_past_each_record_and_mixes_no_rows(tmp_path, file):
    for end in [record.end for record in read_records(lay_out(tmp_path / "whole")[file])]:
        path = lay_out(folder := tmp_path / str(end))[file]
        data = bytearray(path.read_bytes())
        data[end - 8] ^= 1
        path.write_bytes(data)
        with pytest.raises(ReplayError) as caught:
            reopen(folder)
        assert_refused_as_damaged(caught.value, path)
        assert_own_rows(held := reopen(folder, salvage=True))
        assert held["groups"]
        assert reopen(folder) == held, "a salvage is needed only once"


@pytest.mark.parametrize("forged", [0, 4], ids=["damaged", "forged"])
def test_any_change_to_a_file_is_refused_or_survived(forged):
    rng = random.Random(f"{SEED} {forged}")
    for _ in range(12):
        damaged.check_mutation(
            bytes([rng.randrange(256) & ~4 | forged]) + rng.randbytes(rng.randint(7, 16))
        )


@pytest.mark.parametrize("code", [Code.ENQUEUE, Code.ACK, Code.GROUPS], ids=lambda code: code.name)
def test_a_stored_size_is_not_believed(tmp_path, code):
    with forging(path := lay_out(tmp_path)[code == Code.GROUPS]) as records:
        for parts in [parts for kind, parts in records if kind == code]:
            message = pb.QueueRequest()
            message.ParseFromString(bytes(parts[2]))
            sizes = (message.ack.data if code == Code.ACK else message.insert.groups).sizes
            sizes.data = (2**50).to_bytes(8, "little") + sizes.data[8:]
            parts[2] = message.SerializeToString()
    with pytest.raises(ReplayError) as caught:
        reopen(tmp_path)
    assert_refused_as_damaged(caught.value, path)
    assert_own_rows(reopen(tmp_path, salvage=True))


def test_other_stages_order_or_kind_are_refused(tmp_path):
    async def opened(how, table):
        async with how(table, tmp_path, salvage=True):
            pass

    lay_out(tmp_path)
    for how, table, facts in [
        (serve_queue, queue_table(order="priority", stages=STAGES[:2]), ["stages", "train"]),
        (serve_queue, queue_table(order="priority", stages=STAGES[::-1]), ["stages"]),
        (serve_queue, queue_table(order="lifo"), ["order", "priority", "lifo"]),
        (serve, Table("t"), ["kind", "queue", "uniform"]),
    ]:
        with raises_naming(InvalidInputError, "was stored with", *facts):
            asyncio.run(opened(how, table))
        assert files(tmp_path) == sound_files()[0]


def test_other_limits_are_taken_and_nothing_is_evicted(tmp_path):
    table, held = (
        queue_table(order="priority", capacity=2, max_started=1, lease=1),
        sound_files()[1],
    )
    now = [0.0]

    async def run():
        async with serve_queue(table, tmp_path, clock=lambda: now[0]) as served:
            assert contents(served.queue) == held
            assert served.queue.size > 2 and served.queue.leases
            for _ in range(25):  # past the grace and the new lease, but not the old one
                now[0] += 0.125
                served.lapses.check()
            assert not served.queue.leases
            await damaged.drain(served)

    lay_out(tmp_path)
    asyncio.run(run())


@pytest.mark.slow
@pytest.mark.parametrize("room_returns", [True, False], ids=["room returns", "killed while full"])
def test_a_full_disk_refuses_inserts_and_acks_and_takes_go_on(tmp_path, room_returns):
    table = Table("t", "queue", stages=["a", "b"])
    with Shards([table], 1, tmp_path) as shards, Actor(shards.addresses) as actor:
        actor.insert_batch("t", {"x": np.arange(6)})
        actor.flush()
        first = actor.take("t", 2, stage="a")
        with contextlib.suppress(psutil.NoSuchProcess), full_disk(shards.pid(0)):
            with raises_naming(ReplayError, "disk", "not stored"):
                actor.insert("t", {"x": 99})
                actor.flush()
            with raises_naming(ReplayError, "disk"):
                first.ack({"y": -first.data["x"]})
            second = actor.take("t", 2, stage="a", timeout=PATIENCE)
            assert second.data["x"].tolist() == [2, 3]
            second.release()
            assert actor.info("t").stages["a"].leased == 2
            if not room_returns:
                shards.kill(0)
        shards.heal()
        first.ack({"y": -first.data["x"]})
        actor.insert("t", {"x": 6})
        actor.flush()
        shards.restart(0)
        rest = actor.take("t", 9, stage="a", timeout=PATIENCE)
        assert rest.data["x"].tolist() == [2, 3, 4, 5, 6]
        assert rest.deliveries.tolist() == [1 + room_returns] * 2 + [1] * 3
        assert actor.take("t", 2, stage="b", timeout=PATIENCE).data["y"].tolist() == [0, -1]
