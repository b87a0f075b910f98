"""The drop-in HerReplayBuffer beside Stable-Baselines3's own, on the same steps."""

import collections
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import chi2_contingency

from replay_client import InvalidInputError, ReplayError
from tests.support import (
    PATIENCE,
    ROOT,
    assert_identical,
    eventually,
    python_blocks,
    raises_naming,
    run_blocks,
)
from tests.support.frequencies import SIGNIFICANCE

torch = pytest.importorskip("torch")
sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common.envs import BitFlippingEnv  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv  # noqa: E402
from stable_baselines3.her import GoalSelectionStrategy  # noqa: E402

from benchmarks.checks import WrongResultError  # noqa: E402
from benchmarks.studies import her as study  # noqa: E402
from benchmarks.studies.racing import Scale  # noqa: E402
from replay_server.integrations import _infos  # noqa: E402
from replay_server.integrations.sb3 import HerReplayBuffer  # noqa: E402
from tests.server.integrations.test_sb3 import arrays, copy_of, normalizer, parts  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.layouts(2), pytest.mark.timeout(600)]
torch.set_num_threads(1)

DRAWS = 20_000
NO_EPISODE = "Unable to sample before the end of the first episode"
GOALS = {  # a space, and the goal in it for a number
    "box": (spaces.Box(-999, 999, (2,)), lambda n: np.float32([n, -n])),
    "float64": (spaces.Box(-999, 999, (1, 2), np.float64), lambda n: np.array([[n, n / 3]])),
    "discrete": (spaces.Discrete(256), np.int64),
    "binary": (spaces.MultiBinary(8), lambda n: np.unpackbits(np.uint8([n])).astype(np.int8)),
}


class Counter(gymnasium.Env):
    """Achieves a new goal at every step. Episodes terminate or time out, after 1 to 5 steps."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, goals, first):
        space, self.goal = GOALS[goals]
        self.observation_space = spaces.Dict(
            at=spaces.Box(0, 999, (1,)), achieved_goal=space, desired_goal=space
        )
        self.count, self.episodes, self.asked = 80 * first, first, None
        self.unpicklable = threading.Lock()

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.left = (1, 4, 2, 5, 3)[self.episodes % 5]
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        info = {"bonus": np.float32([self.count])} if self.count % 2 else {"note": "none"}
        ended, late = not self.left, bool(self.episodes % 2)
        return self.observe(), self.count / 7, ended and not late, ended and late, info

    def observe(self):
        self.count += 1
        goals = self.goal(self.count % 250), self.goal(250 + self.episodes % 5)
        return {"at": np.float32([self.count]), "achieved_goal": goals[0], "desired_goal": goals[1]}

    def compute_reward(self, achieved, desired, infos):
        self.asked = [(each.dtype, each.shape) for each in (achieved, desired)], type(infos)
        one, other = (each.reshape(len(each), -1).astype(float) for each in (achieved, desired))
        bonus = [info.get("bonus", [0])[0] for info in infos]
        return (one - 3 * other) @ np.arange(1, one.shape[1] + 1) + bonus


class Pair:
    """Both buffers, and the environments that fill them."""

    def __init__(self, goals="box", n_envs=3, size=1000, where=None, **options):
        np.random.seed(0)  # noqa: NPY002
        self.env = DummyVecEnv([lambda n=n: Counter(goals, n) for n in range(n_envs)])
        arguments = size, self.env.observation_space, self.env.action_space, self.env, "cpu", n_envs
        self.theirs = sb3.HerReplayBuffer(*arguments, **options)
        self.ours = HerReplayBuffer(*arguments, **options, **(where or {}))
        self.obs = self.env.reset()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ours.close()

    def play(self, steps):
        for _ in range(steps):
            action = np.sin(self.obs["at"] * np.float32([1, 2]))
            following, reward, done, infos = self.env.step(action)
            next_obs = copy_of(following)
            for index in np.flatnonzero(done):
                for key, last in infos[index]["terminal_observation"].items():
                    next_obs[key][index] = last
            for buffer in self.ours, self.theirs:
                buffer.add(copy_of(self.obs), copy_of(next_obs), action, reward, done, infos)
            self.obs = following

    def compare(self, normalized=None):
        """The same dtypes, the same rows to the bit, and the same chance of each."""
        layout, ours = tally(self.ours, normalized)
        asked = self.env.envs[0].asked
        their_layout, theirs = tally(self.theirs, normalized)
        assert layout == their_layout
        assert ours.keys() == theirs.keys(), "the rows differ"
        if len(ours) > 1:
            fit = chi2_contingency([[each[row] for row in sorted(ours)] for each in (ours, theirs)])
            assert fit.pvalue > SIGNIFICANCE, "the frequencies differ"
        assert asked == self.env.envs[0].asked


def tally(buffer, normalized=None):
    sample = buffer.sample(DRAWS, env=normalized)
    tensors = [tensor for field in sample if field is not None for tensor in parts(field)]
    rows = np.hstack([tensor.numpy().reshape(DRAWS, -1).view(np.uint8) for tensor in tensors])
    layout = type(sample), [(each.dtype, each.shape, each.is_contiguous()) for each in tensors]
    return layout, collections.Counter(map(bytes, rows))


@pytest.mark.parametrize(
    ("goals", "n_envs", "options"),
    [
        ("box", 3, {}),
        ("box", 1, {"goal_selection_strategy": "FINAL", "n_sampled_goal": 1}),
        ("float64", 2, {"goal_selection_strategy": GoalSelectionStrategy.EPISODE}),
        ("discrete", 3, {"copy_info_dict": True, "n_sampled_goal": 2}),
        ("binary", 3, {"handle_timeout_termination": False}),
    ],
)
def test_samples_are_those_of_the_original(server, table, goals, n_envs, options):
    with Pair(goals, n_envs, where={"address": server.address, "table": table}, **options) as pair:
        pair.play(13)  # which leaves episodes open
        pair.compare()
        if goals in ("box", "float64"):
            pair.compare(normalizer(pair.env))


class Skewed(sb3.HerReplayBuffer):
    """One time in ten, its future goal is the episode's last."""

    def _sample_goals(self, steps, envs):
        goals = super()._sample_goals(steps, envs)
        self.goal_selection_strategy = GoalSelectionStrategy.FINAL
        goals[::10] = super()._sample_goals(steps[::10], envs[::10])
        return goals


