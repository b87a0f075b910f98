"""An Ape-X actor: plays with the learner's latest weights, until the learner has finished."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import gymnasium
import numpy as np

from replay_client import Actor
from replay_common.arrays import Array
from replay_server.demo import ENVIRONMENT, EPISODES, EXPERIENCE, STATES, VIEW
from replay_server.demo.network import action_values
from replay_server.demo.program import Seed, run_program

# One environment for each chance of a random action. Every actor has the whole range, so actors
# are all alike and any number of them can join.
EPSILONS = 0.4 ** np.linspace(1, 8, 16)
CALLS_PER_FETCH = 16


class Step(NamedTuple):
    """One step of every environment."""

    value: Array  # of the action taken
    reward: Array
    ended: Array
    next_value: Array  # 0 where the episode terminated


def n_step_errors(steps: Sequence[Step]) -> Array:
    """The oldest step's TD errors. They are its first priorities."""
    target = steps[-1].next_value
    for step in reversed(steps):
        target = step.reward + VIEW.gamma * np.where(step.ended, step.next_value, target)
    errors: Array = target - steps[0].value
    return errors


def play(actor: Actor, rng: np.random.Generator) -> None:
    version, published = actor.weights()
    if published["finished"]:  # An earlier run's, on a server that outlived it.
        _, published = actor.weights(newer_than=version)

    count = len(EPSILONS)
    envs = gymnasium.make_vec(ENVIRONMENT, count)
    experience = actor.writer(
        EXPERIENCE, num_envs=count, autoreset="next_step", priority_lag=VIEW.n_step - 1
    )
    episodes = actor.writer(EPISODES, num_envs=count, autoreset="next_step")
    recent: collections.deque[Step] = collections.deque(maxlen=VIEW.n_step)

    obs, _ = envs.reset(seed=int(rng.integers(2**63)))
    experience.reset(obs)
    episodes.reset(obs)
    while not published["finished"]:
        values = action_values(published["parameters"], obs)
        for _ in range(CALLS_PER_FETCH):
            explores = rng.random(count) < EPSILONS
            actions = np.where(explores, rng.integers(2, size=count), values.argmax(axis=1))
            taken = values[np.arange(count), actions]
            obs, reward, terminated, truncated, _ = envs.step(actions)
            values = action_values(published["parameters"], obs)
            next_value = values.max(axis=1) * ~terminated
            recent.append(Step(taken, reward, terminated | truncated, next_value))
            priority = n_step_errors(recent)
            experience.step(actions, obs, reward, terminated, truncated, priority=priority)
            episodes.step(actions, obs, reward, terminated, truncated)
        actor.insert_batch(STATES, obs)
        _, published = actor.weights()


def main(seed: Seed = None) -> None:
    """Play CartPole for the learner of the server at REPLAY_ADDRESS."""
    with Actor() as actor:
        play(actor, np.random.default_rng(seed))


if __name__ == "__main__":
    run_program(main)
