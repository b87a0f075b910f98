"""Stable-Baselines3 on the drop-in buffer, and the code in docs/migrating.md."""

import contextlib
import copy
import pickle
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from replay_client import InvalidInputError
from tests.support import (
    ROOT,
    assert_identical,
    map_leaves,
    python_blocks,
    raises_naming,
    run_blocks,
)

torch = pytest.importorskip("torch")
sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common import buffers  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize  # noqa: E402

from benchmarks.studies import sb3 as study  # noqa: E402
from replay_server.integrations.sb3 import ReplayBuffer  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.layouts(2), pytest.mark.timeout(600)]
torch.set_num_threads(1)

PAGE = ROOT / "docs" / "migrating.md"
VECTOR = spaces.Box(-5, 5, (3,))
PICTURE = spaces.Box(0, 255, (1, 48, 48), np.uint8)
SPACES = {
    "box": (VECTOR, spaces.Box(-1, 1, (2,))),
    "float64": (spaces.Box(-5, 5, (2, 2), np.float64), spaces.Box(-1, 1, (2, 3), np.float64)),
    "discrete": (spaces.Discrete(3), spaces.Discrete(4)),
    "multi": (spaces.MultiBinary(3), spaces.MultiDiscrete([3, 4])),
    "picture": (PICTURE, spaces.Discrete(4)),
    "dict": (spaces.Dict(at=VECTOR, eye=PICTURE, room=spaces.Discrete(3)), spaces.Discrete(4)),
}


class Noise(gymnasium.Env):
    """Random observations and endings, and a rare large reward for VecNormalize to clip."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        action_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.12).tolist()
        reward = self.np_random.normal() ** 3
        return self.observation_space.sample(), reward, terminated, truncated, {}


class Signs(gymnasium.Env):
    """Pays 1 a step for the sign of a cue, which is hard to read until it is normalized."""

    observation_space = spaces.Dict(cue=spaces.Box(0, 2000, (1,)), room=spaces.Discrete(3))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward = float((np.ravel(action)[0] > 0) == (self.sign > 0))
        self.steps += 1
        return self.observe(), reward, False, self.steps == 10, {}

    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        return {"cue": np.float32([1000 + self.sign]), "room": self.np_random.integers(3)}


def fill(env, both, steps):
    """Adds as Stable-Baselines3 does. The last step is a timeout, so that all are drawable."""
    obs = env.reset()
    for step in range(1, steps + 1):
        action = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        following, reward, done, infos = env.step(action)
        next_obs = copy_of(following)
        for index in np.flatnonzero(done):
            last = infos[index]["terminal_observation"]
            for array, row in zip(parts(next_obs), parts(last), strict=True):
                array[index] = row
        if step == steps:
            done, infos = np.ones_like(done), [{"TimeLimit.truncated": True}] * len(done)
        for buffer in both:
            buffer.add(copy_of(obs), copy_of(next_obs), action, reward, done, infos)
        obs = following


def copy_of(obs):
    return {key: obs[key].copy() for key in obs} if isinstance(obs, dict) else obs.copy()


def parts(value):
    return [value[key] for key in sorted(value)] if isinstance(value, dict) else [value]


def contents(buffer, env=None):
    """A sample's type, dtypes and shapes, and the bits of each distinct transition in it."""
    sample = buffer.sample(1500, env=env)
    tensors = [tensor for field in sample if field is not None for tensor in parts(field)]
    rows = np.hstack([tensor.numpy().reshape(1500, -1).view(np.uint8) for tensor in tensors])
    layout = [(tensor.dtype, tensor.shape, tensor.is_contiguous()) for tensor in tensors]
    return type(sample), layout, {row.tobytes() for row in rows}


def noise(name, n_envs):
    return make_vec_env(lambda: Noise(*SPACES[name]), n_envs, seed=0)


def normalizer(env):
    keys = ["at"] if isinstance(env.observation_space, spaces.Dict) else None
    normalized = VecNormalize(env, clip_obs=1.2, clip_reward=0.5, norm_obs_keys=keys)
    normalized.reset()
    for _ in range(20):
        normalized.step(np.array([env.action_space.sample() for _ in range(env.num_envs)]))
    return normalized


