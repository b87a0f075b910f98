import numpy as np
import pytest

from replay_server.resharding.dealing import deal_episodes, deal_items, shares


@pytest.mark.parametrize("shards", [1, 3, 8])
@pytest.mark.parametrize("count", [400, 50_000])
def test_episodes_of_many_lengths_come_out_even_at_every_age(count, shards):
    lengths = np.random.default_rng(count).geometric(1 / 50, count)
    targets = deal_episodes(lengths, shards)
    assert (np.bincount(targets, lengths) == shares(lengths.sum(), shards)).all()
    older = np.bincount(targets[: count // 2], lengths[: count // 2])
    assert np.ptp(older) <= 2 * lengths.max()


@pytest.mark.parametrize(
    ("lengths", "totals"),
    [([], [0, 0]), ([7], [0, 7]), ([5, 5, 5], [5, 10]), ([100] + [1] * 100, [100, 100])],
)
def test_episodes_come_as_near_to_even_as_they_can(lengths, totals):
    targets = deal_episodes(np.array(lengths, np.int64), 2)
    assert sorted(np.bincount(targets, lengths, 2)) == totals


def test_items_get_exact_shares_and_few_chunks_are_split():
    chunks = np.repeat(np.arange(300), np.tile([8, 1, 3], 100))
    targets = deal_items(chunks, 5, 3)
    assert (np.bincount(targets) == shares(1205, 3) - shares(5, 3)).all()
    assert len(set(zip(chunks, targets, strict=True))) <= 303
    assert deal_items(np.arange(5), 5, 3).tolist() == [2, 0, 1, 2, 0]
