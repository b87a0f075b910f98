"""What a release stored opens whole in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from replay_client import Learner, ReplayError, Transitions
from replay_server import Server
from replay_server.core.records import Code
from replay_server.storage.files import read_records
from replay_server.storage.queue.changes import CHANGES
from tests.server.queue.damaged import reopen
from tests.server.queue.rows import values_of
from tests.server.storage import format_1, format_2, queue_2
from tests.support import assert_identical

STORED = Path(__file__).parent


@pytest.mark.parametrize("stored", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
def test_every_format_opens_whole(tmp_path, stored):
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


def test_a_queue_opens_whole(tmp_path):
    data_dir = shutil.copytree(STORED / "queue-2", tmp_path / "data")
    codes = {record.code for path in data_dir.glob("*/table-*/*") for record in read_records(path)}
    assert codes >= {*CHANGES, Code.GROUPS, Code.QUEUE_SENDERS}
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


def test_a_later_format_is_refused_by_number(tmp_path):
    data_dir = shutil.copytree(STORED / "format-1", tmp_path / "data")
    (data_dir / "shard-1" / "shard.json").write_text('{"format": 99}')
    with pytest.raises(ReplayError, match=r"format 99.*format 2"):
        Server(format_1.TABLES, shards=2, data_dir=data_dir)
