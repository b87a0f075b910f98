import shutil
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, get_namespace_metadata, list_local_namespaces

from replay_client import InvalidInputError
from tests.server.tools.datasets.transfers import awkward, contents, export, make_dataset, noise
from tests.support import KINDS, assert_identical, episode, raises_naming, write_episode

pytestmark = [pytest.mark.layouts(3), pytest.mark.filterwarnings("ignore:.* None")]


@pytest.fixture
def path(minari_root):
    return minari_root / "tests" / "replay-v0"


def loaded():
    return minari.load_dataset("tests/replay-v0")


def as_inserted(found):
    return {
        "obs": found.observations,
        "action": found.actions,
        "reward": found.rewards,
        "terminated": found.terminations,
        "truncated": found.truncations,
    }


def assert_holds(expected):
    dataset = loaded()
    assert dataset.total_steps == sum(len(each["reward"]) for each in expected)
    assert_identical(list(map(as_inserted, dataset.iterate_episodes())), expected)


@pytest.mark.table(kind="prioritized")
def test_episodes_and_priorities_make_the_round_trip(actor, table, target, path):
    rng = np.random.default_rng(0)
    for steps, terminated, truncated in (1, True, False), (4, False, True), (3, True, True):
        last = np.arange(steps) == steps - 1
        data = {
            "obs": awkward(rng, steps + 1),
            "action": [noise(rng, "bfloat16", steps, 2), awkward(rng, steps)["empty"]],
            "reward": {0: noise(rng, "float32", steps), "a/b": (noise(rng, "float32", steps, 2),)},
            "extras": awkward(rng, steps),
            "terminated": last & terminated,
            "truncated": last & truncated,
        }
        actor.insert_episode(table, data, rng.random(steps, np.float32))
    actor.flush()
    before = actor.info(table)

    assert export(actor, table, path) == (
        f"Exported 3 episodes (8 steps) from table {table!r} to {path}."
    )
    assert actor.info(table) == before
    assert target.take(path) == (
        f"Imported 3 episodes (8 steps) from {path} into table {target.table!r}."
    )
    assert contents(target.actor, target.table) == contents(actor, table)


@pytest.mark.parametrize("kind", KINDS)
def test_minari_loads_the_episodes_in_the_order_they_came(actor, table, path, kind):
    episodes = [episode(100 * n, n + 1, terminated=n % 2 == 0) for n in range(7)]
    for each in episodes:
        actor.insert_episode(table, each)
    actor.flush()
    export(actor, table, path)
    assert_holds(episodes)
    assert list(minari.list_local_datasets()) == [loaded().spec.dataset_id] == ["tests/replay-v0"]


@pytest.mark.table(kind="prioritized")
def test_minari_sees_exact_images_fitting_spaces_and_the_rest_in_infos(actor, table, path):
    images = noise(np.random.default_rng(0), "uint8", 3, 48, 48, 3)
    pay = np.float32([1, 2])
    data = episode(0, 2) | {
        "obs": {"camera": images, "more": [np.arange(3), np.ones((3, 2), bool)]},
        "reward": {"a": pay, "b": np.stack([pay, pay], axis=1)},
        "extras": {"value": pay / 2},
    }
    actor.insert_episode(table, data, [3, 4])
    actor.flush()
    export(actor, table, path)
    [found] = dataset = loaded()
    more = tuple(data["obs"]["more"])
    assert_identical(found.observations, {"camera": images, "more": more})
    assert_identical(found.rewards, 3 * pay)
    paid = np.float32([0, 1, 2])  # each with the observation that came with it
    infos = {
        "rewards": {"a": paid, "b": np.stack([paid, paid], axis=1)},
        "extras": {"value": np.float32([0.5, 1, 0])},
        "priorities": np.array([3.0, 4, 0]),
    }
    assert_identical(found.infos, infos)
    assert dataset.observation_space["camera"] == gym.spaces.Box(0, 255, (48, 48, 3), np.uint8)
    first = {"camera": images[0], "more": tuple(each[0, ...] for each in more)}
    assert first in dataset.observation_space


@pytest.mark.slow
@pytest.mark.table(kind="prioritized")
def test_environments_that_interleave_over_many_pages_come_apart(actor, table, path):
    envs, steps = 7, 40
    frames = noise(np.random.default_rng(0), "uint8", steps + 1, envs, 60_000) // 128
    writer = actor.writer(table, num_envs=envs, autoreset="disabled")
    writer.reset(frames[0])
    for step in range(steps):
        numbers, ends = np.arange(envs), np.full(envs, step == steps - 1)
        rewards = 100 * numbers + step
        writer.step(numbers, frames[step + 1], rewards, ends, ends & False, priority=rewards)
    actor.flush()
    export(actor, table, path)
    found = {each.actions[0]: each for each in loaded()}
    assert sorted(found) == list(range(envs)) and len(loaded()) == envs
    for env, each in found.items():
        assert_identical(each.observations, frames[:, env])
        assert_identical(each.infos["priorities"][:-1], 100.0 * env + np.arange(steps))


