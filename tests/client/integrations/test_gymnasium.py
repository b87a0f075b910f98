"""`Record` stores what a Gymnasium environment played, and nothing else."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import Autoreset, TimeLimit
from gymnasium.wrappers.vector import DictInfoToList, TransformObservation

from replay_client import Episodes, InvalidInputError
from replay_client.integrations.gymnasium import Record
from tests.support import PATIENCE, assert_identical, map_leaves, raises_naming

pytestmark = pytest.mark.layouts(2)


class Careless(gym.Env):
    """Counts to 3 in one buffer, ignores its spaces' dtypes and wipes the action that it gets."""

    observation_space = spaces.Dict(
        count=spaces.Box(0, 9, (2,), np.float32),
        pair=spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Box(-9, 9, (2,), np.float32)

    def __init__(self):
        self.count, self.closed = np.zeros(2), False

    def observe(self):
        return {"count": self.count, "pair": (int(self.count[0]), [1, 0])}

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.observe(), {}

    def step(self, action):
        action[:] = [0, 0]
        self.count += 1
        # A vector environment keeps the last observation itself across its reset.
        ended = self.count[0] == 3
        obs = self.observe() | ({"count": self.count.copy()} if ended else {})
        return obs, 1, ended, False, {}

    def close(self):
        self.closed = True


def counts(*values):
    return {
        "count": np.float32([[value, value] for value in values]),
        "pair": (np.int64(values), np.int8([[1, 0]] * len(values))),
    }


def cart_pole():
    return gym.make("CartPole-v1", max_episode_steps=15)


def push(obs):
    """Depends on the observation alone, and lets some episodes fall and others run out of time."""
    return (np.asarray(obs)[..., 0] * 1e4).astype(np.int64) % 2


def stored_episodes(actor, learner, table):
    actor.flush()
    count = learner.info(table).episodes
    data = learner.sample(table, count, view=Episodes(), replace=False, timeout=PATIENCE).data
    return [
        {
            name: map_leaves(lambda leaf, n=n, end=length + (name == "obs"): leaf[n, :end], part)
            for name, part in data.items()
            if name not in ("length", "mask")
        }
        for n, length in enumerate(data["length"])
    ]


def played_alone(seed, steps):
    """CartPole's episodes, with no wrapper or writer. The last is cut after `steps` in all."""
    env, episodes = cart_pole(), []
    while steps:
        seen, rows, ended = [env.reset(seed=None if episodes else seed)[0]], [], False
        while steps and not ended:
            action, steps = push(seen[-1]), steps - 1
            obs, reward, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
            seen.append(obs)
            rows.append((action, np.float32(reward), terminated, truncated or not (ended or steps)))
        names = ("action", "reward", "terminated", "truncated")
        columns = map(np.array, zip(*rows, strict=True))
        episodes.append({"obs": np.array(seen), **dict(zip(names, columns, strict=True))})
    return episodes


def assert_same_episodes(stored, expected):
    endings = {bool(episode["terminated"][-1]) for episode in expected}
    assert endings == {True, False}
    stored, expected = (sorted(each, key=lambda e: e["obs"][0, 0]) for each in (stored, expected))
    assert_identical(stored, expected)


def test_a_plain_environment_is_stored_as_it_was_played(actor, learner, table):
    with Record(cart_pole(), actor, table) as env:
        assert isinstance(env, gym.Env)
        obs, _ = env.reset(seed=3)
        for _ in range(200):
            obs, _, terminated, truncated, _ = env.step(int(push(obs)))
            if terminated or truncated:
                obs, _ = env.reset()
    assert_same_episodes(stored_episodes(actor, learner, table), played_alone(3, 200))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_stores_the_episodes_of_its_environments_run_one_by_one(
    actor, learner, table, vector, mode
):
    # A fork would copy this process's gRPC threads' locks.
    options = {"context": "forkserver"} if vector is AsyncVectorEnv else {}
    makers = [lambda: gym.make("CartPole-v1", max_episode_steps=15)] * 3
    env = Record(vector(makers, autoreset_mode=mode, **options), actor, table)
    obs, _ = env.reset(seed=10)
    steps, ended = np.zeros(3, int), np.zeros(3, bool)
    for _ in range(100):
        steps += ~ended if mode is AutoresetMode.NEXT_STEP else 1
        obs, _, terminated, truncated, _ = env.step(push(obs))
        ended = terminated | truncated
        if mode is AutoresetMode.DISABLED and ended.any():
            obs, _ = env.reset(options={"reset_mask": ended})
    env.close()
    expected = [episode for n in range(3) for episode in played_alone(10 + n, steps[n])]
    assert_same_episodes(stored_episodes(actor, learner, table), expected)


def test_values_take_their_spaces_dtypes_and_outlive_a_careless_environment(actor, learner, table):
    env = Record(Careless(), actor, table)
    obs, _ = env.reset()
    for action in ([1, 2], np.float32([0.5, 1.5]), np.float64([2.5, 3])):
        obs, *_ = env.step(action, extras={"acted_on": obs["count"]})
    (episode,) = stored_episodes(actor, learner, table)
    assert_identical(episode["obs"], counts(0, 1, 2, 3))
    assert_identical(episode["action"], np.float32([[1, 2], [0.5, 1.5], [2.5, 3]]))
    assert_identical(episode["extras"], {"acted_on": np.float64([[0, 0], [1, 1], [2, 2]])})


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_vector_of_nested_spaces_with_shared_buffers(actor, learner, table, mode):
    env = Record(SyncVectorEnv([Careless] * 2, copy=False, autoreset_mode=mode), actor, table)
    env.reset()
    for actions in ([[1, 2], [1, 2]], np.full((2, 2), 0.5, np.float32), np.ones((2, 2))):
        env.step(actions)
    first, second = stored_episodes(actor, learner, table)
    assert_identical(first, second)
    assert_identical(first["obs"], counts(0, 1, 2, 3))
    assert_identical(first["action"], np.float32([[1, 2], [0.5, 0.5], [1, 1]]))


def counted(actor, learner, table):
    """What each stored episode of `Careless` counted."""
    return sorted(e["obs"]["pair"][0].tolist() for e in stored_episodes(actor, learner, table))


FIRST = {"reset_mask": np.array([True, False])}


def test_a_reset_mask_cuts_only_the_environments_that_it_picks(actor, learner, table):
    env = Record(SyncVectorEnv([Careless] * 2), actor, table)
    env.reset()
    env.step(np.ones((2, 2)))
    env.reset(options=dict(FIRST))
    env.step(np.ones((2, 2)))
    env.close()
    assert counted(actor, learner, table) == [[0, 1], [0, 1], [0, 1, 2]]


def test_an_ignored_reset_mask_joins_no_episodes_and_loses_no_step(actor, learner, table):
    env = Record(gym.make_vec("CartPole-v1", 3), actor, table)
    rng, played, ended, endings_at_resets = np.random.default_rng(0), [], np.zeros(3, bool), 0
    obs, _ = env.reset(seed=0)
    for step in range(200):
        next_obs, _, terminated, truncated, _ = env.step(rng.integers(2, size=3))
        played += np.hstack([obs, next_obs])[~ended].tolist()
        obs, ended = next_obs, terminated | truncated
        if step % 25 == 5 or (ended[1] and not endings_at_resets):
            endings_at_resets += ended[1]
            obs, _ = env.reset(options={"reset_mask": np.array([True, False, False])})
            ended[:] = False
    env.close()
    seen = [episode["obs"] for episode in stored_episodes(actor, learner, table)]
    stored = [row for obs in seen for row in np.hstack([obs[:-1], obs[1:]]).tolist()]
    assert endings_at_resets and sorted(stored) == sorted(played)
    assert all(np.abs(np.diff(obs[:, 1])).min() > 0.15 for obs in seen)  # every step is a push


class IgnoresMasks(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_ignored_reset_mask_shows_through_shared_buffers(actor, learner, table, mode):
    inner = SyncVectorEnv([Careless] * 2, copy=False, autoreset_mode=mode)
    env = Record(IgnoresMasks(inner), actor, table)
    for options in None, FIRST:
        env.reset(options=options)
        env.step(np.ones((2, 2)))
    env.close()
    assert counted(actor, learner, table) == [[0, 1]] * 4


def test_an_environment_that_ignored_one_mask_is_not_trusted_with_the_next(actor, learner, table):
    def blinking():
        env = gym.wrappers.FilterObservation(Careless(), ["count"])
        return gym.wrappers.TransformObservation(
            env, lambda obs: int(obs["count"][0]) % 2, spaces.Discrete(2)
        )

    env = Record(IgnoresMasks(SyncVectorEnv([blinking] * 2)), actor, table)
    env.reset()
    for steps in 1, 2, 1:  # after two steps, the observation is the first one again
        for _ in range(steps):
            env.step(np.ones((2, 2)))
        env.reset(options=FIRST)
    seen = sorted(episode["obs"].tolist() for episode in stored_episodes(actor, learner, table))
    assert seen == [[0, 1]] * 4 + [[0, 1, 0]] * 2


def test_noisy_observations_are_not_taken_for_an_ignored_mask(actor, learner, table):
    rng, inner = np.random.default_rng(0), SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 2)
    noisy = TransformObservation(inner, lambda obs: obs + rng.random(obs.shape, np.float32))
    env = Record(noisy, actor, table)
    for options in None, dict(FIRST):
        env.reset(options=options)
        env.step(np.ones(2, int))
    env.close()
    assert sorted(len(each["obs"]) for each in stored_episodes(actor, learner, table)) == [2, 2, 3]


class LikeEnvPool(VectorWrapper):
    """Has its batch size in `config`, and answers a mask with the chosen rows alone."""

    def __init__(self, batch_size):
        super().__init__(SyncVectorEnv([Careless] * 2))
        self.config, self.all_env_ids = {"batch_size": batch_size}, np.arange(2)

    @property
    def unwrapped(self):
        return self

    def reset(self, *, seed=None, options=None):
        rows = (options or {}).get("reset_mask", slice(None))
        obs, info = super().reset(seed=seed, options=options)
        return map_leaves(lambda leaf: leaf[rows], obs), info


def test_a_reset_may_return_only_the_rows_that_its_mask_picks(actor, learner, table):
    env = Record(LikeEnvPool(batch_size=2), actor, table)
    env.reset()
    env.step(np.ones((2, 2)))
    obs, _ = env.reset(options=dict(FIRST))
    assert len(obs["count"]) == 1
    env.step(np.ones((2, 2)))
    env.close()
    assert counted(actor, learner, table) == [[0, 1], [0, 1], [0, 1, 2]]


def test_a_pool_that_steps_only_some_environments_is_refused(actor, table):
    with raises_naming(InvalidInputError, "1 of its 2", "batch_size"):
        Record(LikeEnvPool(batch_size=1), actor, table)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_infos_as_a_list_over_environments_that_reset_themselves(actor, learner, table, mode):
    makers = [lambda: Autoreset(Careless())] * 2
    env = Record(DictInfoToList(SyncVectorEnv(makers, autoreset_mode=mode)), actor, table)
    env.reset()
    env.step(np.ones((2, 2)))
    env.reset(options=dict(FIRST))  # so that they end apart
    for _ in range(3):
        *_, infos = env.step(np.ones((2, 2)))
    env.close()
    begun = [[0, 1]] * (2 if mode is AutoresetMode.SAME_STEP else 1)
    assert type(infos) is list
    assert counted(actor, learner, table) == begun + [[0, 1, 2, 3]] * 2


class ResetsInTheSameStep(gym.Wrapper):
    def __init__(self, env, key):
        super().__init__(env)
        self.key = key

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info, (obs, _) = {self.key: obs}, self.env.reset()
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize(
    ("wrap", "calls"),
    [
        (lambda env: TimeLimit(Autoreset(env), 99), 9),
        (lambda env: ResetsInTheSameStep(env, "final_obs"), 7),
        (lambda env: ResetsInTheSameStep(env, "final_observation"), 7),
    ],
)
def test_a_plain_environment_that_resets_itself(actor, learner, table, wrap, calls):
    with Record(wrap(Careless()), actor, table) as env:
        env.reset()
        for _ in range(calls):
            env.step([0, 0])
    assert counted(actor, learner, table) == [[0, 1], [0, 1, 2, 3], [0, 1, 2, 3]]


@pytest.mark.table(kind="prioritized")
def test_a_late_priority_is_refused_in_a_call_that_only_resets(actor, table):
    env = Record(Autoreset(Careless()), actor, table, priority_lag=1)
    env.reset()
    for _ in range(3):
        env.step([0, 0], priority=1)
    with raises_naming(InvalidInputError, "Autoreset", "priority_lag"):
        env.step([0, 0], priority=1)


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0)
@pytest.mark.parametrize(("lag", "priorities"), [(0, [1, 3, 1]), (1, [None, 1, 3])])
def test_a_priority_reaches_its_step(actor, learner, table, lag, priorities):
    env = Record(Careless(), actor, table, priority_lag=lag)
    env.reset()
    for priority in priorities:
        env.step([0, 0], priority=priority)
    actor.flush()
    batch = learner.sample(table, 200, timeout=PATIENCE)
    chances = dict(zip(batch.data["obs"]["pair"][0], batch.probabilities, strict=True))
    assert chances[1] == pytest.approx(3 * chances[0])


