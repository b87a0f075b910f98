"""What a release stored opens whole in every later one."""

import json
import shutil
from pathlib import Path

import pytest

from replay_client import Learner, ReplayError, Transitions
from replay_server import Server
from tests.server.storage import format_1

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


def test_a_later_format_is_refused_by_number(tmp_path):
    data_dir = shutil.copytree(STORED / "format-1", tmp_path / "data")
    (data_dir / "shard-1" / "shard.json").write_text('{"format": 99}')
    with pytest.raises(ReplayError, match=r"format 99.*format 2"):
        Server(format_1.TABLES, shards=2, data_dir=data_dir)
