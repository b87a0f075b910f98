"""The sum tree against a running sum."""

import math

import numpy as np
import pytest

from replay_common.priorities import MAX_MASS, MIN_MASS
from replay_server.core.select.sum_tree import SumTree

# The largest has three levels.
every_size = pytest.mark.parametrize("size", [16, 1008, 65_536, 65_552, 1_100_000])


@every_size
@pytest.mark.parametrize("weighted", [False, True])
def test_a_tree_finds_what_a_running_sum_finds(size, weighted):
    rng = np.random.default_rng(size)
    drawable, masses = np.zeros(size, bool), np.ones(size)
    tree = SumTree(drawable, masses if weighted else None)
    for count in [1, 5, size, 3, 300, size // 2]:
        leaves = rng.integers(size, size=count)
        drawable[leaves] = rng.random(count) < 0.6
        drawable[leaves[0]] = True
        if weighted:
            masses[leaves] = rng.integers(1, 1000, count)  # whole, so that sums are exact
        tree.touch(leaves)
        running = np.cumsum(drawable * masses)
        assert tree.total == running[-1]
        edges = rng.choice(running, 200) % running[-1]
        targets = np.concatenate([[0], edges, rng.random(500) * running[-1]])
        np.testing.assert_array_equal(
            tree.find(targets), np.searchsorted(running, targets, "right")
        )


@pytest.mark.parametrize("size", [1008, 80_000])
def test_the_total_is_the_sum_of_the_leaves_after_wild_updates(size):
    rng = np.random.default_rng(0)
    drawable, masses = np.arange(size) < size // 2, np.full(size, 1e-3)
    tree = SumTree(drawable, masses)
    tree.touch(np.arange(size))
    for swing in [1e12, 1e-6] * 1000:
        leaves = np.append(rng.integers(20, size=8), 7)
        masses[leaves] = np.append(rng.random(8), swing)
        tree.touch(leaves)
        assert tree.total > swing
    assert tree.total == pytest.approx(math.fsum(masses[drawable]), rel=1e-13)
    assert drawable[tree.find(rng.random(20_000) * tree.total)].all()


@every_size
@pytest.mark.parametrize("bounds", [(0.1, 1), (1e-6, 1e12), (MIN_MASS, MAX_MASS)])
def test_the_ends_of_the_random_range_find_live_leaves(size, bounds):
    rng = np.random.default_rng(1)
    for live in [1, 3, 50, size]:
        drawable = np.zeros(size, bool)
        drawable[rng.integers(1, size // 2, live)] = True
        tree = SumTree(drawable, np.exp(rng.uniform(*np.log(bounds), size)))
        tree.touch(np.arange(size))
        targets = np.array([0, np.nextafter(1, 0), 1]) * tree.total
        assert drawable[tree.find(targets)].all()


@every_size
@pytest.mark.parametrize("weighted", [False, True])
def test_a_part_gives_each_of_its_leaves_its_own_mass(size, weighted):
    rng = np.random.default_rng(size)
    drawable = rng.random(size) < min(0.7, 3000 / size)
    masses = rng.integers(1, 4, size).astype(float) if weighted else np.ones(size)
    tree = SumTree(drawable, masses if weighted else None)
    tree.touch(np.arange(size))
    for _ in range(40):
        # At the edges of nodes of every height, and next to them.
        edges = rng.integers(size + 1, size=4) // (unit := 16 ** rng.integers(5, size=4)) * unit
        a, b, c, d = np.sort(edges + rng.integers(-1, 2, 4)).clip(0, size).tolist()
        spans = [slice(c, d), slice(a, b)][: rng.integers(3)]
        inside = [span.start + np.flatnonzero(drawable[span]) for span in spans]
        leaves = np.sort(np.concatenate([np.arange(0), *inside]))
        expected, part = np.repeat(leaves, masses[leaves].astype(int)), tree.part(spans)
        assert part.total == len(expected)
        for shift in (0, 0.5) if len(expected) else ():
            found = part.slots_at(np.arange(len(expected)) + shift, rng)
            np.testing.assert_array_equal(np.sort(found), expected)


@every_size
def test_a_part_is_exact_beside_far_heavier_leaves(size):
    rng = np.random.default_rng(0)
    span, masses = slice(size // 3, size - 3), np.full(size, MAX_MASS)
    masses[span], drawable = MIN_MASS * (1 + rng.random(size)[span]), rng.random(size) < 0.5
    tree = SumTree(drawable, masses)
    tree.touch(np.arange(size))
    part = tree.part([span])
    assert part.total == pytest.approx(math.fsum((masses * drawable)[span]), rel=1e-13, abs=0)
    found = part.slots_at(np.append([0, np.nextafter(1, 0), 1], rng.random(500)) * part.total, rng)
    assert drawable[found].all()
    assert span.start <= found.min() <= found.max() < span.stop


@pytest.mark.parametrize("count", [3, 5000])
@pytest.mark.parametrize("heaviest", [None, 4.0, 3000.0])
@pytest.mark.parametrize(("size", "held"), [(48, 48), (70_000, 300), (70_000, 70_000)])
def test_rejection_and_the_walk_both_draw_by_weight(size, held, heaviest, count):
    rng = np.random.default_rng(0)
    drawable = (np.arange(size) < held) & (rng.random(size) < 0.8)
    drawable[held - 1] = True
    masses = np.ones(size)
    tree = SumTree(drawable, masses if heaviest else None)
    tree.touch(np.arange(size))
    tree.draw(rng, 1)
    if heaviest:  # after a draw, so that the bound has to follow
        masses[:] = rng.uniform(0.1, 2, size)
        masses[held - 1] = heaviest
        tree.touch(np.arange(size))
    draws = [tree.draw(rng, count) for _ in range(max(1500 // count, 40))]
    slots, found = map(np.concatenate, zip(*draws, strict=True))
    assert len(slots) == len(draws) * count
    assert drawable[slots].all()
    np.testing.assert_array_equal(found, masses[slots])
    # By eighths of the table and by weight, with the last leaf apart.
    kinds = np.minimum(np.arange(size) * 8 // held, 7) * 2 + (masses > 1)
    kinds[held - 1] = 16
    expected = np.bincount(kinds, masses * drawable) / tree.total * len(slots)
    seen = np.bincount(kinds[slots], minlength=17)
    assert (np.abs(seen - expected) <= 4.5 * np.sqrt(expected) + 1).all()


def test_a_weight_that_dwarfs_the_rest_is_walked_to():
    masses = np.ones(100_000)
    masses[77] = 1e30
    tree = SumTree(None, masses)
    tree.touch(np.arange(len(masses)))
    assert (tree.draw(np.random.default_rng(0), 50_000)[0] == 77).all()