@pytest.mark.parametrize("fault", [{"her_ratio": 0.75}, {"__class__": Skewed}])
def test_the_comparison_notices_a_slightly_wrong_distribution(server, table, fault):
    with Pair(n_envs=1, where={"address": server.address, "table": table}) as pair:
        pair.play(13)
        for name, value in fault.items():
            setattr(pair.theirs, name, value)
        with pytest.raises(AssertionError, match="the frequencies differ"):
            pair.compare()


def test_as_many_rows_are_relabelled_and_they_come_last(server, table):
    for goals, size in (4, 1), (4, 5), (4, 256), (2, 3), (5, 6), (6, 7), (0, 9):
        with Pair(where={"address": server.address, "table": table}, n_sampled_goal=goals) as pair:
            pair.env.envs[0].compute_reward = lambda achieved, *_: np.zeros((len(achieved), 1))
            pair.play(5)
            ours, theirs = (each.sample(size).rewards == 0 for each in (pair.ours, pair.theirs))
            assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_a_full_buffer_drops_whole_episodes_as_the_original_does(strategy):
    with Pair(size=36, goal_selection_strategy=strategy) as pair:
        pair.play(11)
        for _ in range(6):
            pair.play(1)
            pair.compare()
        assert_identical(arrays(pair.ours), arrays(pair.theirs))
        assert (pair.ours.size(), pair.ours.pos) == (pair.theirs.size(), pair.theirs.pos)


