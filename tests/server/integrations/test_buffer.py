"""The drop-in buffer, in NumPy. test_sb3.py compares it with Stable-Baselines3's own."""

import copy
import gc
import pickle
import re
import tracemalloc
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from replay_client import InvalidInputError, ReplayError
from replay_client.reading import read_pages
from replay_common import inline
from replay_server.integrations.buffer import ReplayBuffer
from tests.support import assert_identical, episode, eventually, raises_naming, run_python

pytestmark = pytest.mark.layouts(2)

NUMBER = spaces.Box(-np.inf, np.inf, (1,))
CHOICE = spaces.Discrete(1_000_000)


@pytest.fixture
def make(server, table):
    """Makes buffers on the test's table."""
    made = []

    def make(observation_space=NUMBER, action_space=CHOICE, **options):
        options = {"address": server.address, "table": table} | options
        made.append(ReplayBuffer(1000, observation_space, action_space, None, **options))
        return made[-1]

    yield make
    for buffer in made:
        buffer.close()


def rows(buffer, draws=2000):
    """The distinct samples, as (obs, action, next_obs, done, reward) and perhaps the discount."""
    fields = [field for field in buffer.sample(draws) if field is not None]
    return set(map(tuple, np.hstack(fields).tolist()))


def shards():
    return set(inline.shards)


def cartpoles(mode):
    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    return gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=15, **options)


def play(envs, steps):
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        actions = envs.action_space.sample()
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        yield obs, next_obs, actions, rewards, terminations, infos, truncations
        obs = next_obs


def test_any_adds_come_back_as_they_went_in(make):
    """Episodes that go on, end, jump without notice, or go on from their own ending."""
    buffer, rng, expected = make(n_envs=3), np.random.default_rng(0), set()
    obs = np.zeros(3)
    for step in range(60):
        next_obs, done = rng.integers(4, size=3).astype(float), rng.random(3) < 0.2
        action, reward = 3 * step + np.arange(3), rng.integers(9, size=3)
        buffer.add(obs, next_obs, action, reward, done, [{}] * 3)
        expected |= set(zip(obs, action, next_obs, done.tolist(), reward, strict=True))
        obs = np.where(rng.random(3) < 0.3, rng.integers(4, size=3), next_obs)
    assert rows(buffer, 5000) == expected
    assert buffer.size() == 60


def test_a_sample_sees_the_add_just_before_it(make):
    buffer = make()
    for step in range(5):
        buffer.add(step, step + 1, step, 0, False)
        assert {row[1] for row in rows(buffer)} == set(range(step + 1))


def test_an_array_that_is_overwritten_in_place_is_no_continuation(make):
    buffer, shared = make(), np.ones((1, 1), np.float32)
    buffer.add(0, shared, 0, 0, False)
    shared[:] = 5
    buffer.add(shared, 6, 1, 0, False)
    assert rows(buffer) == {(0, 0, 1, 0, 0), (5, 1, 6, 0, 0)}


def test_an_observation_is_stored_once_even_with_nan_in_it(make, learner, table):
    buffer = make(spaces.Box(-np.inf, np.inf, (250,)))
    observations = np.random.default_rng(0).random((201, 250), np.float32)
    observations[:, 0] = np.nan
    for step in range(200):
        buffer.add(observations[step], observations[step + 1], 0, 0, False)
    assert buffer.size() == 200
    assert learner.info(table).episodes == 1
    assert learner.info(table).bytes < 1.2 * observations.nbytes


