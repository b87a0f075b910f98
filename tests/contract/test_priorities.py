"""Priorities, importance weights and keys."""

import numpy as np
import pytest

from replay_client import Actor, Anneal, Episodes, InvalidInputError, Learner, Transitions
from tests.support import (
    assert_frequencies,
    draw,
    episode,
    eventually,
    keys_and_chances,
    raises_naming,
    write_episode,
)

pytestmark = pytest.mark.table(kind="prioritized", alpha=1.0, epsilon=0.0)


def fill(actor, learner, table, priorities):
    """Insert 0, 1, ... with these priorities, and return their keys."""
    actor.insert_batch(table, np.arange(len(priorities)), priorities)
    actor.flush()
    return keys_and_chances(learner, table, len(priorities))[0]


def assert_masses(learner, table, masses):
    batch = learner.sample(table, 5000)
    np.testing.assert_allclose(batch.probabilities, np.divide(masses, sum(masses))[batch.data])
    assert_frequencies(batch.data, masses)


@pytest.mark.layouts(1)
@pytest.mark.table(capacity=2)
def test_an_update_for_an_evicted_item_spares_the_one_in_its_place(actor, learner, table):
    evicted_key = fill(actor, learner, table, [1, 1])[0]
    actor.insert(table, 2)
    actor.flush()
    learner.update_priorities(table, [evicted_key], [1000])
    assert_masses(learner, table, [0, 1, 1])
    assert learner.info(table).stale_updates == 1


@pytest.mark.table(capacity=6)
def test_stale_updates_are_counted_and_do_not_raise_the_default(actor, learner, table):
    evicted_keys = fill(actor, learner, table, [1] * 6)
    actor.insert_batch(table, np.arange(6, 12))
    actor.flush()
    learner.update_priorities(table, evicted_keys, [1000] * 6)
    learner.flush()
    assert actor.info(table).stale_updates == 6
    actor.insert_batch(table, np.arange(12, 15))
    actor.flush()
    np.testing.assert_allclose(learner.sample(table, 100).probabilities, 1 / 6)


@pytest.mark.table(capacity=120)
@pytest.mark.slow
def test_wild_swings_leave_the_chances_exact_and_empty_slots_undrawn(actor, learner, table):
    priorities = np.ones(60)
    keys = fill(actor, learner, table, priorities)
    random = np.random.default_rng(0)
    for swing in [1e12, 1e-6] * 100:
        items = np.append(random.integers(60, size=30), 0)
        values = np.append(random.uniform(1e-6, 2e-6, size=30), swing)
        learner.update_priorities(table, keys[items], values)
        for item, value in zip(items, values, strict=True):
            priorities[item] = value
        batch = learner.sample(table, 64)
        np.testing.assert_array_equal(batch.keys, keys[batch.data])
        np.testing.assert_allclose(batch.probabilities, priorities[batch.data] / priorities.sum())


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_update_that_is_not_finite_is_refused_whole(actor, learner, table, bad):
    keys = fill(actor, learner, table, [3, 4, 5])
    with raises_naming(InvalidInputError, 1, abs(bad) if np.isnan(bad) else bad):
        learner.update_priorities(table, keys, [7, bad, 9])
    assert_masses(learner, table, [3, 4, 5])


@pytest.mark.layouts(1)
@pytest.mark.table(alpha=0.5)
def test_alpha_is_applied_once_to_the_default_priority(actor, learner, table):
    learner.update_priorities(table, fill(actor, learner, table, [1]), [16])
    learner.flush()
    actor.insert(table, 1)
    actor.flush()
    assert_masses(learner, table, [4, 4])


@pytest.mark.layouts(1)
def test_the_default_is_the_highest_ever_seen_not_the_highest_now(actor, learner, table):
    learner.update_priorities(table, fill(actor, learner, table, [-8]), [2])
    learner.flush()
    actor.insert(table, 1)
    actor.flush()
    assert_masses(learner, table, [2, 8])


def test_the_default_priority_is_one_at_first(actor, learner, table):
    actor.insert(table, 0)
    actor.insert(table, 1, priority=0.25)
    actor.insert(table, 2)
    actor.flush()
    assert_masses(learner, table, [1, 0.25, 1])


