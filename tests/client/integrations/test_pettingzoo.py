"""`Record` stores a parallel environment's agents as one joint episode."""

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_adversary_v3
from pettingzoo import ParallelEnv

from replay_client import Episodes, InvalidInputError
from replay_client.integrations.pettingzoo import Record
from tests.support import PATIENCE, assert_identical, map_leaves, raises_naming

pytestmark = pytest.mark.layouts(1)


class Shifts(ParallelEnv):
    """Each agent is there from one time to another, sees 10 + the time and is paid 1 a step."""

    def __init__(self, **shifts):
        self.shifts, self.possible_agents = shifts, [*shifts, "never"]
        self.clock = np.zeros(1)  # one buffer for all observations

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Box(0, 99, (1,), np.float32)

    def move_to(self, time):
        self.time, self.clock[0] = time, 10 + time
        self.agents = [a for a, (start, end, _) in self.shifts.items() if start <= time < end]
        return {a: self.clock for a, (start, end, _) in self.shifts.items() if start <= time <= end}

    def reset(self, seed=None, options=None):
        return self.move_to(0), {}

    def step(self, actions):
        for action in actions.values():
            action[0] = 0
        obs = self.move_to(self.time + 1)
        endings = {a: None if a in self.agents else self.shifts[a][2] for a in obs}
        terminations = {a: ending == "terminated" for a, ending in endings.items()}
        truncations = {a: ending == "truncated" for a, ending in endings.items()}
        return obs, {a: int(a in actions) for a in obs}, terminations, truncations, {}


def play(env):
    env.reset()
    while env.agents:
        env.step({agent: [1.5 if env.time else 1] for agent in env.agents})


def only_episode(actor, learner, table):
    actor.flush()
    assert learner.info(table).episodes == 1
    data = learner.sample(table, 1, view=Episodes(), timeout=PATIENCE).data
    return map_leaves(lambda leaf: leaf[0], data)


def test_agents_leave_and_join(actor, learner, table):
    shifts = Shifts(early=(0, 2, "terminated"), cut=(0, 1, "truncated"), late=(2, 4, "terminated"))
    play(Record(shifts, actor, table))
    episode = only_episode(actor, learner, table)
    expected = {  # observations, where it terminated, actions
        "early": ([10, 11, 12, 0, 0], 2, [1, 1.5, 0, 0]),
        "cut": ([10, 11, 0, 0, 0], None, [1, 0, 0, 0]),
        "late": ([0, 0, 12, 13, 14], 4, [0, 0, 1.5, 1.5]),
        "never": ([0] * 5, None, [0] * 4),
    }
    for agent, (obs, end, actions) in expected.items():
        obs, actions = np.float32(obs), np.float32(actions)
        seen = {"obs": obs[:, None], "present": obs > 0, "terminated": np.arange(5) == end}
        assert_identical(episode["obs"][agent], seen)
        assert_identical(episode["action"][agent], actions[:, None])
        assert_identical(episode["reward"][agent], np.float32(actions > 0))
    assert episode["terminated"].tolist() == [False, False, False, True]
    assert not episode["truncated"].any()


def test_an_episode_is_truncated_if_one_of_its_last_agents_is(actor, learner, table):
    play(Record(Shifts(a=(0, 2, "terminated"), b=(0, 2, "truncated")), actor, table))
    episode = only_episode(actor, learner, table)
    assert episode["truncated"].tolist() == [False, True]
    assert not episode["terminated"].any()
    assert [episode["obs"][agent]["terminated"][-1] for agent in "ab"] == [True, False]


def test_closing_keeps_the_open_episode_with_its_extras(actor, learner, table):
    env = Record(Shifts(a=(0, 9, "terminated")), actor, table)
    obs, _ = env.reset()
    env.step({"a": [1]}, extras={"state": obs["a"]})
    env.close()
    episode = only_episode(actor, learner, table)
    assert episode["truncated"].tolist() == [True]
    assert episode["extras"]["state"].tolist() == [[10]]


@pytest.mark.parametrize("continuous", [False, True])
def test_mpe2_makes_the_round_trip(actor, learner, table, continuous):
    inner = simple_adversary_v3.parallel_env(max_cycles=12, continuous_actions=continuous)
    env = Record(inner, actor, table)
    seen, taken, paid = [env.reset(seed=0)[0]], [], []
    for number, agent in enumerate(env.agents):
        env.action_space(agent).seed(number)
    while env.agents:
        taken.append({agent: env.action_space(agent).sample() for agent in env.agents})
        obs, rewards, *_ = env.step(taken[-1])
        seen.append(obs)
        paid.append(rewards)
    env.close()
    episode = only_episode(actor, learner, table)
    assert list(episode["obs"]) == env.possible_agents
    for agent, stored in episode["obs"].items():
        assert_identical(stored["obs"], np.array([obs[agent] for obs in seen]))
        assert stored["present"].all() and not stored["terminated"].any()
        assert_identical(episode["action"][agent], np.array([each[agent] for each in taken]))
        assert_identical(episode["reward"][agent], np.float32([each[agent] for each in paid]))
    assert episode["truncated"].tolist() == [False] * 11 + [True]


def test_bad_input_is_refused(actor, table):
    with raises_naming(InvalidInputError, "ParallelEnv"):
        Record(simple_adversary_v3.env(), actor, table)
    shifts = Shifts(ann=(0, 3, "terminated"), stranger=(1, 3, "terminated"))
    shifts.possible_agents = []
    with raises_naming(InvalidInputError, "possible_agents"):
        Record(shifts, actor, table)
    shifts.possible_agents = ["ann"]
    env = Record(shifts, actor, table)
    with raises_naming(InvalidInputError, "reset"):
        env.step({"ann": [1]})
    env.reset()
    with raises_naming(InvalidInputError, "actions", "ann"):
        env.step({})
    with raises_naming(InvalidInputError, "stranger", "possible_agents"):
        env.step({"ann": [1]})