@pytest.mark.parametrize("handled", [True, False])
def test_a_time_limit_is_no_termination(make, handled):
    buffer = make(n_envs=2, handle_timeout_termination=handled)
    buffer.add([0, 0], [1, 1], [0, 1], [0, 0], [True, True], [{"TimeLimit.truncated": True}, {}])
    assert rows(buffer) == {(0, 0, 1, not handled, 0), (0, 1, 1, 1, 0)}


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_vector_environments_give_only_real_steps(make, autoreset):
    envs = cartpoles(AutoresetMode[autoreset.upper()])
    buffer = make(envs.single_observation_space, n_envs=3, autoreset=autoreset)
    real = terminated = 0
    with warnings.catch_warnings(action="error"):
        for obs, next_obs, actions, rewards, terminations, infos, truncations in play(envs, 90):
            last = next_obs.copy()
            for env in np.flatnonzero(infos.get("_final_obs", [])):
                last[env] = infos["final_obs"][env]
            rest = [truncations] if autoreset == "next_step" else []
            buffer.add(obs, last, actions, rewards, terminations, infos, *rest)
            real, terminated = real + rewards.sum(), terminated + terminations.sum()
    drawn = np.array(list(rows(buffer, 8000)))
    assert (len(drawn), drawn[:, 9].sum()) == (real, terminated)
    assert terminated > 0
    # CartPole moves its cart by 0.02 of its speed, which ties a state to its own successor.
    np.testing.assert_allclose(drawn[:, 5], drawn[:, 0] + 0.02 * drawn[:, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments", "autoreset"),
    [("Pendulum-v1", 6, None), ("Pendulum-v1", 7, None), ("CartPole-v1", 6, "same_step")],
    ids=["unreported time limits", "reported time limits", "terminations"],
)
def test_storing_resets_as_steps_draws_one_warning(make, name, arguments, autoreset):
    envs = gymnasium.make_vec(name, 3, vectorization_mode="sync", max_episode_steps=15)
    both = envs.single_observation_space, envs.single_action_space
    buffer = make(*both, n_envs=3, autoreset=autoreset)
    with pytest.warns(UserWarning, match="autoreset='next_step'") as caught:
        for added in play(envs, 60):
            buffer.add(*added[:arguments])
    assert [warning.filename for warning in caught] == [__file__]


def test_skipping_resets_is_refused_for_environments_that_reset_at_once(make):
    envs = cartpoles(AutoresetMode.SAME_STEP)
    buffer = make(envs.single_observation_space, n_envs=3, autoreset="next_step")
    with raises_naming(InvalidInputError, "final_obs", "autoreset='same_step'"):
        for added in play(envs, 15):
            buffer.add(*added)
    with raises_naming(InvalidInputError, "terminal_observation"):
        buffer.add(*added[:5], [{}, {}, {"terminal_observation": 0}], added[6])


def test_a_box_of_integers_keeps_scaled_actions(make):
    buffer = make(action_space=spaces.Box(0, 10, (1,), np.int32))
    buffer.add(0, 1, -0.625, 0, False)
    assert rows(buffer) == {(0, -0.625, 1, 0, 0)}


def test_n_step_returns_stop_at_every_kind_of_ending(make):
    buffer = make(n_steps=3, gamma=0.5)
    for obs in range(4):
        buffer.add(obs, obs + 1, 0, 8, obs == 3)
    buffer.add(10, 11, 0, 8, False)  # then a reset that nobody reports
    buffer.add(20, 21, 0, 8, False, truncated=True)
    buffer.add(21, 22, 0, 8, False)  # its future is still to come
    assert rows(buffer) == {
        (0, 0, 3, 0, 14, 0.125),
        (1, 0, 4, 1, 14, 0.125),
        (2, 0, 4, 1, 12, 0.25),
        (3, 0, 4, 1, 8, 0.5),
        (10, 0, 11, 0, 8, 0.5),
        (20, 0, 21, 0, 8, 0.5),
    }


def test_buffers_and_their_copies_share_a_table(make):
    first, second = make(), make()
    first.add(0, 1, 0, 0, False)
    with copy.deepcopy(first) as third:
        third.add(1, 2, 0, 0, False)
    assert rows(second) == {(0, 0, 1, 0, 0), (1, 0, 2, 0, 0)}
    first.add(5, 6, 0, 0, False)  # not yet flushed
    first.reset()
    assert (first.size(), second.size()) == (0, 0)
    first.add(6, 7, 0, 0, False)
    second.add(8, 9, 0, 0, False)
    assert (second.size(), first.size()) in ((1, 2), (2, 2))
    assert rows(second) == {(6, 0, 7, 0, 0), (8, 0, 9, 0, 0)}


def test_a_refused_add_takes_nothing(make):
    buffer = make(n_envs=2)
    good = {"obs": [0, 0], "next_obs": [1, 1], "action": [0, 0], "reward": [0, 0], "done": [0, 0]}
    for bad, facts in [
        ({"obs": [0, 0, 0]}, ["obs", "n_envs=2", "(3,)"]),
        ({"next_obs": None}, ["obs", "NoneType"]),
        ({"action": [0.5, 0]}, ["action", "0.5", "the spaces fix"]),
        ({"reward": 1}, ["reward", "(2,)"]),
        ({"done": [2, 0]}, ["done", "bool"]),
        ({"infos": [{}]}, ["infos", "(2,)"]),
        ({"infos": [0, 1]}, ["infos", "dict"]),
    ]:
        with raises_naming(InvalidInputError, *facts):
            buffer.add(**good | bad)
    with raises_naming(InvalidInputError, "next_step", "truncations"):
        make(n_envs=2, autoreset="next_step").add(**good)
    buffer.add(**good)
    assert (buffer.size(), rows(buffer)) == (1, {(0, 0, 1, 0, 0)})


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({"buffer_size": 0}, ["buffer_size"]),
        ({"n_envs": 0}, ["n_envs"]),
        ({"n_steps": 3}, ["n_steps", "gamma"]),
        ({"n_steps": 11, "gamma": 0.9}, ["n_steps", 10]),
        ({"n_steps": 2, "gamma": 2}, ["gamma"]),
        ({"autoreset": "later"}, ["autoreset", "later"]),
        ({"observation_space": spaces.Dict(name=spaces.Text(5))}, ["obs['name']", "Text"]),
        ({"action_space": None}, ["action", "None"]),
    ],
)
def test_bad_settings_are_named(options, facts):
    good = {"buffer_size": 10, "observation_space": NUMBER, "action_space": CHOICE, "device": None}
    with raises_naming(InvalidInputError, *facts):
        ReplayBuffer(**good | options)


