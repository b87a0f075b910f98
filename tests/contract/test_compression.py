"""Compression changes a table's bytes, and nothing else."""

import numpy as np
import pytest

from replay_client import Actor, Episodes, Learner, Sequences, Transitions
from replay_server import Server, Table
from tests.support import assert_identical, episode

SHAPE = (101, 64, 64)


@pytest.fixture(scope="module")
def server():
    names = [f"{data}-{mode}" for data in ("flat", "noise", "mixed") for mode in ("auto", "none")]
    tables = [Table(name, compression=name.split("-")[1]) for name in names]
    with Server([*tables, Table("rewards")], shards=2) as server:
        yield server


def frames(data):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, SHAPE, np.uint8)
    flat = {"flat": np.s_[:], "noise": np.s_[:0], "mixed": np.s_[:40]}[data]
    pixels[flat, 1:] = 7
    return pixels


def everything(learner, table, view, count):
    """All that the view can draw, in the order of the first actions."""
    data = learner.sample(table, count, view=view, replace=False).data
    first_actions = data["action"].reshape(count, -1)[:, getattr(view, "past", 0)]
    return {key: rows[np.argsort(-first_actions)] for key, rows in data.items()}


@pytest.mark.parametrize(
    ("data", "least", "most"), [("flat", 0, 0.1), ("mixed", 0.5, 0.8), ("noise", 1, 1.05)]
)
def test_compression_gives_the_same_bits_in_less_room(server, data, least, most):
    pixels, tables = frames(data), [f"{data}-auto", f"{data}-none"]
    with Actor(server.address) as actor:
        for table in tables:
            for first, steps in [(0, 1), (1, 60), (61, 39)]:
                obs = pixels[first : first + steps + 1]
                actor.insert_episode(table, episode(first, steps) | {"obs": obs})
    with Learner(server.address) as learner:
        assert_identical(everything(learner, tables[0], Transitions(), 100)["obs"], pixels[:-1])
        for view, count in [
            (Transitions(n_step=3, frame_stack=4), 100),
            (Sequences(3, pad=True, past=1, frame_stack=2), 100),
            (Episodes(), 3),
        ]:
            assert_identical(*(everything(learner, table, view, count) for table in tables))
        packed, raw = (learner.info(table).bytes for table in tables)
    assert raw >= pixels.nbytes
    assert least <= packed / raw <= most


def test_large_rewards_are_summed_too(server):
    rewards = np.arange(3, dtype=np.float32)[:, None] + np.zeros(600, np.float32)
    with Actor(server.address) as actor:
        actor.insert_episode("rewards", episode(0, 3) | {"reward": rewards})
    with Learner(server.address) as learner:
        summed = everything(learner, "rewards", Transitions(n_step=2, gamma=0.5), 3)["reward"]
    assert_identical(summed, rewards + np.float32([[0.5], [1], [0]]))
