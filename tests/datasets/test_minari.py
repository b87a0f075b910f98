import json
import shutil

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from replay_client import Actor, InvalidInputError, ReplayError
from tests.datasets.transfers import awkward, contents, export, import_, noise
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
        del data["obs"]["empty"]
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
    infos = {"rewards": data["reward"], "extras": data["extras"], "priorities": np.array([3.0, 4])}
    assert_identical(found.infos, infos)
    assert dataset.observation_space["camera"] == gym.spaces.Box(0, 255, (48, 48, 3), np.uint8)
    first = {"camera": images[0], "more": tuple(each[0, ...] for each in more)}
    assert first in dataset.observation_space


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
        assert_identical(each.infos["priorities"], 100.0 * env + np.arange(steps))


@pytest.mark.table(capacity=30)
def test_open_and_partly_evicted_episodes_are_kept_and_marked(actor, table, path):
    actor.insert_episode(table, episode(0, 14))
    write_episode(actor.writer(table), 100, 3, ending=None)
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
    write_episode(actor.writer(table), 100, 3, ending=None)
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


def make_dataset(episodes, obs_space=None, **more):
    buffers = [
        EpisodeBuffer(
            observations=each["obs"],
            actions=each["action"],
            rewards=each["reward"],
            terminations=each["terminated"],
            truncations=each["truncated"],
            **more,
        )
        for each in episodes
    ]
    numbers = gym.spaces.Discrete(2000, start=-1000)
    minari.create_dataset_from_buffers(
        "tests/replay-v0", buffers, observation_space=obs_space or numbers, action_space=numbers
    )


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


def test_text_is_refused_by_name(target, path):
    space = gym.spaces.Dict(mission=gym.spaces.Text(5))
    make_dataset([episode(0, 1) | {"obs": {"mission": ["go", "stop"]}}], space)
    with raises_naming(InvalidInputError, "episode 0", "mission", "Nothing was imported"):
        target.take(path)


def test_an_episode_that_does_not_fit_says_how_much_went_in(target, path):
    target.actor.insert_episode(target.table, episode(0, 1) | {"obs": np.uint8([0, 1])})
    make_dataset([episode(0, 3), episode(10, 4), episode(254, 5), episode(0, 6)])
    facts = path, "episode 2", "obs", 256, "The first 2 episodes (7 steps) got into the table"
    with raises_naming(InvalidInputError, *facts):
        target.take(path)
    assert target.size == 1 + 7


@pytest.mark.table(kind="episodic", max_bytes=3 * 20_000)
def test_what_a_shard_refuses_is_not_counted_as_imported(actor, table, path):
    frames = noise(np.random.default_rng(0), "float32", 21, 1000)
    make_dataset([episode(0, 20) | {"obs": frames}], gym.spaces.Box(-1, 1, (1000,)))
    with raises_naming(ReplayError, "20 steps", "not stored", "At most the first 1 episode"):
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
    (drop_actions, ["episode 1", "actions", "The first 1 episode (2 steps)"]),
    (edit_metadata(action_space=None), ["action_space", "code", NOTHING]),
    (edit_metadata(total_steps="many"), ["total_steps", NOTHING]),
    (edit_metadata(total_steps=10**9), ["capacity", NOTHING]),
    (edit_metadata(total_episodes=1), ["counts 5 steps", "The first 1 episode"]),
    (edit_metadata(total_episodes=10**12), ["episode 2", "The first 2 episodes"]),
    (edit_metadata(data_format="csv"), ["csv", NOTHING]),
    (edit_metadata(replay_server='{"format": 2}'), ["format 2", NOTHING]),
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
        with raises_naming(InvalidInputError, "holds episodes", "Minari"):
            export(actor, table, tmp_path / "new.npz")
