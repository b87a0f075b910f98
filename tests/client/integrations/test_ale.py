"""Real Atari games: frames are stored once, and come back as the stacks that were played."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit
from gymnasium.wrappers.vector import DictInfoToList

from replay_client import Episodes, InvalidInputError, Transitions
from replay_client.integrations.gymnasium import Record
from tests.support import PATIENCE, assert_identical, raises_naming

pytestmark = pytest.mark.layouts(2)
gym.register_envs(ale_py)

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def assert_stored(actor, learner, table, played, view):
    """Require that the table's transitions are those `played`, in any order."""
    actor.flush()
    assert learner.info(table).size == len(played)
    data = learner.sample(table, len(played), view=view, replace=False, timeout=PATIENCE).data
    drawn = zip(*(data[name] for name in NAMES), strict=True)

    def ordered(rows):
        return sorted(rows, key=lambda row: [np.asarray(value).tobytes() for value in row])

    assert_identical(ordered(drawn), ordered(played))


@pytest.mark.parametrize(
    ("game", "limit"),
    [("Breakout", 30), pytest.param("SpaceInvaders", 150, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_drawn_stacks_equal_frame_stack_observation(actor, learner, table, game, limit):
    frames = AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1), terminal_on_life_loss=True)
    played, rng = [], np.random.default_rng(0)
    with FrameStackObservation(Record(TimeLimit(frames, limit), actor, table), 4) as env:
        for episode in range(6):
            (obs, _), ended = env.reset(seed=episode), False
            while not ended:
                action = rng.integers(env.action_space.n)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                played.append((obs, action, np.float32(reward), next_obs, terminated, truncated))
                obs, ended = next_obs, terminated or truncated
    assert {row[4:] for row in played} >= {(True, False), (False, True)}
    assert_stored(actor, learner, table, played, Transitions(frame_stack=4))


def breakout(mode):
    return AtariVectorEnv(
        "breakout", 2, autoreset_mode=mode, stack_num=1, max_num_frames_per_episode=160
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_ales_own_vector_environment(actor, learner, table, mode):
    inner = breakout(mode)
    # Making another in the other mode overwrites the metadata of the first.
    breakout(MODES[mode is MODES[0]]).close()
    env = Record(inner, actor, table)
    played, rng, endings = [], np.random.default_rng(0), 0
    (obs, _), restarting = env.reset(seed=0), np.zeros(2, bool)
    for _ in range(130):
        actions = rng.integers(4, size=2)
        next_obs, rewards, terminated, truncated, info = env.step(actions)
        ended = terminated | truncated
        for n in np.flatnonzero(~restarting):
            last = info["final_obs"] if ended[n] and mode is AutoresetMode.SAME_STEP else next_obs
            row = (obs, actions, np.float32(rewards), last, terminated, truncated)
            played.append(tuple(column[n].copy() for column in row))
        obs, endings = next_obs, endings + ended.sum()
        restarting = ended & (mode is AutoresetMode.NEXT_STEP)
    assert endings >= 4
    assert_stored(actor, learner, table, played, Transitions())
    env.close()


@pytest.mark.slow
def test_ale_keeps_to_a_reset_mask_and_gives_last_frames_in_a_list(actor, learner, table):
    env = Record(DictInfoToList(breakout(AutoresetMode.SAME_STEP)), actor, table)
    env.reset(seed=0)
    fire, steps, ended = np.ones(2, int), 1, False
    env.step(fire)
    env.reset(options={"reset_mask": np.array([True, False])})
    while not ended:
        _, _, terminated, truncated, infos = env.step(fire)
        steps, ended = steps + 1, terminated[1] or truncated[1]
    env.close()
    actor.flush()
    count = learner.info(table).episodes
    data = learner.sample(table, count, view=Episodes(), replace=False, timeout=PATIENCE).data
    assert data["length"].max() == steps
    assert_identical(data["obs"][data["length"].argmax(), steps], infos[1]["final_obs"])


def test_a_vector_that_steps_only_some_environments_is_refused(actor, table):
    env = AtariVectorEnv("breakout", 2, batch_size=1)
    with raises_naming(InvalidInputError, "batch_size"):
        Record(env, actor, table)
    env.close()