@pytest.mark.table(capacity=30)
def test_open_and_partly_evicted_episodes_are_kept_and_marked(actor, table, path):
    actor.insert_episode(table, episode(0, 14))
    writer = actor.writer(table)  # held, or its episode would be truncated
    write_episode(writer, 100, 3, ending=None)
    actor.flush()
    report = export(actor, table, path)
    assert "truncated: 1 unfinished episode" in report and "1 episode whose start is gone" in report
    assert_holds([episode(4, 10), episode(100, 3, terminated=False)])
    assert list(loaded().storage.get_episode_metadata([0, 1])) == [
        {"id": 0, "total_steps": 10, "first_step": 4},
        {"id": 1, "total_steps": 3, "unfinished": True},
    ]


@pytest.mark.table(kind="episodic")
def test_an_episodic_tables_open_episodes_are_said_to_be_left_out(actor, table, path):
    writer = actor.writer(table)  # held, or its episode would be truncated
    write_episode(writer, 100, 3, ending=None)
    actor.flush()
    with raises_naming(InvalidInputError, table, "no finished episodes"):
        export(actor, table, path)
    actor.insert_episode(table, episode(0, 2))
    actor.flush()
    assert "Left out: any open episodes" in export(actor, table, path)
    assert_holds([episode(0, 2)])


def test_any_folder_will_do_outside_minaris_root(actor, table, tmp_path, minari_root):
    actor.insert_episode(table, episode(0, 2))
    actor.flush()
    with raises_naming(InvalidInputError, "no version", "dataset id"):
        export(actor, table, minari_root / "no version")
    export(actor, table, tmp_path / "no version")
    assert minari.MinariDataset(tmp_path / "no version" / "data").spec.dataset_id == "no_version-v0"
    assert not minari_root.exists()


def test_namespaces_get_their_metadata_and_keep_what_they_had(actor, table, minari_root):
    create_namespace("lab", description="Ours")
    actor.insert_episode(table, episode(0, 2))
    actor.flush()
    export(actor, table, minari_root / "lab/arm/left/reach-v0")
    found = {name: get_namespace_metadata(name) for name in list_local_namespaces()}
    assert found == {"lab": {"description": "Ours"}, "lab/arm": {}, "lab/arm/left": {}}


@pytest.mark.table(kind="prioritized")
def test_minari_can_save_an_export_again_as_arrow(actor, table, path, tmp_path):
    actor.insert_episode(table, episode(0, 2) | {"extras": np.ones((2, 3))})
    actor.flush()
    export(actor, table, path)
    ours = loaded().storage
    spaces = ours.observation_space, ours.action_space
    copy = MinariStorage.new(tmp_path / "copy", *spaces, data_format="arrow")
    copy.update_from_storage(ours)  # its infos need as many rows as its observations
    assert copy.total_steps == 2


def test_relative_paths_work(actor, table, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    actor.insert_episode(table, episode(0, 2))
    actor.flush()
    export(actor, table, Path("new/out"))
    assert "Imported 1 episode" in target.take(Path("new/out"))


def test_a_dataset_from_minari_goes_in_without_its_infos(target, path):
    make_dataset([episode(0, 3)], infos={"lives": np.arange(4)})
    assert "Left out: infos/lives" in target.take(path / "data")
    found = target.any_episode()
    assert_identical(found["next_obs"], np.array([1, 2, 3]))
    assert_identical(found["terminated"], np.array([False, False, True]))


@pytest.mark.torch  # the collector needs JAX
@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "Pendulum-v1"])
def test_a_collected_dataset_goes_in_and_comes_out_the_same(target, path, tmp_path, name):
    env = minari.DataCollector(gym.make(name))
    env.action_space.seed(0)
    for seed in range(4):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    collected = list(map(as_inserted, env.create_dataset("tests/replay-v0")))
    env.close()
    target.take(path)
    shutil.rmtree(path)
    export(target.actor, target.table, path)
    assert_holds([each | {"reward": each["reward"].astype(np.float32)} for each in collected])


def test_jpeg_images_go_in_as_minari_decodes_them(target, path):
    images = noise(np.random.default_rng(0), "uint8", 3, 32, 32, 3)
    make_dataset([episode(0, 2) | {"obs": images}], gym.spaces.Box(0, 255, (32, 32, 3), np.uint8))
    target.take(path)
    assert_identical(target.any_episode()["obs"], loaded()[0].observations[:2])
