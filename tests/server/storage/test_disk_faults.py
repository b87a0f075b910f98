"""A disk that is full, damaged or slow, and a move that is interrupted."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import Actor, Learner, ReplayError, Transitions
from replay_server import Server, Table
from replay_server.config import spec_of
from replay_server.core.table import TableShard
from replay_server.shard.pages import read_page
from replay_server.shard.served_table import DrawRequest
from replay_server.storage.ring.restore import RingRestore
from replay_server.storage.segments.files import SegmentFiles
from replay_server.storage.snapshot import SnapshotWriter
from tests.server.core import twin
from tests.server.core.columns import nested
from tests.server.storage import inline
from tests.server.storage.disk import WIDTH, check_draw, held, noise, segments, write
from tests.server.storage.inline import Traffic, contents, files, serve
from tests.support import PATIENCE, raises_naming
from tests.support.shards import Shards, full_disk

TABLE = Table("t", storage="disk", max_bytes=64 * 10 * WIDTH)  # of ten or so items to a segment


async def start_once(table, data_dir, salvage=False):
    async with serve(table, data_dir, salvage):
        pass


async def reopen(table, data_dir):
    async with serve(table, data_dir) as served:
        return contents(served.table) | {"bytes": None}


def flip(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


@pytest.mark.slow
def test_a_full_disk_refuses_inserts_and_loses_nothing(tmp_path):
    with (
        Shards([TABLE], 1, tmp_path) as shards,
        Actor(shards.addresses) as actor,
        Learner(shards.addresses) as learner,
    ):
        write(actor, 0, 100)
        with full_disk(shards.pid(0)):
            with raises_naming(ReplayError, "can't write table 't'", "max_bytes"):
                write(actor, 100, 150)
            assert check_draw(learner).max() < 100
        write(actor, 150, 200)
        shards.restart(0)
        with Learner(shards.addresses) as later:
            assert held(later) == [*range(100), *range(150, 200)]


@pytest.mark.slow
def test_damage_is_refused_and_a_salvage_deletes_only_its_steps(tmp_path):
    def start(**options):
        return Server([TABLE], data_dir=tmp_path, **options)

    with start() as server, Actor(server.address) as actor, Learner(server.address) as learner:
        write(actor, 0, 100)
        first, second, third = segments(tmp_path)[:3]
        each = first.stat().st_size // WIDTH
        flip(first, 3 * WIDTH + 5)
        with raises_naming(ReplayError, str(first), f"byte {3 * WIDTH}", "--salvage"):
            learner.sample("t", 100, replace=False)
        assert len(learner.sample("t", 100, replace=False, fields=["number"]).keys) == 100
    second.unlink()
    os.truncate(third, third.stat().st_size - 1)
    with raises_naming(ReplayError, str(second), "is missing", "--salvage"):
        asyncio.run(start_once(TABLE, tmp_path))
    asyncio.run(start_once(TABLE, tmp_path, salvage=True))
    with start() as server, Actor(server.address) as actor:
        assert set(range(100)) - set(held(actor)) == {3, *range(each, 2 * each), 3 * each - 1}
        write(actor, 3, 4)
        assert 3 in held(actor)


@pytest.mark.slow
def test_a_salvage_deletes_whole_episodes_and_open_ones_too(tmp_path):
    table = Table("t", "episodic", storage="disk")

    def obs(number):
        return {"number": number, "data": noise(number)}

    with Shards([table], 1, tmp_path) as shards, Actor(shards.addresses) as actor:
        writer = actor.writer("t")
        for first in 0, 100, 200, 300:
            writer.reset(obs(first))
            for number in range(first + 1, first + 5):
                writer.step(0, obs(number), 0.0, number in (4, 104, 204), False)
            actor.flush()
        shards.kill(0, how=signal.SIGTERM)
        [segment] = segments(tmp_path)
        for number in 104, 302:  # one that follows an episode's last step; one in an open episode
            flip(segment, segment.read_bytes().index(noise(number).tobytes()))
        asyncio.run(start_once(table, tmp_path, salvage=True))
        shards.start(0)
        writer.step(0, obs(305), 0.0, True, False)
        actor.flush()
        with Learner(shards.addresses) as learner:
            data = learner.sample("t", 300, view=Transitions()).data["next_obs"]
    assert set(data["number"]) == {1, 2, 3, 4, 201, 202, 203, 204}
    assert (data["data"] == noise(data["number"])).all()


@pytest.mark.slow
def test_a_read_that_hangs_holds_up_no_other_table(tmp_path):
    tables = [Table("t", storage="disk"), Table("other", storage="disk")]
    with (
        ThreadPoolExecutor() as threads,
        Server(tables, data_dir=tmp_path, fsync="always") as server,
        Actor(server.address) as actor,
        Learner(server.address) as learner,
        Learner(server.address) as stuck,
    ):
        write(actor, 0, 500)
        [segment] = segments(tmp_path)
        segment.unlink()
        os.mkfifo(segment)  # opening it waits for a writer
        draw = threads.submit(stuck.sample, "t", 2000)
        while not learner.info("t").sampled:
            assert not draw.done()
        write(actor, 0, 100, "other")
        check_draw(learner, "other")
        assert not draw.done()
        with segment.open("r+b", buffering=0), raises_naming(ReplayError, "can't read table 't'"):
            draw.result(PATIENCE)


def test_steps_that_are_evicted_while_they_are_read_still_come_whole(tmp_path, monkeypatch):
    go_on, read = threading.Event(), SegmentFiles.read_views
    monkeypatch.setattr(
        SegmentFiles, "read_views", lambda *given: go_on.wait(PATIENCE) and read(*given)
    )

    async def run():
        async with serve(Table("t", storage="disk"), tmp_path) as served:
            traffic, table = Traffic(twin.LARGE, 0), served.table
            served.declare(traffic.schema)
            await inline.insert(served, 1, traffic.request(1, served.spec))
            draw = asyncio.create_task(served.draw(DrawRequest(None, 20)))
            while not table.sampled:
                await asyncio.sleep(0)
            table.evict_to(table.inserted)
            served.changes.append_counters()
            while not table.segments.retired:
                await asyncio.sleep(0)
            await asyncio.sleep(0.1)  # in which they would be deleted
            go_on.set()
            obs = nested((await draw).drawn)["obs"]
            while segments(tmp_path):
                await asyncio.sleep(0.001)
            return obs

    obs = asyncio.run(run())
    assert (obs["frame"] == twin.frame(obs["id"], twin.LARGE)).all()


@pytest.mark.parametrize("storages", [("memory", "disk"), ("disk", "memory")], ids="-".join)
def test_a_move_that_is_interrupted_begins_again(stepwise, tmp_path, monkeypatch, storages):
    old, new = (Table("t", "episodic", 60, storage=storage) for storage in storages)

    async def fill():
        async with serve(old, tmp_path) as served:
            traffic = Traffic(twin.LARGE, 0)
            for _ in range(25):
                await traffic.act(served)

    def die(self):
        raise SystemError

    asyncio.run(fill())
    expected, sizes = asyncio.run(reopen(old, tmp_path)), set()
    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(SystemError):
            patch.setattr(SnapshotWriter, "commit", die)
            asyncio.run(reopen(new, tmp_path))
        sizes.add(sum(path.stat().st_size for path in segments(tmp_path)))
    assert len(sizes) == 1, "each attempt has left files"
    assert asyncio.run(reopen(new, tmp_path)) == expected
    assert bool(segments(tmp_path)) == (new.storage == "disk")


def test_a_restore_by_itself_changes_no_file(tmp_path):
    async def fill(storage):
        async with serve(Table("t", storage=storage), tmp_path) as served:
            traffic = Traffic(twin.LARGE, 0)
            served.declare(traffic.schema)
            await inline.insert(served, 1, traffic.request(1, served.spec))
            return read_page(served.table, 0, served.table.inserted)[0]

    def restored():
        spec = spec_of(Table("t", storage="disk"), 1)
        table, before = TableShard(spec, 0, 1 << 30, np.random.default_rng()), files(tmp_path)
        try:
            RingRestore(next(tmp_path.glob("*/table-*")), table, False, lambda *_: None).run()
        finally:
            assert files(tmp_path) == before
        return read_page(table, 0, table.inserted)[0]

    asyncio.run(fill("memory"))
    with raises_naming(ReplayError, "has yet to move"):
        restored()
    steps = asyncio.run(fill("disk"))
    assert all(map(np.array_equal, restored().columns, steps.columns))
