"""Views that can never be met, and writers that are misused."""

import numpy as np
import pytest

from replay_client import Episodes, InvalidInputError, Sequences, Transitions
from tests.support import PATIENCE, draw, raises_naming

pytestmark = pytest.mark.layouts(3)
both_methods = pytest.mark.parametrize("method", ["sample", "batches"])


def vector_step(count, **changes):
    numbers, flags = np.zeros(count, int), np.zeros(count, bool)
    step = {"action": numbers, "obs": numbers + 1, "reward": numbers}
    return step | {"terminated": flags, "truncated": flags} | changes


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_step", each) for each in (0, -1, 1.5)]
    + [("gamma", each) for each in (-0.1, 1.01, np.nan, "0.9")]
    + [("frame_stack", 0)],
)
def test_bad_transitions(name, value):
    with raises_naming(InvalidInputError, name):
        Transitions(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("length", 0), ("past", -1), ("period", 0), ("frame_stack", 0), ("extras", "x"), ("pad", "x")],
)
def test_bad_sequences(name, value):
    with raises_naming(InvalidInputError, name):
        Sequences(**{"length": 2, "pad": True, name: value})


@both_methods
@pytest.mark.table(capacity=30)
def test_a_view_longer_than_a_shard(learner, table, method):
    for view in [
        Transitions(n_step=11),
        Transitions(n_step=8, frame_stack=4),
        Sequences(6, pad=False, past=5),
    ]:
        with raises_naming(InvalidInputError, table, 11, "capacity", 10):
            draw(learner, method, table, 1, 1, view=view)


@both_methods
def test_an_episode_view_of_plain_items(actor, learner, table, method):
    actor.insert(table, 5)
    actor.flush()
    for view in [Transitions(), Sequences(2, pad=True), Episodes()]:
        with raises_naming(InvalidInputError, table, "plain items", type(view).__name__):
            draw(learner, method, table, 1, 1, view=view)
    assert learner.sample(table, 1, timeout=PATIENCE).data == [5]


def test_a_step_before_reset(actor, table):
    writer = actor.writer(table)
    for _ in range(2):
        with raises_naming(InvalidInputError, "reset"):
            writer.step(0, 1, 0, False, False)
        writer.reset(0)
        writer.step(0, 1, 0, True, False)
    actor.flush()
    assert actor.info(table).size == 2


@pytest.mark.parametrize("autoreset", ["next_step", "same_step", "disabled"])
def test_a_vector_step_before_every_reset(actor, table, autoreset):
    writer = actor.writer(table, num_envs=3, autoreset=autoreset)
    with raises_naming(InvalidInputError, "reset", 0, 1, 2):
        writer.step(**vector_step(3))
    writer.reset([0, 0, 0], mask=[True, True, False])
    with raises_naming(InvalidInputError, "reset", "[2]"):
        writer.step(**vector_step(3))


def test_a_step_after_an_ending_without_autoreset(actor, table):
    writer = actor.writer(table, num_envs=3, autoreset="disabled")
    writer.reset([0, 0, 0])
    writer.step(**vector_step(3, truncated=[False, True, False]))
    with raises_naming(InvalidInputError, "reset", "[1]"):
        writer.step(**vector_step(3))


def test_a_wrong_number_of_environments(actor, table):
    writer = actor.writer(table, num_envs=3, autoreset="next_step")
    with raises_naming(InvalidInputError, "obs", 3, 4):
        writer.reset([0, 0, 0, 0])
    with raises_naming(InvalidInputError, "mask", 3, 4):
        writer.reset([0, 0, 0], mask=[True] * 4)
    writer.reset([0, 0, 0])
    for _ in range(2):  # before the table has a schema, and after
        for name, wrong in vector_step(4, priority=np.ones(4)).items():
            with raises_naming(InvalidInputError, name, 3, 4):
                writer.step(**vector_step(3, **{name: wrong}))
        writer.step(**vector_step(3))
    actor.flush()
    assert actor.info(table).size == 6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("autoreset", {"num_envs": 2}),
        ("autoreset", {"num_envs": 2, "autoreset": "sometimes"}),
        ("num_envs", {"autoreset": "disabled"}),
        ("num_envs", {"num_envs": 0, "autoreset": "disabled"}),
        ("priority_lag", {"priority_lag": -1}),
    ],
)
def test_bad_writer_options(actor, table, name, options):
    with raises_naming(InvalidInputError, name):
        actor.writer(table, **options)