def test_closing_ends_the_episode_and_the_environment_but_not_the_actor(actor, learner, table):
    with Record(Careless(), actor, table) as env:
        env.reset()
        env.step([0, 0])
    (episode,) = stored_episodes(actor, learner, table)
    assert env.unwrapped.closed
    assert episode["truncated"].tolist() == [True]


def test_a_refused_action_does_not_step_the_environment(actor, learner, table):
    env = Record(Careless(), actor, table)
    env.reset()
    with raises_naming(InvalidInputError, "action", "shape"):
        env.step([1, 2, 3])
    for _ in range(3):
        env.step([1, 2])
    assert_identical(stored_episodes(actor, learner, table)[0]["obs"], counts(0, 1, 2, 3))


def test_no_episode_spans_a_step_that_was_played_but_refused(actor, learner, table):
    env = Record(Careless(), actor, table)
    env.reset()
    env.step([0, 0])
    with raises_naming(InvalidInputError, "priority"):
        env.step([0, 0], priority=np.nan)
    with raises_naming(InvalidInputError, "reset"):
        env.step([0, 0])
    env.reset()
    env.step([0, 0])
    env.close()
    episodes = stored_episodes(actor, learner, table)
    assert_identical([episode["obs"] for episode in episodes], [counts(0, 1)] * 2)


def test_what_cannot_be_recorded_is_refused_at_once(actor, table):
    with raises_naming(InvalidInputError, "Env", "str"):
        Record("CartPole-v1", actor, table)
    wordy = Careless()
    wordy.observation_space = spaces.Dict(mission=spaces.Sequence(spaces.Discrete(9)))
    with raises_naming(InvalidInputError, "mission", "Sequence", "stack"):
        Record(wordy, actor, table)
    silent = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    silent.metadata = {}
    with raises_naming(InvalidInputError, "autoreset_mode"):
        Record(silent, actor, table)


@pytest.mark.parametrize("library", ["gymnasium", "pettingzoo"])
def test_a_missing_library_names_its_extra(library):
    code = f"import sys; sys.modules['{library}'] = None; import replay_client.integrations."
    result = subprocess.run([sys.executable, "-c", code + library], capture_output=True, text=True)
    assert f"pip install 'replay-server[{library}]'" in result.stderr.splitlines()[-1]
