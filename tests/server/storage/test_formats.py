"""What a release stored opens whole in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from replay_client import Learner, ReplayError, Transitions
from replay_server import Server
from tests.server.storage import format_1, format_2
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


def test_a_later_format_is_refused_by_number(tmp_path):
    data_dir = shutil.copytree(STORED / "format-1", tmp_path / "data")
    (data_dir / "shard-1" / "shard.json").write_text('{"format": 99}')
    with pytest.raises(ReplayError, match=r"format 99.*format 2"):
        Server(format_1.TABLES, shards=2, data_dir=data_dir)
