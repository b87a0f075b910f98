"""Whatever Minari writes, in each format and release, and what we exported earlier."""

import json

import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage

from replay_client import Episodes, InvalidInputError
from tests.server.tools.datasets import older
from tests.server.tools.datasets.transfers import as_buffers, contents, import_
from tests.support import assert_identical, episode, map_leaves, raises_naming

pytestmark = pytest.mark.layouts(1)


def assert_imports_the_sample(actor, learner, table, path):
    report = import_(actor, table, path)
    assert "Left out: infos/deep/word, infos/deep/xy, infos/lives." in report
    data = learner.sample(table, 1, view=Episodes()).data
    assert_identical(map_leaves(lambda leaf: leaf[0], data["obs"]), older.OBS)
    assert_identical(data["action"][0], older.ACTIONS)
    assert (data["reward"].tolist(), data["terminated"].tolist()) == ([[1, 2]], [[False, True]])


@pytest.mark.parametrize("jpeg", [True, False])
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_every_space_and_info_in_every_format(actor, learner, table, tmp_path, data_format, jpeg):
    older.write_dataset(tmp_path, data_format, jpeg_encoding=jpeg)
    assert_imports_the_sample(actor, learner, table, tmp_path)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("release", ["0.5.2", "0.5.3"])
def test_what_older_minaris_wrote(actor, learner, table, tmp_path, release, data_format):
    path = older.unpacked(f"minari-{release}", tmp_path) / data_format
    assert_imports_the_sample(actor, learner, table, path)


@pytest.mark.table(kind="prioritized")
@pytest.mark.parametrize("name", ["episodes-v0", "items.npz"])
def test_earlier_exports_import_as_they_were(actor, table, target, tmp_path, name):
    path = older.unpacked("exports-a8dca97", tmp_path) / name
    assert "Left out" not in target.take(path)
    older.fill(actor, table, name)
    assert contents(target.actor, target.table) == contents(actor, table)


def write_numbers(folder, data_format, episodes):
    numbers = spaces.Discrete(10**6, start=-(10**5))
    storage = MinariStorage.new(folder, numbers, numbers, data_format=data_format)
    storage.update_episodes(as_buffers(episodes))


@pytest.mark.table(capacity=50_000)
@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_an_episode_of_several_record_batches_is_whole(
    actor, learner, table, tmp_path, data_format
):
    episodes = [episode(0, 40_000), episode(50_000, 3)]
    write_numbers(tmp_path, data_format, episodes)
    assert "Imported 2 episodes (40,003 steps)" in import_(actor, table, tmp_path)
    data = learner.sample(table, 2, view=Episodes(), replace=False).data
    row = data["length"].argmax()
    assert_identical({name: data[name][row] for name in episodes[0]}, episodes[0])


def rewritten(change):
    def damage(file):
        rows = pa.ipc.open_file(file.read_bytes()).read_all()
        with pa.ipc.new_file(file, rows.schema) as writer:
            writer.write_table(change(rows))

    return damage


def with_a_null(rows):
    rewards = pa.array([None, *rows["rewards"].to_pylist()[1:]], rows["rewards"].type)
    return rows.set_column(rows.column_names.index("rewards"), "rewards", rewards)


@pytest.mark.parametrize(
    "damage",
    [
        rewritten(lambda rows: rows[:3]),
        rewritten(with_a_null),
        lambda file: file.write_bytes(file.read_bytes()[:-20]),
        lambda file: file.with_stem("part-1").write_bytes(file.read_bytes()),
        lambda file: file.unlink(),
    ],
    ids=["rows lost", "a null", "cut short", "doubled", "gone"],
)
def test_a_damaged_arrow_episode_does_not_go_in(actor, table, tmp_path, damage):
    write_numbers(tmp_path, "arrow", [episode(0, 2), episode(10, 5), episode(20, 4)])
    damage(tmp_path / "1" / "part-0.arrow")
    with raises_naming(InvalidInputError, "episode 1 is damaged", "The first episode (2 steps)"):
        import_(actor, table, tmp_path)
    assert actor.info(table).size == 2


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_jpeg_of_another_size_than_its_space_is_refused(actor, table, tmp_path, data_format):
    older.write_dataset(tmp_path, data_format)
    metadata = json.loads((tmp_path / "metadata.json").read_text())
    space = json.loads(metadata["observation_space"])
    camera = space["subspaces"]["camera"]
    camera.update(
        {name: np.reshape(camera[name], (64, 16, 3)).tolist() for name in ("low", "high")}
    )
    camera["shape"] = [64, 16, 3]
    metadata["observation_space"] = json.dumps(space)
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    with raises_naming(InvalidInputError, "camera", "(64, 16, 3)", "Nothing was imported"):
        import_(actor, table, tmp_path)