@pytest.mark.parametrize(
    ("name", "n_envs", "n_steps"),
    [*((name, 3, 1) for name in SPACES), ("box", 1, 1), ("box", 3, 3), ("discrete", 1, 4)],
)
def test_samples_are_those_of_its_own_buffers(server, table, name, n_envs, n_steps):
    env, own, options = noise(name, n_envs), buffers.ReplayBuffer, {}
    if name == "dict":
        own = buffers.DictReplayBuffer
    if n_steps > 1:
        own, options = buffers.NStepReplayBuffer, {"n_steps": n_steps, "gamma": 0.5}
    arguments = 1000, env.observation_space, env.action_space, "cpu", n_envs
    theirs = own(*arguments, **options)
    with ReplayBuffer(*arguments, **options, address=server.address, table=table) as ours:
        fill(env, [ours, theirs], 60 // n_envs)
        expected = contents(theirs)
        assert len(expected[2]) == 60
        assert contents(ours) == expected
        if name in ("box", "float64", "dict"):
            normalized = normalizer(env)
            assert contents(ours, normalized) == contents(theirs, normalized) != expected


def test_a_full_buffer_keeps_what_its_own_keeps():
    env = noise("box", 3)
    arguments = 50, env.observation_space, env.action_space, "cpu", 3
    theirs = buffers.ReplayBuffer(*arguments)
    with ReplayBuffer(*arguments) as ours:
        for steps in (5, 40):
            fill(env, [ours, theirs], steps)
            assert contents(ours) == contents(theirs)
            assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)


@pytest.mark.parametrize(
    ("algorithm", "actions", "options"),
    [
        ("DQN", spaces.Discrete(2), {}),
        ("DQN", spaces.Discrete(2), {"n_steps": 2, "gamma": 0.3}),
        ("SAC", spaces.Box(-3, 3, (1,)), {}),
        ("TD3", spaces.Box(-3, 3, (1,)), {}),
    ],
)
def test_agents_learn_from_normalized_dicts(server, table, algorithm, actions, options):
    env = VecNormalize(make_vec_env(lambda: Signs(actions), 4), norm_obs_keys=["cue"])
    model = getattr(sb3, algorithm)(
        "MultiInputPolicy",
        env,
        learning_rate=0.003,
        learning_starts=400,
        batch_size=64,
        gamma=0.3,
        train_freq=1,
        policy_kwargs={"net_arch": [32]},
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"address": server.address, "table": table, **options},
        seed=0,
    )
    with model.replay_buffer:
        model.learn(1400)
    mean, _ = evaluate_policy(model, env, 20)
    assert mean > 9  # guessing gets 5


def test_sac_trains_with_a_box_of_integers(server, table):
    env = Signs(spaces.Box(0, 10, (2,), np.int32))
    buffer = {"address": server.address, "table": table}
    model = sb3.SAC(
        "MultiInputPolicy",
        env,
        learning_starts=10,
        batch_size=4,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=buffer,
        seed=0,
    )
    with model.replay_buffer:
        model.learn(15)
        assert model.replay_buffer.sample(100).actions.frac().any()


def test_a_model_and_its_buffer_are_saved_and_loaded(tmp_path):
    model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=80, replay_buffer_class=ReplayBuffer)
    with model.replay_buffer:
        model.learn(120)
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        expected = contents(model.replay_buffer)[1]
        kept = set.union(*(contents(model.replay_buffer)[2] for _ in range(2)))

    loaded = sb3.DQN.load(tmp_path / "model", model.env)
    assert (type(loaded.replay_buffer), loaded.replay_buffer.size()) == (ReplayBuffer, 0)
    loaded.load_replay_buffer(tmp_path / "buffer")
    with loaded.replay_buffer as buffer:
        assert contents(buffer)[1] == expected
        assert set.union(*(contents(buffer)[2] for _ in range(2))) == kept
        loaded.learn(40, reset_num_timesteps=False)
        assert len(contents(buffer)[2] & kept) == 40


ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def arrays(buffer):
    return {name: getattr(buffer, name) for name in ARRAYS}


@pytest.mark.parametrize(
    ("name", "n_envs"),
    [("dict", 3), ("float64", 1), ("discrete", 2), ("multi", 2)],
)
def test_its_arrays_are_those_of_its_own_buffers(name, n_envs):
    env, own = noise(name, n_envs), buffers.DictReplayBuffer if name == "dict" else None
    arguments = 50, env.observation_space, env.action_space, "cpu", n_envs
    theirs = (own or buffers.ReplayBuffer)(*arguments)

    def compare(ours):
        assert_identical(arrays(ours), arrays(theirs))
        for fact in ("pos", "full", "buffer_size", "obs_shape", "action_dim", "device"):
            assert getattr(ours, fact) == getattr(theirs, fact)

    def jump(ours):
        """Steps that no ending explains, so the table truncates them, and `dones` must not."""
        rows = [map_leaves(lambda ring: ring[:3].copy(), each) for each in arrays(theirs).values()]
        for index in (2, 0, 1):
            for buffer in (ours, theirs):
                added = map_leaves(lambda ring: ring[index], rows[:4])  # noqa: B023
                buffer.add(*added, np.zeros(n_envs), [{}] * n_envs)

    with ReplayBuffer(*arguments) as ours:
        compare(ours)
        for steps in (5, 60):
            fill(env, [ours, theirs], steps)
            jump(ours)
            compare(ours)
        with pickle.loads(pickle.dumps(ours)) as loaded:
            compare(loaded)
            fill(env, [loaded, theirs], 7)
            compare(loaded)
        ours.reset()
        assert not any(part.any() for ring in arrays(ours).values() for part in parts(ring))


