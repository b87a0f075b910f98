"""A call that is too large for one request is split, and stored."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import InvalidInputError
from replay_common import limits
from replay_common.wire.inserts import write_steps
from tests.support import episode, raises_naming

pytestmark = pytest.mark.layouts(1)


def vector_step(writer, obs):
    none = np.zeros(len(obs), bool)
    writer.step(np.arange(len(obs)), obs, none, none, none)


@pytest.mark.slow
def test_one_step_of_a_thousand_large_frames(actor, learner, table):
    frames = np.zeros((1024, 224, 224, 3), np.uint8)
    frames[:, 0, 0, 0] = np.arange(1024) % 251
    writer = actor.writer(table, num_envs=1024, autoreset="next_step")
    writer.reset(frames)
    vector_step(writer, frames)
    actor.flush()
    assert learner.info(table).size == 1024
    data = learner.sample(table, 16).data
    assert (data["next_obs"] == frames[data["action"]]).all()


@pytest.mark.layouts(1, 3)
@pytest.mark.table(kind="prioritized", alpha=1.0, epsilon=0.0)
def test_pieces_keep_each_step_with_its_observations_and_priority(
    actor, learner, table, monkeypatch
):
    monkeypatch.setattr("replay_client.writing.request_size._MOST_BYTES", 300)  # a few steps
    writer = actor.writer(table, num_envs=5, autoreset="next_step", priority_lag=1)
    ids, none = 100 * np.arange(5), np.zeros(5, bool)
    writer.reset(ids)
    for step in range(1, 8):
        writer.step(ids + step, ids + step, none, none | (step == 7), none, priority=ids + step - 1)
        if step == 3:
            actor.flush()
    actor.flush()
    batch = learner.sample(table, 5000)
    actions = batch.data["action"]
    assert learner.info(table).size == 35
    assert (batch.data["obs"] + 1 == actions).all() and (batch.data["next_obs"] == actions).all()
    assert (batch.data["terminated"] == (actions % 100 == 7)).all()
    per_priority = (batch.probabilities / actions)[actions % 100 < 7]
    np.testing.assert_allclose(per_priority, per_priority[0], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.table(kind="episodic", capacity=100_000)
def test_closing_more_open_episodes_than_one_request_can_name(actor, learner, table):
    obs = np.zeros(limits.MAX_ENVIRONMENTS)
    writers = [actor.writer(table, num_envs=len(obs), autoreset="next_step") for _ in range(2)]
    for writer in writers:
        writer.reset(obs)
        vector_step(writer, obs)
    actor.close()
    assert learner.info(table).episodes == 2 * len(obs)


@pytest.mark.table(kind="prioritized")
def test_priority_lags_that_no_request_could_list_are_refused_at_once(actor, table):
    options = {"num_envs": 1024, "autoreset": "next_step", "priority_lag": 1000}
    first = actor.writer(table, **options)
    with raises_naming(InvalidInputError, "priority_lag", "writers"):
        actor.writer(table, **options)
    del first
    actor.writer(table, **options)


@pytest.mark.slow
def test_more_tiny_values_than_one_message_may_list(actor, learner, table):
    numbers = [str(n) for n in range(9000)]
    actor.insert_batch(table, dict.fromkeys(range(30), numbers))
    actor.flush()
    data = learner.sample(table, 9000, fields=["0", "29"], replace=False).data
    assert data[0].tolist() == data[29].tolist()
    assert sorted(data[0], key=int) == numbers


@pytest.mark.slow
def test_a_step_of_more_values_than_one_message_may_list(actor, learner, table):
    first, second = ([f"{step} {n}" for n in range(7000)] for step in range(2))
    writer = actor.writer(table, num_envs=7000, autoreset="next_step")
    writer.reset(dict.fromkeys(range(20), first))
    none = np.zeros(7000, bool)
    writer.step(np.arange(7000), dict.fromkeys(range(20), second), none, none, none)
    actor.flush()
    assert learner.info(table).size == 7000
    data = learner.sample(table, 100).data
    assert data["obs"][19].tolist() == [first[n] for n in data["action"]]
    assert data["next_obs"][0].tolist() == [second[n] for n in data["action"]]


@pytest.mark.parametrize("call", ["insert_batch", "insert_episode", "step"])
def test_large_values_are_split_by_their_sizes(actor, learner, table, call, monkeypatch):
    def noting(place, steps, schema):
        framed = write_steps(place, steps, schema)
        sizes.append(framed.size)
        return framed

    sizes, values = [], [bytes([n]) * (limits.MIB if n < 6 else 1) for n in range(12)]
    monkeypatch.setattr("replay_client.writing.request_size._MOST_BYTES", 3 * limits.MIB)
    monkeypatch.setattr("replay_common.wire.inserts.write_steps", noting)
    steps = {"action": np.arange(12), "obs": values}
    if call == "insert_batch":
        actor.insert_batch(table, steps)
    elif call == "insert_episode":
        actor.insert_episode(table, episode(0, 12) | steps | {"obs": [*values, b""]})
    else:
        writer = actor.writer(table, num_envs=12, autoreset="next_step")
        writer.reset(values)
        vector_step(writer, [b""] * 12)
    actor.flush()
    assert limits.MIB < max(sizes) < 3 * limits.MIB
    data = learner.sample(table, 12, replace=False).data
    assert list(map(values.index, data["obs"])) == data["action"].tolist()


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0, capacity=90_000)
def test_batches_from_several_threads_keep_their_rows_and_priorities(server, table, actor, learner):
    def write(first):
        rng, number = np.random.default_rng(first), first
        reused = np.zeros((3000, 40), np.int64)
        while number < first + 15_000:
            count = int(rng.choice([1, 7, 3000]))
            numbers, rows = np.arange(number, number + count), reused[:count]
            rows[:] = numbers[:, None]
            if count == 7:  # the highest priority so far is 1
                actor.insert_batch(table, {"rows": rows, "weight": np.ones(count)})
            else:
                weights = 1 / (1 + numbers % 3)
                actor.insert_batch(table, {"rows": rows, "weight": weights}, weights)
            actor.insert(table, {"rows": np.full(40, number + count), "weight": 1.0})
            number += count + 1
        return np.arange(first, number)

    with ThreadPoolExecutor(3) as pool:
        written = np.concatenate(list(pool.map(write, [0, 100_000, 200_000])))
    actor.flush()
    assert learner.info(table).size == len(written)
    batch = learner.sample(table, 20_000)
    rows, weights = batch.data["rows"], batch.data["weight"]
    assert (rows == rows[:, :1]).all()
    assert np.isin(rows[:, 0], written).all()
    assert len(np.unique(rows[:, 0])) == len(np.unique(batch.keys))
    np.testing.assert_allclose(batch.probabilities / weights, batch.probabilities[0] / weights[0])