@pytest.mark.layouts(3, "peers")
@pytest.mark.table(capacity=3)
def test_every_shard_learns_the_highest_priority(actor, learner, table):
    actor.insert_batch(table, np.arange(3), [50, 1, 1])

    def new_items_are_equally_likely():
        actor.insert_batch(table, np.arange(3))
        actor.flush()
        return np.allclose(learner.sample(table, 100).probabilities, 1 / 3)

    eventually(new_items_are_equally_likely)


@pytest.mark.parametrize("method", ["sample", "batches"])
def test_all_zero_priorities_give_uniform_draws_and_finite_weights(actor, learner, table, method):
    fill(actor, learner, table, [0] * 7)
    (batch,) = draw(learner, method, table, 5000, 1, beta=1.0)
    assert_frequencies(batch.data, [1] * 7)
    np.testing.assert_allclose(batch.probabilities, 1 / 7)
    np.testing.assert_allclose(batch.weights, 1, rtol=1e-6)


def test_an_item_of_priority_zero_is_not_drawn_beside_others(actor, learner, table):
    actor.insert_batch(table, np.arange(4), [0, 1, 0, 3])
    actor.flush()
    assert_masses(learner, table, [0, 1, 0, 3])


@pytest.mark.table(alpha=0.6, epsilon=0.5)
def test_epsilon_is_added_once_to_the_absolute_error(actor, learner, table):
    keys = fill(actor, learner, table, [9, 8, 7, -2, 0])
    learner.update_priorities(table, keys[:3], [2, -2, 2])
    learner.update_priorities(table, keys[:1], [2])
    assert_masses(learner, table, [2.5**0.6] * 4 + [0.5**0.6])


@pytest.mark.table(alpha=0.0)
def test_alpha_zero_is_uniform(actor, learner, table):
    fill(actor, learner, table, [0, 1, 1000])
    assert_masses(learner, table, [1, 1, 1])


def test_the_last_of_repeated_keys_wins(actor, learner, table):
    keys = fill(actor, learner, table, [1, 1, 1])
    learner.update_priorities(table, keys[[0, 1, 0, 1, 0]], [9, 2, 7, 5, 3])
    learner.update_priorities(table, keys[[2]], [100])
    learner.update_priorities(table, keys[[2]], [4])
    assert_masses(learner, table, [3, 5, 4])


def test_the_caller_may_overwrite_an_update_at_once(actor, learner, table):
    keys, errors = fill(actor, learner, table, [1, 1, 1]), np.array([1.0, 2.0, 3.0])
    learner.update_priorities(table, keys, errors)
    keys[:], errors[:] = keys[0], np.nan
    assert_masses(learner, table, [1, 2, 3])


@pytest.mark.parametrize("ending", ["flush", "close", "nothing"])
def test_updates_reach_other_learners(server, actor, learner, table, ending):
    keys = fill(actor, learner, table, [1, 1, 1])
    with Learner(server.address) as other:
        other.update_priorities(table, keys, [1, 2, 5])
        if ending == "nothing":
            eventually(lambda: np.allclose(keys_and_chances(learner, table, 3)[1] * 8, [1, 2, 5]))
        else:
            getattr(other, ending)()
        assert_masses(learner, table, [1, 2, 5])


def test_sample_reflects_updates_made_while_a_stream_is_open(actor, learner, table):
    keys = fill(actor, learner, table, [1] * 6)
    stream = learner.batches(table, 8)
    for favourite in list(range(6)) * 5:
        next(stream)
        learner.update_priorities(table, keys, np.arange(6.0) == favourite)
        assert set(learner.sample(table, 8).data) == {favourite}


def test_a_stream_comes_to_reflect_updates(actor, learner, table):
    keys = fill(actor, learner, table, [1] * 6)
    stream = learner.batches(table, 64)
    next(stream)
    learner.update_priorities(table, keys, np.arange(6.0) == 4)
    eventually(lambda: set(next(stream).data) == {4})


