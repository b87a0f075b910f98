"""An admin's changes among random requests, snapshots and restarts."""

import asyncio
import itertools
import shutil

import numpy as np
import pytest

from replay_client import Sequences, Transitions
from replay_server import Table
from replay_server.shard import requests
from replay_server.shard.served_table import DrawRequest
from tests.server.core import twin
from tests.server.storage.inline import Traffic, contents, insert, serve, serve_tables
from tests.support import KINDS, SEED

_ids = itertools.count(1)


async def change(tables, request):
    id = next(_ids)
    await tables.update(lambda catalogue: request.add_to(catalogue, tables, id, 0))
    assert not tables.trouble


def random_request(rng, table):
    choice = rng.random()
    if choice < 0.15:
        return requests.Clear("t")
    if choice < 0.5:
        positions = rng.integers(table.evicted - 2, table.inserted + 2, 2)
        return requests.Delete("t", table.keys.of(positions))
    settings = {"capacity": int(rng.integers(40, 120)), "alpha": float(rng.choice([0, 0.5, 1]))}
    if table.spec.kind != "episodic":
        settings["kind"] = str(rng.choice(["uniform", "prioritized", "prioritized"]))
    return requests.Alter("t", settings)


async def drawable(served, view):
    """The key of each step that can be drawn, with its data."""
    drawn = (await served.draw(DrawRequest(view, 3000, admitted=True))).drawn
    if drawn is None:
        return {}
    drawn.unpack()
    rows = zip(*(each.tolist() for each in drawn.outputs.values()), strict=True)
    return dict(zip(served.table.keys.positions(drawn.keys).tolist(), rows, strict=True))


@pytest.mark.parametrize("width", [twin.LARGE, twin.VARIED], ids=["compressed", "varied"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_crash_brings_back_what_was_there(tmp_path, kind, width):
    table = Table("t", kind, 80, mutable=["action"], **twin.settings(width))

    async def run():
        rng, traffic = np.random.default_rng(SEED), Traffic(width, SEED)
        async with serve_tables(table, tmp_path / "data") as tables:
            served = tables.served["t"]
            served.absence.close()
            for turn in range(14):
                for _ in range(rng.integers(1, 9)):
                    await traffic.act(served)
                await change(tables, random_request(rng, served.table))
                if rng.random() < 0.3:
                    await served.changes._compactor.take_snapshot()
                if turn % 2:
                    await traffic.act(served)
                    copy = shutil.copytree(tmp_path / "data", tmp_path / str(turn))
                    async with serve(table, copy) as restarted:
                        assert restarted.spec == served.spec
                        assert contents(restarted.table) == contents(served.table)

    asyncio.run(run())


@pytest.mark.parametrize("kind", ["uniform", "episodic"])
def test_a_ring_of_another_size_draws_the_same(kind):
    async def run():
        rng, traffic = np.random.default_rng(SEED), Traffic(1, SEED)
        async with serve_tables(Table("t", kind, 50)) as tables:
            served, views = tables.served["t"], [Transitions(2, 0.5, 2), Sequences(3, pad=True)]
            for _ in range(4):
                for _ in range(25):
                    await traffic.act(served)
                newest = served.table.keys.of(np.array([served.table.inserted - 1]))
                await change(tables, requests.Delete("t", newest))
                before = [await drawable(served, view) for view in views]
                capacity = len(served.table.ring) + int(rng.integers(3, 20))
                await change(tables, requests.Alter("t", {"capacity": capacity}))
                assert served.table.ring.slots == capacity
                assert [await drawable(served, view) for view in views] == before

    asyncio.run(run())


def test_a_request_that_is_sent_again_takes_effect_once():
    async def run():
        async with serve_tables(Table("t")) as tables:
            served, traffic = tables.served["t"], Traffic(1, SEED)
            for _ in range(2):
                await tables.update(lambda old: requests.Clear("t").add_to(old, tables, 2**62, 0))
                size = served.table.size
                while not served.table.size:
                    await traffic.act(served)
        return size

    assert asyncio.run(run()) > 0


def test_a_writer_that_is_gone_leaves_no_deleted_episode_behind():
    async def run():
        async with serve_tables(Table("t", capacity=20)) as tables:
            served, traffic = tables.served["t"], Traffic(1, 0)
            served.declare(traffic.schema)
            table = served.table
            while not table.store.open:
                await insert(served, 2, traffic.request(2, served.spec))
            await change(tables, requests.Delete("t", table.keys.of(np.arange(table.inserted))))
            while table.store.deleted.held:
                await insert(served, 1, traffic.request(1, served.spec))
            assert table.store.deleted.open
            served.dismiss(2, [])
            assert not table.store.deleted

    asyncio.run(run())