@pytest.mark.parametrize("shared", [False, True])
def test_it_raises_until_an_episode_has_ended(server, table, shared):
    with Pair(
        n_envs=1, where={"address": server.address, "table": table} if shared else {}
    ) as pair:
        for steps in 0, 2:
            pair.play(steps)
            for buffer in pair.ours, pair.theirs:
                with raises_naming(RuntimeError, NO_EPISODE, "learning_starts"):
                    buffer.sample(4)
        for buffer in pair.ours, pair.theirs:
            with pytest.warns(UserWarning, match="last trajectory"):
                buffer.truncate_last_trajectory()
            buffer.truncate_last_trajectory()
        pair.compare()
        pair.play(5)
        pair.compare()
    with raises_naming(ReplayError, "closed"):
        pair.ours.sample(4)


def test_few_draws_are_needed_when_nearly_all_steps_have_lost_their_start(monkeypatch):
    class Judge:
        calls = 0

        def env_method(self, name, achieved, desired, infos, indices):
            self.calls += 1
            return [np.zeros(len(achieved))]

    draws, draw = [], HerReplayBuffer._relabelled
    monkeypatch.setattr(HerReplayBuffer, "_relabelled", lambda *a: draws.append(a) or draw(*a))
    box, judge = spaces.Box(-1, 1, (1,)), Judge()
    space = spaces.Dict(achieved_goal=box, desired_goal=box)
    obs = dict.fromkeys(space, np.zeros((8, 1), np.float32))
    with HerReplayBuffer(8 * 90, space, box, judge, "cpu", 8) as buffer:
        for step in range(1, 102):  # long episodes end at 100, and then one of a single step
            done = np.arange(8) < {100: 8, 101: 1}.get(step, 0)
            buffer.add(obs, obs, np.full((8, 1), step, np.float32), np.zeros(8), done, [{}] * 8)
        assert buffer.sample(64).actions.tolist() == [[101]] * 64
    assert judge.calls == 1
    assert len(draws) < 20


def test_it_raises_once_every_ended_episode_has_lost_its_start_or_was_reset():
    with Pair(n_envs=1, size=5) as pair:
        pair.play(4 + 2 + 3)
        pair.compare()
        pair.play(1)
        for buffer in pair.ours, pair.theirs:
            with raises_naming(RuntimeError, NO_EPISODE):
                buffer.sample(4)
        pair.play(1)
        pair.ours.sample(4)
        pair.ours.reset()
        with raises_naming(RuntimeError, NO_EPISODE):
            pair.ours.sample(4)


@pytest.mark.table(min_size=8)
def test_a_second_buffer_draws_what_the_first_wrote_with_its_infos(server, table):
    options = {"where": {"address": server.address, "table": table}, "copy_info_dict": True}
    with Pair(n_envs=1, **options) as pair:
        pair.play(6)
        with raises_naming(RuntimeError, NO_EPISODE, "needs 8"):
            pair.ours.sample(4)
        pair.play(5)
    with Pair(n_envs=1, **options) as second:
        second.theirs = pair.theirs
        second.theirs.env = second.env
        second.compare()


@pytest.mark.table(samples_per_insert=1, tolerance=20, min_size=1)
def test_it_waits_for_a_tables_ratio(server, table, learner):
    where = {"address": server.address, "table": table}
    with ThreadPoolExecutor() as pool, Pair(n_envs=1, where=where) as pair:
        pair.play(4)
        drawn = pool.submit(lambda: [pair.ours.sample(10) for _ in range(4)])
        eventually(lambda: learner.info(table).waiting)
        assert not drawn.done()
        pair.play(20)
        assert len(drawn.result(PATIENCE)) == 4


def test_a_saved_buffer_goes_on_as_the_original_does():
    with Pair(size=36, copy_info_dict=True) as pair:
        pair.play(14)
        with pair.ours:
            pair.ours, pair.theirs = pickle.loads(pickle.dumps([pair.ours, pair.theirs]))
        with raises_naming(InvalidInputError, "set_env"):
            pair.ours.sample(4)
        for buffer in pair.ours, pair.theirs:
            buffer.set_env(pair.env)
            with pytest.warns(UserWarning, match="last trajectory"):
                buffer.truncate_last_trajectory()
        for steps in 0, 7:
            pair.play(steps)
            pair.compare()
            assert_identical(arrays(pair.ours), arrays(pair.theirs))


