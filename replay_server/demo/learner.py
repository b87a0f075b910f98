"""A learner that estimates, by prioritized TD learning, how long the actors keep the pole up."""

import time

import numpy as np
from numpy.typing import NDArray

from replay_client import Anneal, Batch, Learner

BATCH_SIZE = 256
LEARNING_RATE = 0.2
OBS_SCALE = np.array([0.2, 1.0, 0.2, 1.5])  # About the range of each, under random play.
PAIRS = np.triu_indices(len(OBS_SCALE) + 1)
ROW = "{:>6}  {:>10}  {:>10}  {:>10}  {:>14}"


class StateValues:
    """A quadratic function of the observation."""

    def __init__(self) -> None:
        self._weights = np.zeros(len(PAIRS[0]))

    def __call__(self, obs: NDArray[np.float32]) -> NDArray[np.float64]:
        return _features(obs) @ self._weights

    def fit(self, batch: Batch) -> NDArray[np.float64]:
        """Take one gradient step, and return the TD errors from before it."""
        steps = batch.data
        targets = steps["reward"] + steps["discount"] * self(steps["next_obs"])
        errors: NDArray[np.float64] = targets - self(steps["obs"])
        gradient = (batch.weights * errors) @ _features(steps["obs"]) / len(errors)
        self._weights += LEARNING_RATE * gradient
        return errors


def _features(obs: NDArray[np.float32]) -> NDArray[np.float64]:
    terms = np.column_stack([np.ones(len(obs)), np.tanh(obs / OBS_SCALE)])
    return terms[:, PAIRS[0]] * terms[:, PAIRS[1]]


def learn(learner: Learner, seconds: int) -> None:
    """Train on the prioritized table, and print a line of figures each second."""
    values = StateValues()
    batches = learner.batches("prioritized", BATCH_SIZE, beta=Anneal(0.4, 1.0, 10_000))
    print(ROW.format("second", "written/s", "drawn/s", "mean value", "episode length"))
    for second in range(1, seconds + 1):
        start, before = time.monotonic(), learner.info("prioritized")
        for batch in batches:
            learner.update_priorities("prioritized", batch.keys, values.fit(batch))
            if time.monotonic() - start >= 1:
                break
        after, elapsed = learner.info("prioritized"), time.monotonic() - start
        states = learner.sample("uniform", BATCH_SIZE).data["obs"]
        lengths = learner.sample("episodic", BATCH_SIZE).data["length"]
        row = ROW.format(
            second,
            f"{(after.inserted - before.inserted) / elapsed:,.0f}",
            f"{(after.sampled - before.sampled) / elapsed:,.0f}",
            f"{values(states).mean():.1f}",
            f"{lengths.mean():.1f}",
        )
        print(row, flush=True)


if __name__ == "__main__":
    with Learner() as learner:
        learn(learner, seconds=30)