@pytest.mark.table(kind="prioritized")
def test_a_table_that_is_not_uniform_or_not_there_is_refused(make):
    with raises_naming(InvalidInputError, "prioritized", "uniform"):
        make().add(0, 1, 0, 0, False)
    with raises_naming(InvalidInputError, "nowhere"):
        make(table="nowhere").sample(1)


@pytest.mark.table(kind="queue")
def test_a_queue_is_refused(make):
    with raises_naming(InvalidInputError, "is a queue", "uniform"):
        make().add(0, 1, 0, 0, False)


def test_a_table_of_other_observations_is_refused(make):
    make().add(0, 1, 0, 0, False)
    other = make(spaces.Box(0, 1, (2,)))
    with raises_naming(InvalidInputError, "obs", "shape"):
        other.add([0, 0], [1, 1], 0, 0, False)
    with raises_naming(InvalidInputError, "obs", "shape"):
        other.sample(1)


def test_a_table_of_plain_items_is_refused(make, actor, table):
    actor.insert(table, {"obs": 1.0, "terminated": False})
    actor.flush()
    with raises_naming(InvalidInputError, "plain items"):
        make().sample(1)


def test_its_own_server_lives_from_the_first_add_to_close():
    before = shards()
    with ReplayBuffer(3, NUMBER, CHOICE, None, n_steps=2, gamma=0.5) as buffer:
        with raises_naming(InvalidInputError, "empty"):
            buffer.sample(1)
        assert (buffer.size(), shards()) == (0, before)
        buffer.add(0, 1, 0, 2, False)
        assert rows(buffer) == {(0, 0, 1, 0, 2, 0.5)}  # rather than waiting for a second step
        for obs in range(1, 6):
            buffer.add(obs, obs + 1, 0, 2, False)
        assert rows(buffer) == {(3, 0, 5, 0, 3, 0.25), (4, 0, 6, 0, 3, 0.25)}
        assert (buffer.size(), len(shards() - before)) == (3, 1)
    assert shards() == before
    with raises_naming(ReplayError, "closed"):
        buffer.add(0, 1, 0, 0, False)


def test_a_dropped_buffer_stops_its_server():
    before = shards()
    buffer = ReplayBuffer(10, NUMBER, CHOICE, None)
    buffer.add(0, 1, 0, 0, False)
    assert shards() != before
    del buffer
    gc.collect()
    eventually(lambda: shards() == before)


@pytest.mark.slow
def test_reset_empties_it():
    before = shards()
    with ReplayBuffer(10, NUMBER, CHOICE, None) as buffer:
        buffer.add(0, 1, 0, 0, False)
        buffer.reset()
        assert (buffer.size(), shards()) == (0, before)
        buffer.add(1, 2, 0, 0, False)
        assert rows(buffer) == {(1, 0, 2, 0, 0)}


