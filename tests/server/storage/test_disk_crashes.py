"""A disk table holds what one in memory would, wherever it stops and wherever it is moved."""

import asyncio
import shutil

import pytest

from replay_server import Table
from replay_server.core import file_limits
from replay_server.core.records import Code
from replay_server.storage import layout
from replay_server.storage.files import read_records
from replay_server.storage.segments import log
from tests.server.core import twin
from tests.server.storage import inline
from tests.server.storage.inline import Traffic, serve
from tests.support import SEED

FORMS = {
    "frames": (twin.LARGE, {}),
    "plain": (twin.LARGE, {"compression": "none"}),
    "varied": (twin.VARIED, twin.settings(twin.VARIED)),
    "mutable": (twin.LARGE, {"mutable": ("action", "extras")}),
}


@pytest.fixture(autouse=True)
def _small_segments(stepwise, monkeypatch):
    """So that segments are deleted, and chunks are moved, every few requests."""
    monkeypatch.setattr(log, "_LONG_JOURNAL", 20_000)
    monkeypatch.setattr(file_limits, "_SMALL_SEGMENT", 3000)
    monkeypatch.setattr(file_limits, "allowed_waste", lambda table: 2000)


def contents(table):
    """Apart from its bytes, which differ from storage to storage."""
    return inline.contents(table) | {"bytes": None}


def codes_in(folder):
    paths = folder.rglob("journal-*")
    records = [record for path in paths for record in read_records(path)]
    return {each.code for each in records if each.buffers and len(each.buffers[0])}


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("episodic", "varied"),
        pytest.param("episodic", "frames", marks=pytest.mark.slow),
        pytest.param("prioritized", "plain", marks=pytest.mark.slow),
        pytest.param("uniform", "mutable", marks=pytest.mark.slow),
    ],
)
def test_a_crash_at_any_moment_loses_nothing(tmp_path, kind, form):
    width, settings = FORMS[form]
    in_memory = Table("t", kind, 40, **settings)
    on_disk = Table("t", kind, 40, storage="disk", **settings)
    traffic, live, copy, seen = Traffic(width, 1), tmp_path / "live", tmp_path / "copy", set()

    async def run(storages):
        async with serve(on_disk, live) as running:
            for number in range(33):
                await traffic.act(running)
                await asyncio.sleep(0.001)
                if number % 16:
                    continue
                shutil.copytree(live, copy)
                seen.update(codes_in(copy))
                expected, size = contents(running.table), running.table.stored_bytes
                for table in storages:
                    async with serve(table, copy) as restored:
                        assert contents(restored.table) == expected
                        assert table is in_memory or restored.table.stored_bytes == size
                shutil.rmtree(copy)

    asyncio.run(run([on_disk]))
    asyncio.run(run([in_memory, on_disk, on_disk]))
    assert seen >= {Code.FILED_INSERT, Code.SEGMENTS, Code.MOVED}


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("prioritized", "plain"),
        pytest.param("uniform", "varied", marks=pytest.mark.slow),
        pytest.param("episodic", "mutable", marks=pytest.mark.slow),
    ],
)
def test_it_holds_what_a_table_in_memory_does(tmp_path, kind, form):
    width, settings = FORMS[form]

    async def run(storage):
        traffic, held = Traffic(width, SEED), []
        async with serve(
            Table("t", kind, 60, storage=storage, **settings), tmp_path / storage
        ) as served:
            for number in range(80):
                await traffic.act(served)
                if number % 8 == 0:
                    held.append(contents(served.table) | {"keys": None, "newest": None})
        return held

    assert asyncio.run(run("disk")) == asyncio.run(run("memory"))


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["auto", "none"])
def test_a_field_can_become_mutable_and_filed_again(tmp_path, compression):
    def table(*mutable):
        return Table("t", capacity=40, storage="disk", compression=compression, mutable=mutable)

    async def run():
        async with serve(table(), tmp_path) as served:
            traffic = Traffic(twin.LARGE, SEED)
            for _ in range(40):
                await traffic.act(served)
            expected = contents(served.table)
        for each in table("obs", "extras"), table("obs", "extras"), table(), table():
            async with serve(each, tmp_path) as served:
                assert contents(served.table) == expected
                assert bool(served.table.store.filed_bytes) != bool(each.mutable)

    asyncio.run(run())


def test_a_power_cut_drops_only_the_inserts_whose_chunks_it_took(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(file_limits, "_SMALL_SEGMENT", 1 << 30)
    monkeypatch.setattr(file_limits, "allowed_waste", lambda table: 1 << 30)
    monkeypatch.setattr(log, "_LONG_JOURNAL", 1 << 30)
    table, live, copy = Table("t", storage="disk"), tmp_path / "live", tmp_path / "copy"

    async def run():
        traffic = Traffic(twin.LARGE, 0)
        async with serve(table, live) as served:
            served.declare(traffic.schema)
            for number in range(9):
                await inline.insert(served, 1, traffic.request(1, served.spec))
                if number == 2:
                    await served.changes.sync()
                if number == 5:
                    expected, kept = contents(served.table), served.table.segments.sizes[1]
            shutil.copytree(live, copy)
        [segment] = copy.rglob(layout.segment_name(1))
        data = segment.read_bytes()
        segment.write_bytes(data[:kept].ljust(len(data), b"\0"))  # the length reached the disk
        for _ in range(2):
            async with serve(table, copy) as served:
                assert contents(served.table) == expected

    asyncio.run(run())
    assert caplog.text.count("torn record") == 1
