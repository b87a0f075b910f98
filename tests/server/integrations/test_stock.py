"""Samples that were drawn ahead are of the table as it stands after every add."""

import numpy as np
import pytest
from gymnasium import spaces

from replay_server.integrations.buffer import ReplayBuffer
from tests.support import SEED, assert_frequencies

NUMBERS = spaces.Discrete(10_000)


def held(buffer):
    """By the table itself."""
    learner = buffer._flushed().learner
    data = learner.sample("uniform", learner.info("uniform").size, replace=False).data
    return set(zip(*(data[key].tolist() for key in ("obs", "next_obs", "terminated")), strict=True))


def drawn(buffer, count):
    samples = buffer.sample(count)
    columns = samples.observations, samples.next_observations, samples.dones
    assert (samples.actions == samples.observations).all()
    return list(zip(*(each.reshape(-1).tolist() for each in columns), strict=True))


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_each_sample_has_just_the_steps_that_the_table_holds(autoreset):
    rng, obs = np.random.default_rng(SEED), np.array([0, 3000, 6000])
    with ReplayBuffer(21, NUMBERS, NUMBERS, None, 3, autoreset=autoreset) as buffer:
        for _ in range(70):
            obs = obs + 5 * (rng.random(3) < 0.1)  # a reset that nobody reported
            buffer.add(obs, obs + 1, obs, np.ones(3), rng.random(3) < 0.2, None, np.zeros(3, bool))
            obs = obs + 1
            assert set(drawn(buffer, 700)) == held(buffer)


@pytest.mark.parametrize("capacity", [12, 18, 1000], ids=["full", "filling up", "far from full"])
def test_the_newest_adds_are_as_likely_as_any(capacity):
    np.random.seed(0)  # noqa: NPY002 (which the buffer takes its seed from)
    with ReplayBuffer(capacity, NUMBERS, NUMBERS, None) as buffer:
        for number in range(20):
            buffer.add(number, number + 1, number, 0, False)
            while number == 14 and buffer._storage.stock._batches < 64:
                drawn(buffer, 200)
        before = buffer._storage.learner.info("uniform").sampled
        numbers = [row[0] for _ in range(25) for row in drawn(buffer, 200)]
        assert buffer._storage.learner.info("uniform").sampled == before
    assert_frequencies(numbers, np.arange(20) >= 20 - capacity)