def test_one_buffer_extends_another_and_the_arrays_refuse_writes():
    env = noise("box", 2)
    arguments = 20, env.observation_space, env.action_space, "cpu", 2
    with ReplayBuffer(*arguments) as first, ReplayBuffer(*arguments) as second:
        fill(env, [first], 10)
        infos = [[{"TimeLimit.truncated": late} for late in row] for row in first.timeouts]
        second.extend(*(getattr(first, name) for name in ARRAYS[:5]), infos)
        assert_identical(arrays(second), before := copy.deepcopy(arrays(first)))
        assert first.to_torch(first.rewards).tolist() == before["rewards"].tolist()
        assert first.swap_and_flatten(first.observations).shape == (20, 3)
        assert first.rewards is first.rewards  # or a loop over its rows would copy it each time

        for name in ARRAYS:
            with raises_naming(ValueError, "read-only"):
                getattr(first, name)[9] = 1
        for name in (*ARRAYS, "pos", "full"):
            with raises_naming(AttributeError, name):
                setattr(first, name, 0)
        assert_identical(arrays(first), before)


@pytest.mark.parametrize("shared", [False, True])
def test_learning_again_with_optimize_memory_usage_keeps_true_transitions(server, table, shared):
    model = sb3.TD3(
        "MlpPolicy",
        "Pendulum-v1",
        buffer_size=100,
        learning_starts=25,
        batch_size=4,
        policy_kwargs={"net_arch": [4]},
        optimize_memory_usage=True,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"address": server.address, "table": table} if shared else {},
    )
    with model.replay_buffer as buffer:
        model.learn(10).learn(10, reset_num_timesteps=False)
        with pytest.warns(UserWarning, match="last trajectory"):
            model.learn(10)
        drawn = buffer.sample(1000)
        assert (buffer.size(), drawn.dones.sum(), buffer.dones.sum()) == (30, 0, 0)
        # Pendulum turns by at most 0.4 a step, which a step that spans the reset would not.
        assert (drawn.next_observations - drawn.observations)[:, :2].norm(dim=1).max() < 0.41
        assert hasattr(buffer, "observations") != shared


def test_none_of_its_own_arrays_are_made():
    tracemalloc.start()
    buffer = ReplayBuffer(100_000, PICTURE, spaces.Discrete(4))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000_000  # they would take 460 MB
    assert buffer.size() == 0


def test_what_it_cannot_do_is_said():
    def dqn(**options):
        return sb3.DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, **options)

    with pytest.warns(UserWarning, match="n_steps=3.*replay_buffer_kwargs"):
        dqn(n_steps=3)
    with raises_naming(InvalidInputError, "n_steps", "gamma"):
        dqn(replay_buffer_kwargs={"n_steps": 3})
    with raises_naming(InvalidInputError, "n_sampled_goal", "sb3.HerReplayBuffer"):
        dqn(replay_buffer_kwargs={"n_sampled_goal": 4})
    with raises_naming(AttributeError, "next_step", "sample"):
        _ = dqn(replay_buffer_kwargs={"autoreset": "next_step"}).replay_buffer.observations
    with raises_naming(InvalidInputError, "device", "abacus"):
        ReplayBuffer(10, VECTOR, VECTOR, "abacus")


def test_the_documented_script():
    names = run_blocks(python_blocks(PAGE, "In a CleanRL-style script"))
    with names["rb"]:
        obs, next_obs = names["data"].observations, names["data"].next_observations
        torch.testing.assert_close(next_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1])
        assert names["rb"].sample(5000).rewards.min() == 1  # a stored reset would have 0


def test_the_documented_model():
    model = run_blocks(python_blocks(PAGE, "In Stable-Baselines3"))["model"]
    with model.replay_buffer as buffer:
        assert buffer.size() == model.num_timesteps > model.learning_starts
        assert buffer.sample(100).discounts.min() == pytest.approx(model.gamma**3)


def test_the_study_reports_both_buffers(tmp_path, monkeypatch, capsys):
    chart = tmp_path / "curves.svg"
    monkeypatch.setattr(
        "sys.argv", ["", "--seeds=1", "--steps=200", "--loops=5", f"--chart={chart}"]
    )
    monkeypatch.setattr(study, "EVALUATION_EPISODES", 1)
    with contextlib.suppress(SystemExit):  # It exits on a missed target, and this run is noise.
        study.main()
    printed = capsys.readouterr().out
    returns = [line.split(" | ")[2] for line in printed.splitlines() if " | 0 | " in line]
    assert [-2000 < float(each.replace(",", "")) < 0 for each in returns] == [True, True]
    assert "replay-server" in chart.read_text(encoding="utf-8")
