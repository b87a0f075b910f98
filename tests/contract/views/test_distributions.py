"""Seeded tests of frequencies. Each also shows that it would fail on slightly wrong ones."""

import numpy as np
import pytest

from replay_client import Offsets, Sequences, Streams
from tests.contract.views.plain import hindsight, insert, with_goals
from tests.support import draw, episode, write_episode
from tests.support.frequencies import assert_only, skewed

pytestmark = pytest.mark.layouts(3, 1, slow=[1])


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0)
def test_offsets_draw_the_edges_of_an_episode_as_they_do_its_middle(actor, learner, table):
    priorities = np.arange(40) % 3 + 1.0
    actor.insert_episode(table, episode(0, 2), priorities[:2])
    actor.insert_episode(table, episode(2, 28), priorities[2:30])
    write_episode(writer := actor.writer(table), 30, 10, ending=None, priority=2)
    actor.flush()
    priorities[30:], priorities[37:] = 2, 0  # whose chunks have yet to arrive
    view = Offsets({"obs": [-2, 0], "action": range(4)})
    batch = learner.sample(table, 200_000, view=view, fields=["obs"])
    drawn = batch.data["obs"][:, 1]
    assert_only(
        drawn, priorities, skewed(priorities, slice(27, 30)), skewed(priorities, slice(30, 40))
    )
    np.testing.assert_allclose(batch.probabilities, priorities[drawn] / priorities.sum())
    writer.close()


def stream_chances(lengths, rows, start_chances):
    """[rows, observations]: a window's first row is any step, and each row leads to the next."""
    lasts = np.cumsum(np.add(lengths, 1)) - 1
    chances = np.ones((rows, lasts[-1] + 1))
    chances[0, lasts] = 0
    for row in range(1, rows):
        chances[row] = np.roll(chances[row - 1], 1)
        chances[row, lasts - lengths] = chances[row - 1, lasts].sum() * start_chances
    return chances / chances[0].sum()


def test_streams_train_on_an_episodes_first_step_as_often_as_on_its_hundredth(
    actor, learner, table
):
    insert(actor, table, *[episode(0, 200)] * 4)
    windows = learner.sample(table, 20_000, view=Streams(64), fields=["obs"]).data["obs"]
    streams = np.bincount(windows.ravel())
    assert streams[[0, 199]] / streams[100] == pytest.approx(1, abs=0.1)
    data = learner.sample(table, 20_000, view=Sequences(64, pad=True), fields=["obs", "mask"]).data
    sequences = np.bincount(data["obs"][:, :-1][data["mask"]])
    assert 40 < sequences[100] / sequences[0] < 130  # 64, from about 100 draws of the first step

    # The rows of a window depend on each other, so take one from each.
    drawn = windows[np.arange(20_000), np.random.default_rng(0).integers(64, size=20_000)]
    chances = stream_chances([200], 64, np.ones(1)).mean(axis=0)
    assert chances.max() / chances.min() < 1.02
    assert_only(drawn // 67, chances.reshape(3, 67).sum(axis=1), [1.15, 1, 1])


@pytest.mark.layouts(1)
def test_a_stream_goes_on_with_any_episode_evenly_whatever_its_length(actor, learner, table):
    lengths = np.array([1, 2, 3, 9])
    insert(actor, table, *map(episode, np.cumsum(lengths + 1) - lengths - 1, lengths))
    windows = learner.sample(table, 200_000, view=Streams(7), fields=["obs"]).data["obs"]
    even = np.full(4, 1 / 4)
    right, *wrong = (
        stream_chances(lengths, 7, starts / starts.sum())
        for starts in (even, lengths, skewed(even, 3, by=0.1))
    )
    assert_only(windows[:, 0], right[0], skewed(right[0], slice(9, None)))
    for row in (3, 6):
        assert_only(windows[:, row], right[row], *(each[row] for each in wrong))


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_hindsight_picks_goals_evenly(actor, learner, table, strategy):
    insert(actor, table, with_goals(0, 4))
    data = learner.sample(table, 200_000, view=hindsight(strategy=strategy, ratio=1)).data
    steps, goals = data["obs"]["achieved_goal"], data["obs"]["desired_goal"]
    chances = np.ones((4, 5))  # [step, goal]
    chances[:, 0] = 0
    chances = np.triu(chances, 1) if strategy == "future" else chances
    chances /= chances.sum(axis=1, keepdims=True)
    too_often_the_last = skewed(chances, (slice(None), 4))
    assert_only(5 * steps + goals, chances, too_often_the_last)
    assert_only(goals[steps == 1], chances[1], skewed(chances[1], 2, by=0.1))


def test_hindsight_draws_steps_evenly_and_not_episodes(actor, learner, table):
    insert(actor, table, with_goals(0, 5), with_goals(5, 50))
    batches = draw(learner, "batches", table, 25_000, 8, view=hindsight())
    steps = np.concatenate([batch.data["obs"]["achieved_goal"] for batch in batches])
    assert_only(steps, np.ones(55), np.repeat([10, 1], [5, 50]))
    assert_only(steps >= 5, [1, 10], [1.05, 10])


@pytest.mark.layouts(1)
def test_any_row_is_as_likely_to_be_relabelled(actor, learner, table):
    insert(actor, table, with_goals(0, 5))
    batches = draw(learner, "batches", table, 5, 1500, view=hindsight(), prefetch=256)
    spared = [np.argmin(batch.data["relabelled"]) for batch in batches]
    assert_only(spared, np.ones(5), [1, 1, 1, 1, 1.8])


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0, capacity=60)
def test_the_newest_steps_are_drawn_by_their_priorities(actor, learner, table):
    shards = len(learner.info(table).shards)
    lengths = [20, 20, 20, 13, 3, 8]  # Three shards get 20 and 13, 20 and 3, and 20 and 8.
    priorities = np.arange(84) % 4 + 1.0
    for first, steps in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        actor.insert_episode(table, episode(first, steps), priorities[first : first + steps])
    actor.flush()
    newest = np.r_[54:84] if shards == 1 else np.r_[63:73, 33:40, 73:76, 58:60, 76:84]
    chances, one_more = np.zeros((2, 84))
    chances[newest] = one_more[newest] = priorities[newest]
    one_more[newest[0] - 1] = 0.01
    batch = learner.sample(table, 200_000, newest=30, fields=["obs"])
    assert_only(batch.data["obs"], chances, one_more, skewed(chances, slice(76, 84)))
    np.testing.assert_allclose(batch.probabilities, chances[batch.data["obs"]] / chances.sum())
