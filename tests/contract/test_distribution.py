"""Sharding changes no probability, however uneven the shards are.

An episode lives on one shard, so three episodes of very different sizes make three such shards.
"""

from types import SimpleNamespace

import numpy as np
import pytest

from replay_client import Episodes, Transitions
from tests.support import KINDS, assert_frequencies, draw, episode, keys_and_chances

pytestmark = pytest.mark.layouts(1, 3, "peers")
both_methods = pytest.mark.parametrize("method", ["sample", "batches"])

LENGTHS = [10, 1000, 10_000]
EPISODE_OF_STEP = np.repeat(np.arange(3), LENGTHS)
BATCH_SIZE, BATCHES = 4000, 50
DRAWS = BATCH_SIZE * BATCHES


def write_episodes(actor, table, lengths):
    """Write episodes whose steps see 0, 1, ... from the first to the last."""
    for first, steps in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        actor.insert_episode(table, episode(first, steps))
    actor.flush()


def write_one_episode_a_shard(actor, table, lengths):
    write_episodes(actor, table, lengths)
    sizes = sorted(shard.size for shard in actor.info(table).shards)
    assert sizes in ([sum(lengths)], sorted(lengths))


def keys_of_steps(learner, table, count):
    batch = learner.sample(table, 30 * count)
    steps, first = np.unique(batch.data["obs"], return_index=True)
    assert len(steps) == count
    return batch.keys[first]


def assert_distribution(drawn, masses, groups):
    """Test item by item, and by group too, which is far more sensitive to a shard's share."""
    assert_frequencies(drawn, masses)
    assert_frequencies(groups[drawn], np.bincount(groups, masses))


def assert_exact(batches, masses, groups):
    drawn = np.concatenate([batch.data["obs"] for batch in batches])
    reported = np.concatenate([batch.probabilities for batch in batches])
    assert_distribution(drawn, masses, groups)
    np.testing.assert_allclose(reported, (masses / masses.sum())[drawn], rtol=1e-9)


@both_methods
@pytest.mark.parametrize("kind", KINDS)
def test_ten_steps_on_one_shard_and_ten_thousand_on_another(actor, learner, table, kind, method):
    write_one_episode_a_shard(actor, table, LENGTHS)
    batches = draw(learner, method, table, BATCH_SIZE, BATCHES, view=Transitions())
    assert_exact(batches, np.ones(sum(LENGTHS)), EPISODE_OF_STEP)


def sampler_with_shares(shares):
    """Draw as shards would that get these shares, while reporting the right probabilities."""
    chances = (np.divide(shares, sum(shares)) / LENGTHS)[EPISODE_OF_STEP]
    drawn = np.random.default_rng(0).choice(len(chances), DRAWS, p=chances)
    return [SimpleNamespace(data={"obs": drawn}, probabilities=np.full(DRAWS, 1 / len(chances)))]


@pytest.mark.parametrize("shares", [[1, 1, 1], [10, 1050, 10_000]], ids=["even", "5% off"])
def test_the_check_fails_on_a_sampler_with_the_wrong_shares(shares):
    masses = np.ones(sum(LENGTHS))
    assert_exact(sampler_with_shares(LENGTHS), masses, EPISODE_OF_STEP)
    with pytest.raises(AssertionError, match="frequencies are off"):
        assert_exact(sampler_with_shares(shares), masses, EPISODE_OF_STEP)


SKEWED_PRIORITIES = np.tile(np.arange(1.0, 11), 3) * np.repeat([1, 3, 12_000], 10)
SKEWED_MASSES = (SKEWED_PRIORITIES + 0.001) ** 0.6
THREE_TENS = np.repeat(np.arange(3), 10)


def draw_with_one_heavy_shard(actor, learner, table, method):
    write_one_episode_a_shard(actor, table, [10, 10, 10])
    learner.update_priorities(table, keys_of_steps(learner, table, 30), SKEWED_PRIORITIES)
    learner.flush()
    return draw(learner, method, table, BATCH_SIZE, BATCHES)


@both_methods
@pytest.mark.table(kind="prioritized")
def test_one_shard_holds_99_percent_of_the_mass(actor, learner, table, method):
    assert SKEWED_MASSES[20:].sum() / SKEWED_MASSES.sum() == pytest.approx(0.99, abs=0.001)
    batches = draw_with_one_heavy_shard(actor, learner, table, method)
    assert_exact(batches, SKEWED_MASSES, THREE_TENS)


@pytest.mark.layouts(3)
@pytest.mark.table(kind="prioritized", alpha=0.63)
def test_the_check_fails_on_a_server_whose_alpha_is_slightly_off(actor, learner, table):
    batches = draw_with_one_heavy_shard(actor, learner, table, "sample")
    with pytest.raises(AssertionError, match="frequencies are off"):
        assert_exact(batches, SKEWED_MASSES, THREE_TENS)


