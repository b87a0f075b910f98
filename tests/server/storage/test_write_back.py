"""Mutable fields, when the settings change and when the disk is full or slow."""

import asyncio
import errno
import os
import shutil

import numpy as np
import pytest

from replay_client import InvalidInputError
from replay_common.nests import infer
from replay_common.schema import Schema
from replay_common.steps import Steps
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.inserts import pack_steps
from replay_server import Table
from replay_server.shard.pages import read_page
from replay_server.storage import compactor
from tests.server.core import twin
from tests.server.storage.inline import Traffic, contents, files, insert, serve, steps_message
from tests.support import KINDS, raises_naming
from tests.support.pace import cases

MUTABLE = ["obs", "action"]


async def play(served, traffic, requests):
    for _ in range(requests):
        await traffic.act(served)
        await asyncio.sleep(0)


async def snapshot(served):
    """Asks for one, and waits until it has replaced the journal."""
    background = served.changes._compactor
    await background._idle.wait()
    old = set(background.directory.glob("journal-*"))
    background._due.set()
    while any(path.exists() for path in old):
        await asyncio.sleep(0)


def newest_steps(table, count):
    page, _ = read_page(table, table.inserted - count, table.inserted)
    return [column.tobytes() for column in page.columns]


@pytest.mark.parametrize("kind", KINDS)
def test_they_outlive_lower_limits(stepwise, tmp_path, kind):
    async def run():
        async with serve(Table("t", kind, 100, mutable=MUTABLE), tmp_path) as served:
            await play(served, Traffic(twin.LARGE, 0), 60)
        whole = served.table
        for limits in [{"capacity": 50}, {"max_bytes": 150_000}, {}]:
            async with serve(Table("t", kind, mutable=MUTABLE, **limits), tmp_path) as served:
                table = served.table
                assert 0 < table.size <= 50 < whole.size
                # Open episodes make no room for themselves until the next insert.
                assert "capacity" in limits or table.bytes - table.intake.bytes <= 150_000
                assert newest_steps(table, table.size) == newest_steps(whole, table.size)

    asyncio.run(run())


@pytest.mark.parametrize(("kind",), cases(KINDS, quick=[("episodic",)]))
def test_a_field_can_become_mutable_and_until_it_is_written_immutable(stepwise, tmp_path, kind):
    async def run():
        traffic, held = Traffic(twin.LARGE, 1), None
        for mutable in [], ["obs", "extras"], [], ["obs", "extras"]:
            async with serve(Table("t", kind, 100, mutable=mutable), tmp_path) as served:
                assert held is None or contents(served.table) | {"bytes": 0} == held
                served.declare(traffic.schema)
                for writer in [1, 2] * 4:
                    await insert(served, writer, traffic.request(writer, served.spec))
                    await asyncio.sleep(0)
                await snapshot(served)
                await insert(served, 1, traffic.request(1, served.spec))
                held = contents(served.table) | {"bytes": 0}

    asyncio.run(run())


@pytest.mark.parametrize("snapshots", [0, 1, 2])
def test_a_written_field_must_stay_mutable(tmp_path, snapshots):
    async def run():
        table = Table("t", mutable=[*MUTABLE, "extras"])
        async with serve(table, tmp_path) as served:
            served.declare((traffic := Traffic(twin.LARGE, 0)).schema)
            await insert(served, 1, traffic.request(1, served.spec))
            [action] = traffic.schema.numbers["action"]
            keys = served.table.keys.of(np.arange(1))
            await served.write_back(keys, {action: np.full((1, 4), 9, np.uint8)})
            held = contents(served.table)["steps"]
        for _ in range(snapshots):  # by a shard that has only read of the write
            async with serve(table, tmp_path) as served:
                await snapshot(served)
        before = files(tmp_path)
        for mutable, salvage in ([], False), (["obs"], False), ([], True):
            with raises_naming(InvalidInputError, "stored", "action", "mutable", "nothing"):
                async with serve(Table("t", mutable=mutable), tmp_path, salvage):
                    pass
            assert files(tmp_path) == before
        async with serve(Table("t", mutable=["action"]), tmp_path) as served:
            assert contents(served.table)["steps"] == held

    asyncio.run(run())


def test_what_a_full_disk_missed_is_saved_once_it_has_room(stepwise, monkeypatch, tmp_path):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async def run():
        table, traffic = Table("t", "prioritized", mutable=MUTABLE), Traffic(twin.LARGE, 0)
        async with serve(table, tmp_path / "live") as served:
            await play(served, traffic, 20)
            before = contents(served.table)
            with monkeypatch.context() as full:
                full.setattr(os, "pwritev", no_room)
                for _ in range(3):
                    await traffic.write_back(served)
                    await asyncio.sleep(0)
                assert "memory only" in served.changes.trouble
            assert contents(served.table)["steps"] != before["steps"]
            while served.changes.trouble:
                await asyncio.sleep(0)
            async with serve(table, shutil.copytree(tmp_path / "live", tmp_path / "copy")) as copy:
                assert contents(copy.table) == contents(served.table)

    monkeypatch.setattr(compactor, "_FIRST_RETRY", 0)
    asyncio.run(run())


async def add_zeros(served, item, count):
    schema = served.declare(Schema({"item": infer(item, "item")}))
    rows = [field.padding(count) for field in schema.fields]
    packed = pack_steps(Steps(count, [], rows), schema, served.spec)
    await insert(served, 1, pb.InsertRequest(steps=steps_message(packed, schema)))
    return served.table.keys.of(np.arange(count))


def test_as_many_fields_as_a_table_can_have_are_written_back_at_once(tmp_path):
    async def run():
        table = Table("t", capacity=5, mutable=["all"])
        async with serve(table, tmp_path) as served:
            keys = await add_zeros(served, {"all": [np.uint8(0)] * 1024}, 1)
            await served.write_back(keys, dict.fromkeys(range(1024), np.ones((1, 1), np.uint8)))
            assert not served.changes.trouble
        async with serve(table, tmp_path) as served:
            assert newest_steps(served.table, 1) == [b"\1"] * 1024

    asyncio.run(run())


def test_writing_back_waits_if_it_outruns_the_snapshots(stepwise, monkeypatch, tmp_path):
    async def run():
        async with serve(Table("t", capacity=100, mutable=["x"]), tmp_path) as served:
            keys, most = await add_zeros(served, {"x": np.zeros(1000, np.uint8)}, 100), 0
            for number in range(30):
                await served.write_back(keys, {0: np.full((100, 1000), number, np.uint8)})
                await asyncio.sleep(0)
                most = max(most, sum(path.stat().st_size for path in tmp_path.rglob("journal-*")))
            assert most < 3 * served.table.bytes

    monkeypatch.setattr(compactor.Compactor, "slack", 0)
    asyncio.run(run())