def test_a_steps_priority_belongs_to_the_observation_acted_on(actor, learner, table):
    writer = actor.writer(table)
    writer.reset(0)
    for obs, priority in enumerate([1, 2, 5]):
        writer.step(0, obs + 1, 0.0, obs == 2, False, priority=priority)
    actor.flush()
    batch = learner.sample(table, 200)
    np.testing.assert_allclose(batch.probabilities * 8, np.array([1, 2, 5])[batch.data["obs"]])


def test_an_episodes_key_updates_its_first_step(actor, learner, table):
    actor.insert_episode(table, episode(0, 3))
    actor.flush()
    learner.update_priorities(table, learner.sample(table, 1, view=Episodes()).keys, [6])
    batch = learner.sample(table, 200)
    np.testing.assert_allclose(batch.probabilities * 8, np.array([6, 1, 1])[batch.data["obs"]])


@pytest.mark.parametrize("kind", ["uniform", "episodic"])
def test_other_kinds_check_priorities_and_ignore_them(actor, learner, table, kind):
    write_episode(actor.writer(table), 0, 2, priority=1000)
    write_episode(actor.writer(table), 10, 2, priority=0)
    actor.flush()
    keys = learner.sample(table, 2, view=Transitions(), replace=False).keys
    learner.update_priorities(table, keys, [500, 0])
    with raises_naming(InvalidInputError, "nan"):
        learner.update_priorities(table, keys, [1, np.nan])
    batch = learner.sample(table, 100, view=Transitions())
    np.testing.assert_allclose(batch.probabilities, 1 / 4)
    np.testing.assert_allclose(batch.weights, 1)


def assert_weights(batch, beta):
    weights = batch.probabilities**-beta
    np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-5)


@pytest.mark.parametrize("method", ["sample", "batches"])
def test_weights_are_scaled_by_each_batchs_own_largest(actor, learner, table, method):
    fill(actor, learner, table, np.arange(1, 13))
    for batch in draw(learner, method, table, 3, 20):
        assert_weights(batch, 0.4)
    for beta in (0, 0.7, 1):
        for batch in draw(learner, method, table, 3, 20, beta=beta):
            assert_weights(batch, beta)


@pytest.mark.parametrize("method", ["sample", "batches"])
def test_anneal_moves_one_step_a_batch_and_keeps_its_own_count(actor, learner, table, method):
    fill(actor, learner, table, [1, 2, 3])
    beta = Anneal(0.2, 1.0, 4)
    batches = draw(learner, method, table, 200, 2, beta=beta)
    batches += draw(learner, method, table, 200, 5, beta=beta)
    for batch, expected in zip(batches, [0.2, 0.4, 0.6, 0.8, 1, 1, 1], strict=True):
        assert_weights(batch, expected)


@pytest.mark.layouts(1)
def test_a_draw_that_times_out_does_not_move_an_anneal(actor, learner, table):
    beta = Anneal(0.2, 1.0, 4)
    with pytest.raises(TimeoutError):
        learner.sample(table, 4, beta=beta, timeout=0.1)
    fill(actor, learner, table, [1, 2, 3])
    assert_weights(learner.sample(table, 200, beta=beta), 0.2)


@pytest.mark.table(capacity=6)
def test_a_key_is_never_used_twice(server, learner, table):
    keys = []
    for _ in range(5):
        with Actor(server.address) as actor:
            keys.extend(fill(actor, learner, table, [1] * 6))
    assert len(set(keys)) == 30


@pytest.mark.layouts(3)
@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0)
def test_after_a_learners_flush_every_shard_knows_its_highest_priority(table, actor, learner):
    actor.insert(table, 0)
    actor.flush()
    keys = learner.sample(table, 1).keys
    for highest in range(2, 12):
        learner.update_priorities(table, keys, [highest])
        learner.flush()
        actor.insert_batch(table, np.full(3, highest))
        actor.flush()
    batch = learner.sample(table, 2000)
    masses = np.where(batch.data == 0, 11, batch.data)
    assert batch.probabilities == pytest.approx(masses / (11 + 3 * sum(range(2, 12))))