@both_methods
@pytest.mark.layouts(3)
@pytest.mark.slow
def test_small_batches_do_not_round_a_small_shard_away(actor, learner, table, method):
    write_one_episode_a_shard(actor, table, [1, 2, 9])
    batches = draw(learner, method, table, 2, 400)
    assert_exact(batches, np.ones(12), np.repeat(np.arange(3), [1, 2, 9]))


@both_methods
@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
@pytest.mark.table(alpha=1.0, epsilon=0.0)
def test_plain_items(actor, learner, table, kind, method):
    priorities = np.random.default_rng(0).uniform(0.1, 5, 100)
    actor.insert_batch(table, {"obs": np.arange(100)}, priorities)
    actor.flush()
    masses = priorities if kind == "prioritized" else np.ones(100)
    assert_exact(draw(learner, method, table, BATCH_SIZE, 10), masses, np.arange(100) % 3)


@both_methods
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.table(capacity=90)
def test_whole_episodes_are_equally_likely_whatever_their_length(
    actor, learner, table, kind, method
):
    # Of three shards, one ends up with 30 short episodes and another with a single long one.
    lengths = [1, 5, 30] * 30
    write_episodes(actor, table, lengths)
    firsts = np.cumsum([0, *lengths[:-1]])
    is_kept = np.zeros(90)
    if len(actor.info(table).shards) == 1:
        is_kept[-7:] = np.cumsum(lengths[::-1])[6::-1] <= 90
    else:
        is_kept[0::3], is_kept[-17::3], is_kept[-1] = 1, 1, 1
    batches = draw(learner, method, table, 1000, 5, view=Episodes())
    drawn = np.concatenate([batch.data["obs"][:, 0] for batch in batches])
    assert_frequencies(np.searchsorted(firsts, drawn), is_kept)
    for batch in batches:
        np.testing.assert_allclose(batch.probabilities, 1 / is_kept.sum())


@both_methods
@pytest.mark.parametrize("kind", ["uniform", "episodic"])
def test_draws_without_replacement_are_distinct_and_even(actor, learner, table, kind, method):
    lengths = [2, 8, 90]
    write_one_episode_a_shard(actor, table, lengths)
    batches = draw(learner, method, table, 50, 100, view=Transitions(), replace=False)
    assert all(len(set(batch.data["obs"])) == 50 for batch in batches)
    assert_exact(batches, np.ones(100), np.repeat(np.arange(3), lengths))


@both_methods
@pytest.mark.parametrize("replace", [True, False])
def test_a_batch_is_in_random_order(actor, learner, table, method, replace):
    write_one_episode_a_shard(actor, table, [4, 4, 4])
    batches = draw(learner, method, table, 12, 150, replace=replace)
    for position in (0, 6, -1):
        assert_frequencies([batch.data["obs"][position] for batch in batches], np.ones(12))


@both_methods
def test_successive_batches_differ(actor, learner, table, method):
    write_episodes(actor, table, [100, 100, 100])
    batches = draw(learner, method, table, 16, 40)
    assert len({frozenset(batch.keys) for batch in batches}) == 40


@pytest.mark.layouts(3)
@pytest.mark.table(kind="prioritized", alpha=1.0, epsilon=0.0)
def test_a_stream_reports_true_chances_while_the_masses_swing(actor, learner, table):
    """A stream's shares lag behind, but 1 / probability must still count each item once."""
    write_one_episode_a_shard(actor, table, [10, 10, 10])
    keys = keys_of_steps(learner, table, 30)
    random = np.random.default_rng(0)
    estimates = []  # [draw, episode]
    for _, batch in zip(range(100), learner.batches(table, 500), strict=False):
        learner.update_priorities(table, keys, random.choice([1.0, 9.0], 3)[THREE_TENS])
        estimates.append(np.eye(3)[THREE_TENS[batch.data["obs"]]] / batch.probabilities[:, None])
    estimates = np.concatenate(estimates)
    standard_errors = estimates.std(axis=0) / np.sqrt(len(estimates))
    assert (standard_errors < 0.2).all()
    assert (abs(estimates.mean(axis=0) - 10) < 5.5 * standard_errors).all()


@pytest.mark.layouts(3)
def test_empty_shards_get_no_draws(actor, learner, table):
    actor.insert(table, 5)
    actor.flush()
    assert keys_and_chances(learner, table, 1)[1] == [1]


@pytest.mark.layouts(3)
def test_a_stream_finds_shards_that_were_empty_when_it_began(actor, learner, table):
    actor.insert(table, 0)
    actor.flush()
    stream = learner.batches(table, 300, prefetch=2)
    assert set(next(stream).data) == {0}
    actor.insert_batch(table, np.array([1, 2]))
    actor.flush()
    batch = [next(stream) for _ in range(20)][-1]
    assert_frequencies(batch.data, [1, 1, 1])
    np.testing.assert_allclose(batch.probabilities, 1 / 3)
