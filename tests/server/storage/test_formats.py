"""What a release stored opens whole in every later one."""

import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from replay_client import (
    Learner,
    Offsets,
    ReplayError,
    Sequences,
    Streams,
    Transitions,
)
from replay_client.reading import read_pages
from replay_server import Server, Table
from replay_server.core.records import Code
from replay_server.shard.pages import read_page
from replay_server.storage.files import read_records
from replay_server.storage.queue.changes import CHANGES
from tests.server.queue.damaged import reopen
from tests.server.queue.rows import values_of
from tests.server.storage import format_1, format_2, format_3, queue_2, written_2
from tests.server.storage.inline import serve
from tests.support import KINDS, assert_identical

STORED = Path(__file__).parent


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_the_first_formats_open_whole(tmp_path, name):
    stored = STORED / name
    expected = json.loads((stored / "expected.json").read_text())
    data_dir = shutil.copytree(stored, tmp_path / "data")
    with Server(format_1.TABLES, shards=2, data_dir=data_dir, seed=1) as server:
        assert format_1.describe(server.address) == expected["seen"]
        with Learner(server.address, seed=1) as learner:
            drawn = format_1.keys_and_chances(learner)
            steps = learner.sample("episodic", 200, view=Transitions()).data
    assert [each[:2] for each in drawn] == [each[:2] for each in expected["drawn"]]
    assert [each[2] for each in drawn] == pytest.approx([each[2] for each in expected["drawn"]])
    numbers = steps["obs"]["number"]
    assert (steps["action"] == -numbers).all()
    assert (steps["reward"] == numbers / 2).all()
    assert (steps["next_obs"]["frame"] == (numbers[:, None, None] + 1) % 256).all()


def test_every_view_draws_from_format_1_and_its_fields_can_become_mutable(tmp_path):
    data_dir = shutil.copytree(STORED / "format-1", tmp_path / "data")
    mutable = ["obs.frame", "reward"]
    tables = [Table(kind, kind, 60, alpha=1, epsilon=0, mutable=mutable) for kind in KINDS]
    tables.append(Table("items", capacity=8, mutable=["0"]))
    seen = json.loads((STORED / "format-1" / "expected.json").read_text())["seen"]
    with Server(tables, shards=2, data_dir=data_dir, seed=1) as server:
        assert format_1.describe(server.address) == seen
        with Learner(server.address, seed=1) as learner:
            for kind in KINDS:
                check_views(learner, kind)
                batch = learner.sample(kind, 3000, view=Transitions())
                frames, rewards = ~batch.data["obs"]["frame"], -batch.data["reward"]
                learner.update(kind, batch.keys, {"obs": {"frame": frames}, "reward": rewards})
            items = learner.sample("items", 8, replace=False)
            learner.update("items", items.keys, (-items.data[0], None))
    with Server(tables, shards=2, data_dir=data_dir) as server, Learner(server.address) as learner:
        for kind in KINDS:
            steps = learner.sample(kind, 200, view=Transitions()).data
            numbers = steps["obs"]["number"]
            assert (steps["obs"]["frame"] == 255 - numbers[:, None, None] % 256).all()
            assert (steps["reward"] == -numbers / 2).all()
        assert sorted(learner.sample("items", 8, replace=False).data[0]) == sorted(-items.data[0])