@pytest.mark.parametrize(
    ("algorithm", "options", "truncate"),
    [
        ("DQN", {"discrete_obs_space": True}, True),
        ("SAC", {"continuous": True}, False),
        ("TD3", {"continuous": True, "image_obs_space": True, "channel_first": False}, True),
    ],
)
@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_a_model_and_its_buffer_are_saved_and_loaded(tmp_path, algorithm, options, truncate):
    kind, env = getattr(sb3, algorithm), BitFlippingEnv(4, **options)
    model = kind(
        "MultiInputPolicy",
        env,
        learning_starts=10,
        batch_size=4,
        policy_kwargs={"net_arch": [4]},
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"n_sampled_goal": 2, "copy_info_dict": True},
        seed=0,
    )
    with model.replay_buffer:
        model.learn(16)
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        expected = arrays(model.replay_buffer)["observations"]

    loaded = kind.load(tmp_path / "model", env)
    assert (type(loaded.replay_buffer), loaded.replay_buffer.size()) == (HerReplayBuffer, 0)
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=truncate)
    with loaded.replay_buffer as buffer:
        assert_identical(buffer.observations, expected)
        loaded.learn(8, reset_num_timesteps=False)
        assert (buffer.size(), buffer.n_sampled_goal) == (24, 2)


def test_infos_keep_their_types():
    info = {
        "arrays": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(1.5), np.zeros((0, 2))],
        "scalars": (np.float64(0.1), np.bool_(True), np.str_("é"), 2**70, float("inf"), True, None),
        "dict": {3: "text", (1, 2): {"array": [], "tuple": {}}},
    }
    assert repr(_infos.from_texts(_infos.to_texts([info, {}], 2)).tolist()) == repr([info, {}])


def test_what_it_cannot_do_is_said():
    env = DummyVecEnv([lambda: BitFlippingEnv(3)])

    def made(space=env.observation_space, **options):
        return HerReplayBuffer(10, space, env.action_space, env, **options)

    with raises_naming(InvalidInputError, "goal_selection_strategy", "'past'"):
        made(goal_selection_strategy="past")
    with raises_naming(InvalidInputError, "n_sampled_goal", "-1"):
        made(n_sampled_goal=-1)
    unlike = spaces.Dict(achieved_goal=GOALS["box"][0], desired_goal=GOALS["binary"][0])
    for space in spaces.Discrete(3), spaces.Dict(achieved_goal=spaces.Discrete(3)), unlike:
        with raises_naming(InvalidInputError, "achieved_goal", "desired_goal"):
            made(space)
    with made(copy_info_dict=True) as buffer:
        step = env.reset(), env.reset(), [0], [0.0], [True]
        with raises_naming(InvalidInputError, "infos[0]['seen'][1]", "set"):
            buffer.add(*step, [{"seen": [1, set()]}])
        with raises_naming(InvalidInputError, "copy_info_dict", "None"):
            buffer.add(*step)
        with raises_naming(InvalidInputError, "batch_size"):
            buffer.sample(0)
        assert buffer.size() == 0


def test_the_documented_model():
    model = run_blocks(python_blocks(ROOT / "docs" / "migrating.md", "With hindsight"))["model"]
    with model.replay_buffer as buffer:
        drawn = buffer.sample(1000)
        reached = drawn.next_observations["achieved_goal"] == drawn.observations["desired_goal"]
        assert (drawn.rewards[:, 0] == 0).tolist() == reached.all(dim=1).tolist()
        assert reached.all(dim=1).sum() > 100


def test_dqn_learns_to_flip_bits_only_with_hindsight():
    assert study.train(HerReplayBuffer, bits=12, steps=8000, seed=0) > 0.6
    assert study.train(None, bits=12, steps=8000, seed=0) < 0.2


def test_a_tiny_race_checks_what_it_draws(monkeypatch):
    """Its figures are noise at this scale."""
    scale = Scale(rounds=1, seconds=0.01)
    _, targets = study.speed(1000, scale)
    assert [target.wanted for target in targets] == ["at least 1"] * 2
    monkeypatch.setattr(study.Robot, "compute_reward", lambda _, goals, *__: -np.ones(len(goals)))
    with pytest.raises(WrongResultError, match="reward"):
        list(study.speed(1000, scale))