@pytest.mark.slow
def test_a_pickle_holds_the_transitions():
    """With large, compressed observations, so that episodes span the pages that are read."""
    space = spaces.Dict(picture=spaces.Box(0, 255, (100_000,), np.uint8), step=CHOICE)

    def seen(steps):
        return {"picture": np.repeat(steps[:, None], 100_000, 1).astype(np.uint8), "step": steps}

    def contents(buffer):
        found = set()
        for _ in range(12):
            obs, action, next_obs, *rest = buffer.sample(100)
            for each in (obs, next_obs):
                assert (each["picture"] == each["step"]).all()
            found |= set(map(tuple, np.hstack([obs["step"], action, next_obs["step"], *rest])))
        return found

    with ReplayBuffer(60, space, CHOICE, None, 2, n_steps=3, gamma=0.5) as buffer:
        for step in range(45):
            steps, done = np.array([step, 100 + step]), [step % 11 == 0, False]
            buffer.add(seen(steps), seen(steps + 1), steps, steps, done, None, [False, step == 44])
        with pickle.loads(pickle.dumps(buffer)) as restored:
            assert len(expected := contents(buffer)) == 60
            assert contents(restored) == expected
            restored.reset()
        assert buffer.size() == 30


def held_bytes(buffer):
    return buffer._flushed().learner.info("uniform").bytes


def peak_of(function, *arguments):
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("n_envs", "episode"), [(1, 800), (64, 20)])
def test_a_pickle_takes_about_the_buffers_own_room(tmp_path, n_envs, episode):
    shape, rng = (4, 84, 84), np.random.default_rng(0)
    space = spaces.Box(0, 255, shape, np.uint8)
    adds = 100_000_000 // (n_envs * np.prod(shape))
    obs = np.zeros((n_envs, *shape), np.uint8)
    obs[..., :3, :] = rng.integers(256, size=obs[..., :3, :].shape)  # scenery
    with ReplayBuffer(10**5, space, CHOICE, None, n_envs) as buffer:
        for step in range(1, adds + 1):
            next_obs, zeros = obs.copy(), np.zeros(n_envs, int)
            next_obs[..., 5:7, :] = rng.integers(256, size=obs[..., 5:7, :].shape)
            buffer.add(obs, next_obs, zeros, zeros, zeros + (step % episode == 0))
            obs = next_obs
        own, path = held_bytes(buffer), tmp_path / "buffer"
        with path.open("wb") as file:
            _, saving = peak_of(pickle.dump, buffer, file)
        with path.open("rb") as file:
            loaded, loading = peak_of(pickle.load, file)
        with loaded:
            assert own < 12e6
            assert path.stat().st_size < 1.2 * own
            assert max(saving, loading) < own + 40e6  # the frames are 100 MB
            assert loaded.size() == adds
            assert held_bytes(loaded) < 1.3 * own


def oldest_first(buffer):
    """The actions in the order of their eviction."""
    found = {}
    for page in read_pages(buffer._flushed().learner, "uniform", 0):
        found |= zip(page.positions().tolist(), page.columns()[-2].tolist(), strict=True)
    return [found[position] for position in sorted(found)]


@pytest.mark.slow
@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_a_copy_has_the_same_transitions_and_evicts_them_in_the_same_order(autoreset):
    """Endings and unreported resets fall anywhere in the pages, of which there are several."""
    space, rng = spaces.Box(0, 255, (300_000,), np.uint8), np.random.default_rng(0)

    def transitions(buffer):
        found = set()
        for _ in range(12):
            obs, action, next_obs, done, reward, _ = buffer.sample(50)
            found |= set(map(tuple, np.c_[obs[:, -1], action, next_obs[:, 0], done, reward]))
        return found

    with ReplayBuffer(45, space, CHOICE, None, 3, autoreset=autoreset) as buffer:
        obs = np.zeros((3, *space.shape), np.uint8)
        for step in range(25):
            at, ends = 3 * step + np.arange(3), rng.random((2, 3)) < 0.12
            next_obs = np.full_like(obs, at[:, None])
            buffer.add(obs, next_obs, at, at, ends[0], None, ends[1])
            obs = next_obs + (rng.random((3, 1)) < 0.1)
        with copy.deepcopy(buffer) as copied:
            assert len(expected := transitions(buffer)) == 45
            assert transitions(copied) == expected
            assert oldest_first(copied) == oldest_first(buffer)
            for each in (buffer, copied):
                for _ in range(4):
                    each.add(obs, obs + 1, at + 3, at, [False] * 3, None, [False] * 3)
            assert oldest_first(copied) == oldest_first(buffer)


