"""Double DQN: one learning step, and how well the result plays."""

import gymnasium
import numpy as np

from replay_client import Batch
from replay_common.arrays import Array
from replay_server.demo.network import (
    Adam,
    Parameters,
    action_values,
    errors_and_gradient,
    initial_parameters,
)

LEARNING_RATE = 1e-3
STEPS_PER_TARGET = 10


class Agent:
    def __init__(self, rng: np.random.Generator) -> None:
        self.parameters = self._target = initial_parameters(rng)
        self.steps = 0
        self._optimizer = Adam(self.parameters, LEARNING_RATE)

    def learn(self, batch: Batch) -> Array:
        """Take one gradient step, and return the TD errors from before it."""
        data = batch.data
        best = action_values(self.parameters, data["next_obs"]).argmax(axis=1)
        next_values = action_values(self._target, data["next_obs"])[np.arange(len(best)), best]
        targets = data["reward"] + data["discount"] * next_values
        errors, gradient = errors_and_gradient(
            self.parameters, data["obs"], data["action"], targets, batch.weights
        )
        self.parameters = self._optimizer.step(self.parameters, gradient)
        self.steps += 1
        if self.steps % STEPS_PER_TARGET == 0:
            self._target = self.parameters
        return errors


def greedy_return(
    parameters: Parameters, envs: gymnasium.vector.VectorEnv, rng: np.random.Generator
) -> float:
    """The mean return of one episode in each environment, from new starts, with no exploring."""
    obs, _ = envs.reset(seed=int(rng.integers(2**63)))
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        actions = action_values(parameters, obs).argmax(axis=1)
        obs, reward, terminated, truncated, _ = envs.step(actions)
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())
