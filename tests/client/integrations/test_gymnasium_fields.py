"""`Record` with spaces whose values differ in size."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

from replay_client import Episodes, Ragged
from replay_client.integrations import pettingzoo
from replay_client.integrations.gymnasium import Record
from tests.support import assert_identical

pytestmark = [pytest.mark.layouts(1), pytest.mark.table(ragged=["extras.tokens"])]


class Hoard(gym.Env):
    """After n steps it has n of everything. It ends after 3, and wipes the action that it gets."""

    observation_space = spaces.Dict(
        n=spaces.Discrete(4),
        word=spaces.Text(3, min_length=0),
        points=spaces.Sequence(spaces.Box(0, 9, (2,), np.float32), stack=True),
        units=spaces.Sequence(spaces.Dict(kind=spaces.Discrete(9)), stack=True),
    )
    action_space = spaces.Tuple([spaces.Text(9), spaces.Sequence(spaces.Discrete(9), stack=True)])

    def observe(self):
        n = self.n
        units = {"kind": np.arange(n)}
        return {"n": n, "word": "a" * n, "points": np.full((n, 2), n), "units": units}

    def reset(self, *, seed=None, options=None):
        self.n = 0
        return self.observe(), {}

    def step(self, action):
        self.n, action[1][:] = self.n + 1, 0
        return self.observe(), 0, self.n == 3, False, {}


def assert_hoards(obs, counts):
    assert obs["n"].tolist() == counts
    assert obs["word"].tolist() == ["a" * n for n in counts]
    assert_identical(list(obs["points"]), [np.full((n, 2), n, np.float32) for n in counts])
    assert_identical(list(obs["units"]["kind"]), [np.arange(n) for n in counts])


def assert_played(actor, learner, table, episodes):
    actor.flush()
    assert learner.info(table).size == 3 * episodes
    data = learner.sample(table, episodes, view=Episodes(packed=True), replace=False).data
    counts = [0, 1, 2] * episodes
    assert_hoards(data["obs"], counts)
    assert_hoards(data["next_obs"], [1, 2, 3] * episodes)
    assert data["action"][0].tolist() == data["extras"]["why"].tolist() == list(map(str, counts))
    for ragged in (data["action"][1], data["extras"]["tokens"]):
        assert [row.tolist() for row in ragged] == [[7] * n for n in counts]


def test_a_plain_environment(actor, learner, table):
    env = Record(Hoard(), actor, table)
    env.reset()
    for n in range(3):
        env.step((str(n), sevens := np.full(n, 7)), extras={"why": str(n), "tokens": sevens})
    assert_played(actor, learner, table, 1)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment(actor, learner, table, mode):
    env = Record(SyncVectorEnv([Hoard] * 2, autoreset_mode=mode), actor, table)
    obs, _ = env.reset()
    for step in range(6 + (mode == AutoresetMode.NEXT_STEP)):
        words, sevens = tuple(map(str, obs["n"])), tuple(np.full(n, 7) for n in obs["n"])
        extras = {"why": np.array(words), "tokens": Ragged(sevens) if step % 2 else sevens}
        obs, _, ended, _, _ = env.step((words, sevens), extras=extras)
        if mode == AutoresetMode.DISABLED and ended.any():
            obs, _ = env.reset(options={"reset_mask": ended})
    assert_played(actor, learner, table, 4)


class Hoarders(ParallelEnv):
    def __init__(self):
        self.possible_agents, self.hoard = ["ann", "never"], Hoard()

    def observation_space(self, agent):
        return Hoard.observation_space

    def action_space(self, agent):
        return Hoard.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["ann"]
        return {"ann": self.hoard.reset()[0]}, {}

    def step(self, actions):
        results = self.hoard.step(actions["ann"])
        self.agents = [] if results[2] else ["ann"]
        return tuple({"ann": each} for each in results)


def test_an_absent_agents_values_are_empty(actor, learner, table):
    env = pettingzoo.Record(Hoarders(), actor, table)
    env.reset()
    while env.agents:
        env.step({"ann": ("go", np.full(2, 7))}, extras={"tokens": [1, 2]})
    actor.flush()
    data = learner.sample(table, 1, view=Episodes(packed=True)).data
    assert_hoards(data["next_obs"]["ann"]["obs"], [1, 2, 3])
    assert_hoards(data["next_obs"]["never"]["obs"], [0, 0, 0])
    actions = {agent: (a[0][0], a[1][0].tolist()) for agent, a in data["action"].items()}
    assert actions == {"ann": ("go", [7, 7]), "never": ("", [])}