def check_views(learner, table):
    """An observation's number is its episode's hundred, plus its step."""
    view = Offsets({"obs": [-1, 0, 20], "action": range(3)})
    data = learner.sample(table, 100, view=view).data
    before, now, last = data["obs"]["number"].T
    assert (before == now - (now % 100 > 0)).all()
    assert (last % 100 == 4 + now // 100 % 10).all()
    assert (data["obs"]["frame"] == data["obs"]["number"][..., None, None] % 256).all()
    assert (data["action"] == -np.minimum(now[:, None] + range(3), last[:, None] - 1)).all()
    assert (data["mask"]["action"] == (now[:, None] + range(3) < last[:, None])).all()

    data = learner.sample(table, 100, view=Streams(12)).data
    numbers = data["obs"]["number"]
    assert (data["is_first"] == (numbers % 100 == 0)).all()
    assert (data["is_last"] == (numbers % 100 == 4 + numbers // 100 % 10)).all()
    assert (data["is_first"][:, 1:] == data["is_last"][:, :-1]).all()
    assert (data["is_first"][:, 1:] | (np.diff(numbers) == 1)).all()
    assert (data["reward"] == (numbers - 1) / 2 * ~data["is_first"]).all()
    assert ((data["keys"] == -1) == data["is_last"]).all()

    batch = learner.sample(table, 3000, view=Sequences(4, pad=True, keys=True), newest=30)
    assert (batch.data["keys"][:, 0] == batch.keys).all()
    assert ((batch.data["keys"] == -1) == ~batch.data["mask"]).all()
    pages = [page for shard in (0, 1) for page in read_pages(learner, table, shard)]
    newest = [-page.columns()[2][-15:] for page in pages]  # an action is minus its number
    assert set(batch.data["obs"]["number"][:, 0]) == set(np.concatenate(newest))


def test_fields_of_any_size_open_whole(tmp_path):
    data_dir = shutil.copytree(STORED / "fields-2", tmp_path / "data")
    with Server([format_2.TABLE], data_dir=data_dir) as server, Learner(server.address) as learner:
        obs = learner.sample("fields", 3, replace=False).data["obs"]
    assert sorted(obs["number"].tolist()) == [list(range(n, n + 5)) for n in (10, 20, 30)]
    for (row, step), number in np.ndenumerate(obs["number"]):
        written = format_2.observation(int(number))
        assert obs["task"][row, step] == written["task"]
        assert obs["data"][row, step] == written["data"]
        assert_identical(obs["tokens"][row, step], written["tokens"])
        assert np.abs(obs["camera"][row, step] - number).max() <= 1


def test_written_back_fields_open_whole(tmp_path):
    async def stored_columns():
        async with serve(written_2.TABLE, data_dir) as served:
            return read_page(served.table, 0, 6)[0].columns

    data_dir = shutil.copytree(STORED / "written-2", tmp_path / "data")
    for name in ("snapshot", "journal-*"):
        [path] = data_dir.glob(f"*/table-*/{name}")
        assert Code.WRITE_BACK in {record.code for record in read_records(path)}
    large, small = asyncio.run(stored_columns())
    assert (large == np.array([10, 1, 12, 3, 4, 25])[:, None]).all()
    assert small.view(np.int16).tolist() == [[10], [21], [12], [3], [24], [5]]


def test_a_queue_opens_whole(tmp_path):
    data_dir = shutil.copytree(STORED / "queue-2", tmp_path / "data")
    codes = {record.code for path in data_dir.glob("*/table-*/*") for record in read_records(path)}
    assert codes >= {*CHANGES, Code.GROUPS, Code.QUEUE_SENDERS} - {
        Code.CLEAR_QUEUE,
        Code.DELETE_GROUPS,
    }
    held = reopen(data_dir, table=queue_2.TABLE)
    first = {number: values_of(queue_2.first_rows(number)) for number in (4, 6, 7)}
    scored = values_of([(dict(row) | {"reward": 9}).items() for row in queue_2.later_rows(1)])
    # By stage and lease: each group's delivery, version, priority and rows.
    assert {place: [each[1:] for each in groups] for place, groups in held["groups"].items()} == {
        (0, 0): [(2, 6, -2.5, first[6]), (1, 7, -3.5, first[7])],
        (0, 2): [(1, 4, -0.5, first[4])],
        (1, 0): [(1, 3, 0.5, values_of(queue_2.later_rows(3)))],
        (2, 0): [(1, 20, 2.5, scored)],
    }
    counters, size, _, ended = held["counters"]
    assert (counters["inserted"], counters["dropped"], size, ended) == (11, 2, 10, True)
    assert held["senders"] == ({7: 7}, [], {8: 3})


@pytest.mark.parametrize(
    ("restore", "chances", "work"),
    [
        (None, {12: 0.05, 13: 0.05, 18: 0.9}, [11, 12, 13]),
        pytest.param(
            "first", dict.fromkeys([11, 12, 13], 1 / 3), [10, 11, 12, 13], marks=pytest.mark.slow
        ),
    ],
)
def test_an_admins_changes_and_a_disk_table_open_whole(tmp_path, restore, chances, work):
    data_dir = shutil.copytree(STORED / "format-3", tmp_path / "data")
    server = Server(format_3.TABLES, data_dir=data_dir, restore=restore)
    with server, Learner(server.address) as learner:
        assert learner.tables() == ["filed", "work"]
        batch = learner.sample("filed", 500)
        assert learner.take("work", 9, at_least=1).data["number"].tolist() == work
    numbers = batch.data["number"]
    assert dict(zip(numbers.tolist(), batch.probabilities, strict=True)) == pytest.approx(chances)
    assert (batch.data["frame"] == numbers[:, None]).all()
    assert batch.data["text"].tolist() == [f"item {number}" for number in numbers]


def test_a_later_format_is_refused_by_number(tmp_path):
    data_dir = shutil.copytree(STORED / "format-1", tmp_path / "data")
    (data_dir / "shard-1" / "shard.json").write_text('{"format": 99}')
    with pytest.raises(ReplayError, match=r"format 99.*format 3"):
        Server(format_1.TABLES, shards=2, data_dir=data_dir)
