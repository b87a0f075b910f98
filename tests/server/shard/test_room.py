"""`max_bytes`, and episodes that do not fit."""

import numpy as np
import pytest

from replay_client import Actor, Episodes, InvalidInputError, Transitions
from replay_server import Server, Table
from tests.support import KINDS, assert_identical, assert_names, episode, raises_naming

MAX_BYTES = 600_000
NOISE = np.random.default_rng(0).integers(0, 256, (1001, 4000), np.uint8)


def noisy_episode(first, steps, width=4000):
    return episode(first, steps) | {"obs": NOISE[first : first + steps + 1, :width]}


@pytest.mark.table(max_bytes=MAX_BYTES)
@pytest.mark.parametrize("width", [1500, 4000])
@pytest.mark.parametrize("kind", KINDS)
def test_max_bytes_holds_and_keeps_the_newest(actor, learner, table, kind, width):
    for first in range(0, 990, 5):
        actor.insert_episode(table, noisy_episode(first, 5, width))
        if first % 35 == 0:
            actor.flush()
            assert actor.info(table).bytes <= MAX_BYTES
    actor.flush()
    info = actor.info(table)
    assert 0.8 * MAX_BYTES < info.bytes <= MAX_BYTES
    assert info.size * width < info.bytes
    assert info.size + info.evicted == info.inserted == 990
    data = learner.sample(table, 500, view=Transitions()).data
    assert_identical(data["obs"], NOISE[-data["action"], :width])
    assert_identical(data["next_obs"], NOISE[1 - data["action"], :width])
    assert (-data["action"]).min() >= 990 - info.size - 15


def test_evicting_for_bytes_is_told_once_with_what_the_capacity_would_need(capfd):
    tables = [Table(name, capacity=10_000, max_bytes=MAX_BYTES) for name in ("ring", "chunks")]
    with Server([*tables, Table("short", capacity=20)]) as server, Actor(server.address) as actor:
        for first in range(0, 1000, 50):
            for table, width in [("ring", 1500), ("chunks", 4000), ("short", 4000)]:
                actor.insert_episode(table, noisy_episode(first, 50, width))
            actor.flush()
    warnings = [line for line in capfd.readouterr().err.splitlines() if "evicting" in line]
    assert len(warnings) == 2
    for warning, table, megabytes in zip(warnings, ["chunks", "ring"], [40, 15], strict=True):
        assert_names(warning, table, "max_bytes", 10_000)
        told = float(warning.split(" MB")[0].split()[-1])
        assert megabytes <= told <= 1.1 * megabytes


@pytest.mark.layouts(1)
@pytest.mark.parametrize(
    ("facts", "flush_every"),
    [
        pytest.param(["capacity", 120], 7, marks=pytest.mark.table(capacity=120)),
        pytest.param(["capacity", 120], 1000, marks=pytest.mark.table(capacity=120)),
        pytest.param(["max_bytes", MAX_BYTES], None, marks=pytest.mark.table(max_bytes=MAX_BYTES)),
    ],
)
@pytest.mark.table(kind="episodic")
def test_an_episode_too_large_is_refused_and_evicts_nothing(
    actor, learner, table, facts, flush_every
):
    actor.insert_episode(table, noisy_episode(0, 100))
    actor.flush()
    before = actor.info(table)
    with raises_naming(InvalidInputError, table, "too large", *facts):
        if flush_every is None:
            actor.insert_episode(table, noisy_episode(0, 200))
        else:
            writer = actor.writer(table)
            writer.reset(NOISE[0])
            for step in range(1, 201):
                writer.step(0, NOISE[step], 0, step == 200, False)
                if step % flush_every == 0:
                    actor.flush()
        actor.flush()
    actor.flush()
    after = actor.info(table)
    assert (after.size, after.evicted, after.bytes) == (100, 0, before.bytes)
    assert_identical(learner.sample(table, 1, view=Episodes()).data["obs"][0], NOISE[:101])

    actor.insert_episode(table, noisy_episode(0, 10))
    actor.flush()
    assert actor.info(table).size == 110


@pytest.mark.layouts(1)
@pytest.mark.table(kind="episodic", max_bytes=MAX_BYTES)
def test_an_episode_that_grows_past_max_bytes_is_refused_and_frees_its_room(actor, table):
    for first in range(0, 100, 5):
        actor.insert_episode(table, noisy_episode(first, 5))
    writer = actor.writer(table)
    writer.reset(NOISE[0])
    with raises_naming(InvalidInputError, "too large", "max_bytes"):
        for step in range(1, 200):
            writer.step(0, NOISE[step], 0, False, False)
            actor.flush()
            assert actor.info(table).bytes <= MAX_BYTES
    actor.insert_episode(table, noisy_episode(0, 140))
    actor.flush()
    assert actor.info(table).size == 140


@pytest.mark.layouts(1)
@pytest.mark.table(kind="episodic")
@pytest.mark.parametrize("width", [16, 4000])
def test_an_episode_that_comes_a_step_at_a_time_stays_small_and_whole(actor, learner, table, width):
    writer, steps = actor.writer(table), 100
    writer.reset(NOISE[0, :width])
    for step in range(1, steps + 1):
        held = actor.info(table).bytes
        writer.step(0, NOISE[step, :width], 0, step == steps, False)
        actor.flush()
    assert steps * width < held < steps * (1.2 * width + 200)
    assert (learner.sample(table, 1).data["obs"] == NOISE[: steps + 1, :width]).all()
