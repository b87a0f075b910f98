import json
import shutil

import gymnasium as gym
import h5py
import numpy as np
import pytest

from replay_client import Actor, InvalidInputError, ReplayError
from tests.server.tools.datasets.transfers import export, import_, make_dataset, noise
from tests.support import episode, raises_naming

pytestmark = [pytest.mark.layouts(1), pytest.mark.filterwarnings("ignore:.* None")]


@pytest.fixture
def path(minari_root):
    return minari_root / "tests" / "replay-v0"


@pytest.mark.parametrize(
    ("key", "name"), [("terminated", "terminations"), ("truncated", "truncations")]
)
def test_an_ending_before_the_last_step_is_refused(target, path, key, name):
    make_dataset([episode(0, 2), episode(10, 3) | {key: np.array([False, True, True])}])
    facts = "episode 1", f"{name} is true at step 1 of 3", "split", "The first episode (2 steps)"
    with raises_naming(InvalidInputError, *facts):
        target.take(path)


def test_a_file_of_another_format_is_not_called_damaged(target, path, tmp_path):
    make_dataset([episode(0, 2)])
    np.save(tmp_path / "one.npy", [1])
    for file in path / "data" / "main_data.hdf5", tmp_path / "one.npy":
        with raises_naming(InvalidInputError, "needs a .npz file", "dataset's folder", NOTHING):
            target.take(file)


def test_an_episode_that_does_not_fit_says_how_much_went_in(target, path):
    target.actor.insert_episode(target.table, episode(0, 1) | {"obs": np.uint8([0, 1])})
    make_dataset([episode(0, 3), episode(10, 4), episode(254, 5), episode(0, 6)])
    facts = path, "episode 2", "obs", 256, "The first 2 episodes (7 steps) got into the table"
    with raises_naming(InvalidInputError, *facts):
        target.take(path)
    assert target.size == 1 + 7


@pytest.mark.table(kind="episodic", max_bytes=20_000)
def test_what_a_shard_refuses_is_not_counted_as_imported(actor, table, path):
    frames = noise(np.random.default_rng(0), "float32", 21, 1000)
    make_dataset([episode(0, 20) | {"obs": frames}], gym.spaces.Box(-1, 1, (1000,)))
    with raises_naming(ReplayError, "20 steps", "not stored", "At most the first episode"):
        import_(actor, table, path)


def test_a_flipped_bit_in_an_export_stops_the_import_at_its_episode(actor, table, target, path):
    for first in 0, 100, 0x1234_5678:
        actor.insert_episode(table, episode(first, 5))
    actor.flush()
    export(actor, table, path)
    file = path / "data" / "main_data.hdf5"
    file.write_bytes(file.read_bytes().replace(b"\x78\x56\x34\x12", b"\x78\x56\x34\x13"))
    with raises_naming(InvalidInputError, "episode 2", "damaged", "The first 2 episodes"):
        target.take(path)
    assert target.size == 10


def edit_metadata(**changes):
    def edit(data):
        metadata = json.loads((data / "metadata.json").read_text()) | changes
        kept = {key: value for key, value in metadata.items() if value is not None}
        (data / "metadata.json").write_text(json.dumps(kept))

    return edit


def drop_actions(data):
    with h5py.File(data / "main_data.hdf5", "a") as file:
        del file["episode_1/actions"]


def halve(data):
    whole = (data / "main_data.hdf5").read_bytes()
    (data / "main_data.hdf5").write_bytes(whole[: len(whole) // 2])


NOTHING = "Nothing was imported"
DAMAGE = [
    (lambda data: (data / "metadata.json").unlink(), ["no Minari dataset", NOTHING]),
    (lambda data: (data / "metadata.json").write_text("[1"), ["metadata.json", NOTHING]),
    (lambda data: (data / "main_data.hdf5").unlink(), ["No data", NOTHING]),
    (halve, ["damaged", "truncated", NOTHING]),
    (drop_actions, ["episode 1", "actions", "The first episode (2 steps)"]),
    (edit_metadata(action_space=None), ["action_space", "code", NOTHING]),
    (edit_metadata(total_steps="many"), ["total_steps", NOTHING]),
    (edit_metadata(total_steps=10**9), ["capacity", NOTHING]),
    (edit_metadata(total_episodes=1), ["counts 5 steps", "The first episode"]),
    (edit_metadata(total_episodes=10**12), ["episode 2", "The first 2 episodes"]),
    (edit_metadata(data_format="csv"), ["csv", NOTHING]),
    (edit_metadata(replay_server='{"format": 3}'), ["format 3", NOTHING]),
]


def test_a_damaged_dataset_is_refused_by_name(target, path, tmp_path):
    make_dataset([episode(0, 2), episode(10, 3)])
    for number, (damage, facts) in enumerate(DAMAGE):
        copy = shutil.copytree(path, tmp_path / str(number))
        damage(copy / "data")
        with raises_naming(InvalidInputError, copy, *facts):
            target.take(copy)
    assert target.size == 2 + 2 + 5


def test_each_format_is_for_its_own_kind_of_table(server, table, target, path, tmp_path):
    make_dataset([episode(0, 2)])
    np.savez(items := tmp_path / "items.npz", [1])
    target.take(items)
    with raises_naming(InvalidInputError, "holds plain items", ".npz", NOTHING):
        target.take(path)
    with raises_naming(InvalidInputError, "holds plain items", ".npz"):
        export(target.actor, target.table, tmp_path / "folder")
    with Actor(server.address) as actor:
        import_(actor, table, path)
        with raises_naming(InvalidInputError, "holds episodes", "Minari", NOTHING):
            import_(actor, table, items)
        export(actor, table, episodes := tmp_path / "episodes.npz")
    with raises_naming(InvalidInputError, "holds plain items", "not of episodes", NOTHING):
        target.take(episodes)
