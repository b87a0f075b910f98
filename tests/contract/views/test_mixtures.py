"""One batch from several tables: counts, spread, waits, updates and refusals."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

from replay_client import (
    Actor,
    Episodes,
    InvalidInputError,
    Learner,
    Ragged,
    ReplayTimeoutError,
    Transitions,
)
from replay_server import Server, Table
from tests.contract.views.plain import hindsight, insert, with_goals
from tests.support import PATIENCE, assert_identical, draw, episode, raises_naming
from tests.support.frequencies import assert_only, skewed

both_methods = pytest.mark.parametrize("method", ["sample", "batches"])

SETTINGS = {
    "plain": {},
    "prioritized": {"kind": "prioritized", "alpha": 1, "epsilon": 0, "mutable": ["state"]},
    "episodic": {"kind": "episodic"},
    "large": {"capacity": 1_000_000},
    "jpeg": {"jpeg": ["x"]},
    "ratio": {"samples_per_insert": 1, "min_size": 1, "tolerance": 10},
    "slow to fill": {"min_size": 3},
    "queue": {"kind": "queue"},
}
SPARE = {"plain": 50, "prioritized": 6, "ratio": 5, "slow to fill": 2}  # or else one table


@pytest.fixture(scope="module")
def served():
    names = {sort: [f"{sort} {n}" for n in range(SPARE.get(sort, 1))] for sort in SETTINGS}
    tables = [
        Table(name, **{"capacity": 1000} | SETTINGS[sort]) for sort in names for name in names[sort]
    ]
    with Server(tables, shards=1, seed=0) as server:
        yield server, names


@pytest.fixture
def actor(served):
    with Actor(served[0].address) as actor:
        yield actor


@pytest.fixture
def learner(served):
    with Learner(served[0].address, seed=0) as learner:
        yield learner


@pytest.fixture
def new(served, actor):
    """Gives the name of an unused table, with these items or this episode in it."""

    def make(values=None, sort="plain", priorities=None):
        name = served[1][sort].pop()
        if isinstance(values, dict) and "obs" in values:
            insert(actor, name, values)
        elif values is not None:
            actor.insert_batch(name, values, priorities)
            actor.flush()
        return name

    return make


def test_every_minibatch_is_half_demonstrations_however_few_they_are(new, learner):
    demos, online = new(-1 - np.arange(10)), new(np.arange(1_000_000), "large")
    batch = learner.sample({demos: 0.5, online: 0.5}, 256)
    assert (batch.data.reshape(8, 32) < 0).sum(axis=1).tolist() == [16] * 8
    assert batch.tables.tolist() == np.where(batch.data < 0, demos, online).tolist()
    np.testing.assert_allclose(batch.probabilities, np.where(batch.data < 0, 0.05, 0.5e-6))
    assert set(batch.weights) == {1}
    assert learner.sample(demos, 1).tables is None


def test_counts_are_exact_and_every_slice_has_about_the_mix_of_the_whole(new, learner):
    names = [new(np.array([number])) for number in range(3)]
    tenths = [Fraction(n, 10) for n in (1, 2, 7)]
    all_shares = [tenths, (1, 1, 1), (1, 3, 0), (0, 0, 5), (1, 1000, 1), (2, 1, 1), (5, 3, 11)]
    for shares, size in itertools.product(all_shares, [1, 2, 10, 64]):
        batch = learner.sample(dict(zip(names, map(float, shares), strict=True)), size)
        assert batch.tables.tolist() == [names[number] for number in batch.data]
        for number, share in enumerate(shares):
            rows, exact = batch.data == number, Fraction(share) * size / sum(shares)
            assert math.floor(exact) <= rows.sum() <= math.ceil(exact)
            np.testing.assert_allclose(batch.probabilities[rows], float(exact / size))
            lead = np.cumsum([0, *rows]) - np.arange(size + 1) * rows.mean()
            assert np.ptp(lead) < 2  # rows too many or too few, in the worst slice


def test_remainders_go_by_lot_and_rows_by_their_tables_chances(new, learner):
    priorities = np.array([1.0, 2, 5])
    shares = {
        new(np.arange(2)): 0.1,
        new(np.arange(2, 5)): 0.25,
        new(np.arange(5, 12)): 0.65,
    }
    batches = draw(learner, "batches", shares, 3, 6000, prefetch=1000)
    sources = np.searchsorted([2, 5], [batch.data for batch in batches], side="right")
    for number, remainder in enumerate([0.3, 0.75, 0.95]):
        is_rounded_up = (sources == number).sum(axis=1) - (number == 2)
        off = min(remainder, 1 - remainder) * 0.15 + 0.02
        assert_only(
            is_rounded_up, [1 - remainder, remainder], [1 - remainder + off, remainder - off]
        )

    weighted = new({"state": np.arange(2, 5)}, "prioritized", priorities)
    batch = learner.sample({new({"state": np.arange(2)}): 0.3, weighted: 0.7}, 200_000)
    chances = np.array([0.15, 0.15, *0.7 * priorities / 8])
    assert_only(
        batch.data["state"], chances, skewed(chances, 3), skewed(chances, slice(2), by=0.04)
    )


def test_updates_go_to_each_rows_own_table(new, learner):
    names = [new({"state": np.arange(n, n + 4)}, "prioritized") for n in (1, 11)]
    shares = dict.fromkeys(names, 1)
    batch = learner.sample(shares, 200)
    for tables in (batch.tables, batch.tables.tolist(), batch.tables.astype(object)):
        learner.update_priorities(tables, batch.keys, batch.data["state"])
    in_minibatches = batch.tables.reshape(8, 25), batch.keys.reshape(8, 25)
    learner.update(*in_minibatches, {"state": -batch.data["state"].reshape(8, 25)})
    padded = np.stack([batch.keys, np.full(200, -1)], axis=1)
    learner.update(batch.tables, padded, {"state": batch.data["state"][:, None] * [-1, 0]})

    batch = learner.sample(shares, 200, beta=1)
    priorities, is_first = -batch.data["state"], batch.tables == names[0]
    assert set(priorities[is_first]) == {1, 2, 3, 4}
    assert set(priorities[~is_first]) == {11, 12, 13, 14}
    np.testing.assert_allclose(batch.probabilities, priorities / np.where(is_first, 10, 50) / 2)
    np.testing.assert_allclose(batch.weights, np.where(is_first, 1, 11) / priorities, rtol=1e-6)
    assert [learner.info(name).stale_updates for name in names] == [0, 0]


def test_an_update_that_one_table_refuses_changes_no_table(new, learner):
    mutable, fixed = new({"state": np.ones(1)}, "prioritized"), new({"state": np.ones(1)})
    batch = learner.sample({mutable: 1, fixed: 1}, 2)
    with raises_naming(InvalidInputError, fixed, "mutable"):
        learner.update(batch.tables, batch.keys, {"state": np.zeros(2)})
    for tables, facts in [
        (batch.tables[:1], ["batch.tables", "(1,)"]),
        ({mutable: 1, fixed: 1}, ["batch.tables"]),
        (None, ["batch.tables", "None"]),
        ([mutable, [mutable]], ["batch.tables"]),
        ([mutable, "plane 0"], ["no table", "plane 0"]),
    ]:
        with raises_naming(InvalidInputError, *facts):
            learner.update(tables, batch.keys, {"state": np.zeros(2)})
        with raises_naming(InvalidInputError, *facts):
            learner.update_priorities(tables, batch.keys, [1, 1])
    assert learner.sample(mutable, 1).data["state"] == [1]


def test_tables_may_differ_in_what_is_not_drawn(new, learner):
    first = new({"note": ["a"], "x": np.array([1]), "y": np.zeros((1, 2))})
    second = new({"y": np.zeros((1, 3)), "x": np.array([2]), "z": Ragged([[1]])})
    data = learner.sample({first: 1, second: 1}, 2, fields=["x"]).data
    assert_identical(data, {"x": np.array([1, 2])})


def test_a_batch_is_nested_as_the_first_table_is_even_with_no_row_of_it(new, learner):
    first, second = new({"a": np.zeros(1), "b": np.zeros(1)}), new({"b": np.ones(1), "a": [2.0]})
    data = learner.sample({first: 1e-12, second: 1}, 1).data
    assert list(data.items()) == [("a", 2), ("b", 1)]


def test_hindsight_gives_its_function_the_extras_that_all_tables_have(new, learner):
    both = {"speed": np.ones(2)}
    demos = new(with_goals(0, 2) | {"extras": {"source": ["me", "me"], **both}})
    online = new(with_goals(10, 2) | {"extras": {**both, "source": np.zeros(2)}})
    given = []

    def reward(achieved, desired, extras):
        given.append(list(extras))
        return desired

    view = hindsight(reward, strategy="final", ratio=1)
    for _ in range(12):  # A batch of one row comes from either table.
        batch = learner.sample({demos: 1, online: 1}, 1, view=view, fields=["reward"])
        assert batch.data == {"reward": 2 if batch.tables == demos else 12}
    assert given == [["speed"]] * 12


def test_hindsight_needs_goals_that_agree_even_if_they_are_not_drawn(new, learner):
    wide = {"achieved_goal": np.zeros((3, 2)), "desired_goal": np.zeros((3, 2))}
    shares = {new(with_goals(0, 2)): 1, new(episode(0, 2) | {"obs": wide}): 1}
    with raises_naming(InvalidInputError, *shares, "achieved_goal"):
        learner.sample(shares, 2, view=hindsight(), fields=["reward"])
    assert len(learner.sample(shares, 2, view=hindsight(), fields=["action"]).keys) == 2


PICTURE = np.zeros((1, 8, 8), np.uint8)


@pytest.mark.parametrize(
    ("values", "sort", "facts"),
    [
        ({"x": PICTURE.astype(np.int8)}, "plain", ["uint8", "int8"]),
        ({"x": PICTURE[:, :4]}, "plain", ["(4, 8)"]),
        ({"x": PICTURE, "y": np.ones(1)}, "plain", ["no item['y']", "fields="]),
        ({"x": Ragged(PICTURE)}, "plain", ["any"]),
        ({"x": PICTURE}, "jpeg", ["JPEG"]),
        (episode(0, 1), "plain", ["Transitions", "plain items"]),
    ],
    ids=["dtype", "shape", "path", "ragged", "jpeg", "episodes"],
)
def test_tables_that_disagree_are_refused_before_any_draw(new, learner, values, sort, facts):
    names = new({"x": PICTURE}), new(values, sort)
    for method, size in itertools.product(["sample", "batches"], [1, 8]):
        with raises_naming(InvalidInputError, *names, *facts):
            draw(learner, method, dict.fromkeys(names, 1), size, 1)
    assert [learner.info(name).sampled for name in names] == [0, 0]


def test_kinds_with_different_default_views_need_one_named(new, learner):
    shares = {new(episode(0, 2)): 1, new(episode(10, 3), "episodic"): 1}
    with raises_naming(InvalidInputError, "Transitions", "Episodes", "one view"):
        learner.sample(shares, 2)
    assert (learner.sample(shares, 2, view=Transitions()).data["obs"] // 10).tolist() == [0, 1]
    data = learner.sample(shares, 2, view=Episodes()).data
    assert data["obs"].tolist() == [[0, 1, 2, 0], [10, 11, 12, 13]]


def test_bad_mixtures(new, learner):
    name, queue = new(np.arange(3)), new(sort="queue")
    weighted = new({"state": np.ones(1)}, "prioritized")
    for shares, options, facts in [
        ({}, {}, ["above 0"]),
        ({name: 0}, {}, ["above 0"]),
        ({name: math.inf}, {}, ["finite"]),
        *(({name: share}, {}, [name, "share"]) for share in (-1, math.nan, "1", None, True)),
        ({name: 1, "plane 0": 0}, {}, ["no table", "plane 0"]),
        ({name: 1, 7: 1}, {}, ["no table", 7]),
        ({name: 1, queue: 1}, {}, [queue, "take"]),
        ([name, weighted], {}, ["no table"]),
        ({name: 1, weighted: 1}, {"replace": False}, [weighted, "replace=False"]),
        ({name: 1}, {"fields": ["y"]}, ["names no field"]),
    ]:
        for call in (learner.sample, lambda *a, **k: next(learner.batches(*a, **k))):
            with raises_naming(InvalidInputError, *facts):
                call(shares, 2, **options)
    assert learner.info(name).sampled == 0


@both_methods
def test_each_tables_min_size_holds_and_a_share_of_0_is_not_waited_for(new, actor, learner, method):
    ready, filling, empty = new(np.arange(3)), new(np.arange(2), "slow to fill"), new()
    shares = {ready: 1, filling: 1, empty: 0}
    call = learner.sample if method == "sample" else lambda *a, **k: next(learner.batches(*a, **k))
    with raises_naming(ReplayTimeoutError, filling, "has 2 steps", "needs 3"):
        call(shares, 4, timeout=0.1)
    assert learner.info(ready).sampled == 0
    actor.insert(filling, 2)
    assert call(shares, 4, timeout=PATIENCE).tables.tolist() == [ready, filling] * 2


@pytest.mark.parametrize("order", [list, reversed])
def test_a_ratio_holds_and_no_table_counts_a_batch_that_timed_out(new, actor, learner, order):
    names = new(np.arange(5), "ratio"), new(np.arange(3))
    shares, drawn = dict.fromkeys(order(names), 1), 0
    with raises_naming(ReplayTimeoutError, names[0], "samples_per_insert"):
        while drawn < 100:
            drawn += len(learner.sample(shares, 4, timeout=0).keys) // 2
    assert 14 <= drawn <= 16  # one for each step past min_size, and the tolerance
    assert [learner.info(name).sampled for name in names] == [drawn, drawn]
    actor.insert_batch(names[0], np.arange(4))
    assert len(draw(learner, "batches", shares, 4, 2)) == 2


def test_a_wait_for_one_tables_data_frees_the_actor_from_anothers_ratio(new, actor, learner):
    online, wins = new(sort="ratio"), new()

    def act():
        for number in range(30):
            actor.insert(online, number)
            actor.flush(PATIENCE)
        actor.insert(wins, 99)

    acting = ThreadPoolExecutor(1).submit(act)
    assert learner.sample({online: 1, wins: 1}, 2, timeout=PATIENCE).data[1] == 99
    acting.result()


def test_a_path_that_one_table_lacks_names_that_table(new, learner):
    has, lacks = new({"x": np.arange(3), "y": np.arange(3)}), new({"x": np.arange(3)})
    with raises_naming(InvalidInputError, lacks, "'y' names no field"):
        learner.sample({has: 1, lacks: 1}, 2, fields=["y"])


def test_a_ratio_is_not_spent_while_a_view_has_nothing_in_another_table(new, actor, learner):
    names = new(with_goals(0, 5), "ratio"), new()
    writer, obs = actor.writer(names[1]), {"achieved_goal": 0, "desired_goal": 0}
    writer.reset(obs)
    writer.step(0, obs, 0, False, False)
    learner.sample(dict.fromkeys(names, 1), 2, timeout=PATIENCE)
    with raises_naming(ReplayTimeoutError, names[1], "can draw none"):
        learner.sample(dict.fromkeys(names, 1), 2, view=hindsight(), timeout=0)
    assert learner.info(names[0]).sampled == 1
