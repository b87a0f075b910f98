"""Wherever a shard stops, in a snapshot or not, its files give back the table as it stood."""

import asyncio
import shutil

import pytest

from replay_client import InvalidInputError
from replay_server import Table
from replay_server.core.records import Code
from replay_server.storage.files import read_records
from replay_server.storage.ring import compactor
from tests.server.core import twin
from tests.server.storage.inline import Traffic, contents, files, serve
from tests.support import KINDS, SEED, raises_naming
from tests.support.pace import cases

OBS = ("obs", "reward")


async def crash_after_every_few_requests(table, width, folder, seed):
    traffic, live, copy, seen = Traffic(width, seed), folder / "live", folder / "copy", set()
    for _ in range(3):  # so that restored tables are written to, and restored again
        async with serve(table, live) as running:
            for number in range(60):
                await traffic.act(running)
                await asyncio.sleep(0)
                if number % 5:
                    continue
                shutil.copytree(live, copy)
                seen |= {path.name for path in copy.rglob("snapshot.new")}
                for block in copy.rglob("rows-*"):
                    seen |= {getattr(record, "code", None) for record in read_records(block)}
                async with serve(table, copy) as restored:
                    assert contents(restored.table) == contents(running.table)
                shutil.rmtree(copy)
    return seen


@pytest.mark.parametrize(
    ("kind", "width"), cases(KINDS, [*twin.WIDTHS, twin.VARIED], quick=twin.EACH_FORM)
)
def test_a_crash_at_any_moment_loses_nothing(stepwise, tmp_path, kind, width):
    capacity = 150 if width == twin.LARGE else 40
    table = Table("t", kind, capacity, **twin.settings(width))
    seen = asyncio.run(crash_after_every_few_requests(table, width, tmp_path, capacity))
    assert seen >= {"snapshot.new", Code.ROWS}


@pytest.mark.parametrize(
    ("kind", "width", "mutable"),
    cases(
        KINDS, twin.WIDTHS, twin.mutable_parts(twin.LARGE), quick=[("episodic", twin.LARGE, OBS)]
    ),
    ids=str,
)
def test_nor_does_it_lose_what_was_written_back(stepwise, tmp_path, kind, width, mutable):
    table = Table("t", kind, 60, mutable=mutable)
    seen = asyncio.run(crash_after_every_few_requests(table, width, tmp_path, SEED))
    assert seen >= {"snapshot.new", Code.ROWS}


@pytest.mark.parametrize(
    ("kind", "width", "mutable"),
    [
        ("uniform", twin.VARIED, ["action"]),
        ("prioritized", twin.LARGE, ["reward"]),
        ("uniform", twin.LARGE, OBS),
    ],
    ids=str,
)
@pytest.mark.slow
def test_nor_does_one_among_journals_kept_as_blocks(
    stepwise, monkeypatch, tmp_path, kind, width, mutable
):
    def every_other(self):
        return self._journal_start is not None and self.journal.generation % 2

    monkeypatch.setattr(compactor.RingCompactor, "_journal_is_mostly_rows", every_other)
    if "obs" in mutable:  # which is held uncompressed, and so would take too many slices
        monkeypatch.setattr("replay_server.storage.ring.snapshot._SLICE_BYTES", 30_000)
    table = Table("t", kind, 200, mutable=mutable, **twin.settings(width))
    seen = asyncio.run(crash_after_every_few_requests(table, width, tmp_path, 1))
    assert seen >= {Code.ROWS, Code.INSERT, Code.WRITE_BACK}


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_capacity_is_taken_and_evicted_steps_stay_gone(stepwise, tmp_path, kind):
    async def run():
        async with serve(Table("t", kind, 100), tmp_path) as served:
            traffic = Traffic(twin.LARGE, 0)
            for _ in range(80):
                await traffic.act(served)
                await asyncio.sleep(0)
            before = contents(served.table)
        async with serve(Table("t", kind, 1000), tmp_path) as served:
            assert contents(served.table) == before
        async with serve(Table("t", kind, 30), tmp_path) as served:
            smaller, size = contents(served.table), served.table.size
        assert 0 < size <= 30
        assert smaller["keys"] == before["keys"][-size:]
        assert kind != "prioritized" or smaller["masses"] == before["masses"][-size:]
        async with serve(Table("t", kind, 1000), tmp_path) as served:
            assert contents(served.table) == smaller
            limit = served.table.bytes // 2
        async with serve(Table("t", kind, 1000, max_bytes=limit), tmp_path) as served:
            assert 0 < served.table.size < size
            assert len(files(tmp_path)) > 2

    asyncio.run(run())


@pytest.mark.parametrize("requests", [2, 40], ids=["a journal", "a snapshot"])
def test_settings_that_the_stored_fields_do_not_fit_are_refused(stepwise, tmp_path, requests):
    stored = twin.settings(twin.VARIED)

    async def run():
        async with serve(Table("t", **stored), tmp_path) as served:
            traffic = Traffic(twin.VARIED, 0)
            for _ in range(requests):
                await traffic.act(served)
                await asyncio.sleep(0)
            held = contents(served.table)
        before = files(tmp_path)
        for change, facts in [
            ({"jpeg": []}, ["camera", "jpeg"]),
            ({"jpeg": ["obs.frame"]}, ["task", "jpeg"]),
            ({"jpeg_quality": 50}, ["camera", 90, 50]),
            ({"ragged": ["action"]}, ["action", "ragged"]),
            ({"ragged": ["obs.absent"]}, ["obs.absent"]),
        ]:
            for salvage in (False, True):
                with raises_naming(InvalidInputError, "stored", "nothing", *facts):
                    async with serve(Table("t", **stored | change), tmp_path, salvage):
                        pass
                assert files(tmp_path) == before
        async with serve(Table("t", ragged=["obs.frame.tokens"], **stored), tmp_path) as served:
            assert contents(served.table) == held

    asyncio.run(run())