def test_a_pickle_names_no_internal_class_and_a_later_format_is_refused():
    space = spaces.Dict(eye=spaces.Box(0, 255, (3000,), np.uint8), more=spaces.Dict(a=CHOICE))
    with ReplayBuffer(9, space, CHOICE, None, n_steps=2, gamma=0.5, table="mine") as buffer:
        buffer.add(space.sample(), space.sample(), 1, 2, True)
        buffer.note = "a script's own"
        saved = pickle.dumps(buffer)
        assert re.findall(rb"replay_[a-z_.]+", saved) == [b"replay_server.integrations.buffer"]
        with pickle.loads(saved) as loaded:
            assert_identical(loaded.sample(2), buffer.sample(2))
            public = [name for name in vars(buffer) if not name.startswith("_")]
            assert [vars(loaded)[name] for name in public] == [vars(buffer)[n] for n in public]
    state = ReplayBuffer(9, space, CHOICE, None).__getstate__()
    with raises_naming(InvalidInputError, "format 3", "format 2"):
        object.__new__(ReplayBuffer).__setstate__(state | {"format": 3})


@pytest.mark.slow
@pytest.mark.fresh_interpreters
def test_a_seeded_script_repeats_and_starts_no_process():
    script = """
        import sys, gymnasium, numpy as np, psutil
        from replay_server.integrations.buffer import ReplayBuffer
        np.random.seed(int(sys.argv[1]))
        space = gymnasium.spaces.Discrete(100)
        buffer = ReplayBuffer(100, space, space, None)
        for step in range(50):
            buffer.add(step, step + 1, step, 0, False)
        print(len(psutil.Process().children()), *buffer.sample(20).actions[:, 0])
    """
    runs = [run_python(script, seed).split() for seed in (1, 1, 2)]
    assert runs[0][1:] == runs[1][1:] != runs[2][1:]
    assert {children for children, *_ in runs} == {"0"}


@pytest.mark.slow
def test_a_worker_that_drops_its_buffer_ends_quietly():
    printed = run_python("""
        import gymnasium, logging, multiprocessing, sys
        from replay_server.integrations.buffer import ReplayBuffer
        logging.basicConfig(stream=sys.stdout)
        def work():
            space = gymnasium.spaces.Discrete(2)
            ReplayBuffer(9, space, space, None).add(0, 1, 0, 0, False)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        print(worker.exitcode)
    """)
    assert printed == "0\n"


@pytest.mark.slow
def test_missing_libraries_name_their_extras():
    printed = run_python("""
        import sys, gymnasium
        sys.modules.update(torch=None, stable_baselines3=None)
        from replay_server.integrations.buffer import ReplayBuffer
        space = gymnasium.spaces.Discrete(2)
        for code in ("ReplayBuffer(9, space, space)", "import replay_server.integrations.sb3"):
            try:
                exec(code)
            except ModuleNotFoundError as error:
                print(error)
    """)
    assert "replay-server[torch]" in printed
    assert "replay-server[sb3]" in printed


def test_a_table_that_holds_text_is_refused(make, actor, table):
    actor.insert_episode(table, episode(0, 1) | {"obs": ["go", "stop"]})
    with raises_naming(InvalidInputError, table, "obs text", "one shape"):
        make().sample(1)


@pytest.mark.table(ragged=["obs"])
def test_a_ragged_table_is_refused_before_anything_is_added(make, actor, table):
    with raises_naming(InvalidInputError, table, "ragged obs", "one shape"):
        make().add([0], [1], 0, 0, False)
    assert actor.info(table).inserted == 0


@pytest.mark.table(jpeg=["obs"])
def test_a_table_may_keep_the_pictures_as_jpeg(make):
    buffer = make(spaces.Box(0, 255, (3, 16, 16), np.uint8))
    dark, light = (np.full((1, 3, 16, 16), shade, np.uint8) for shade in (8, 200))
    buffer.add(dark, light, 0, 0, False)
    samples = buffer.sample(1)
    assert_identical([samples.observations, samples.next_observations], [dark, light])
