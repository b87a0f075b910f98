"""Small examples of offsets, streams, hindsight and `newest`, with their values written out."""

import threading

import numpy as np
import pytest

from replay_client import (
    InvalidInputError,
    Offsets,
    ReplayTimeoutError,
    Sequences,
    Streams,
)
from tests.contract.views.plain import hindsight, insert, with_goals
from tests.support import PATIENCE, assert_identical, draw, episode, raises_naming, write_episode

pytestmark = pytest.mark.layouts(1)


def test_a_chunk_repeats_the_last_action_and_obs_runs_one_further(actor, learner, table):
    insert(actor, table, episode(0, 3) | {"action": np.array([4, 5, 6])})
    view = Offsets({"action": range(3), "obs": [-2, 0, 2, 3], "terminated": [0, 1], "reward": 0})
    data = learner.sample(table, 3, view=view, replace=False).data
    [row] = np.flatnonzero(data["action"][:, 0] == 5)
    masks = {path: mask[row].tolist() for path, mask in data.pop("mask").items()}
    assert {name: values[row].tolist() for name, values in data.items()} == {
        "action": [5, 6, 6],
        "obs": [0, 1, 3, 3],
        "terminated": [False, True],
        "reward": 0.5,
    }
    assert masks == {
        "action": [True, True, False],
        "obs": [False, True, True, False],
        "terminated": [True, True],
        "reward": True,
    }


def test_offsets_keep_the_places_in_a_tuple_and_take_keys_with_dots(actor, learner, table):
    n = np.arange(2)
    obs = {"observation.images.top": n, "observation.state": (n + 10, [n + 20, n + 30]), "x": n}
    insert(actor, table, episode(0, 1) | {"obs": obs, "extras": {}})
    paths = {"obs.observation.images": np.array([1]), "obs.observation.state.1.0": np.int64(1)}
    state = (None, [np.array([21]), None])
    assert_identical(
        learner.sample(table, 1, view=Offsets(paths)).data,
        {
            "obs": {"observation.images.top": np.array([[1]]), "observation.state": state},
            "mask": dict(zip(paths, [np.array([[True]]), np.array([True])], strict=True)),
        },
    )


@pytest.mark.parametrize(
    ("view", "steps"),
    [
        (Offsets({"obs": [0, 3]}), 3),
        (Offsets({"obs": 0, "action": [0, 3]}), 4),
        (Offsets({"obs": 0, "truncated": 2}), 3),
        (Streams(4), 4),
    ],
    ids=str,
)
def test_a_step_is_drawable_once_its_furthest_offset_has_arrived(
    actor, learner, table, view, steps
):
    writer = actor.writer(table)
    write_episode(writer, 0, steps - 1, ending=None)
    actor.flush()
    with raises_naming(ReplayTimeoutError, table, "can draw none"):
        learner.sample(table, 1, view=view, timeout=0)
    writer.step(0, steps, 0, False, False)
    actor.flush()
    assert learner.sample(table, 1, view=view, timeout=0).probabilities == [1]
    writer.close()  # which truncates the episode
    actor.flush()
    assert learner.sample(table, 1, view=view, timeout=0).probabilities == [1 / steps]


def test_a_stream_has_a_row_for_each_observation(actor, learner, table):
    insert(actor, table, episode(4, 2) | {"extras": {"value": np.array([7, 8])}})
    batch = learner.sample(table, 2, view=Streams(5), replace=False)
    data, [second, first] = batch.data, np.argsort(-batch.data["obs"][:, 0])
    data["extras"] = data["extras"]["value"]
    assert {name: values[second].tolist() for name, values in data.items()} == {
        "obs": [5, 6, 4, 5, 6],
        "action": [-5, 0, -4, -5, 0],
        "extras": [8, 0, 7, 8, 0],
        "reward": [2, 2.5, 0, 2, 2.5],
        "is_first": [False, False, True, False, False],
        "is_last": [False, True, False, False, True],
        "is_terminal": [False, True, False, False, True],
        "keys": [batch.keys[second], -1, batch.keys[first], batch.keys[second], -1],
    }


@pytest.mark.table(capacity=6)
def test_a_stream_with_no_start_to_go_on_from_begins_again_at_its_own(actor, learner, table):
    insert(actor, table, episode(0, 9, terminated=False))
    data = learner.sample(table, 5, view=Streams(5), replace=False).data
    assert sorted(data["obs"][:, 0]) == [4, 5, 6, 7, 8]  # 3 is held, but not the reward before it
    [row] = np.flatnonzero(data["obs"][:, 0] == 7)
    assert data["obs"][row].tolist() == [7, 8, 9, 7, 8]
    assert data["reward"][row].tolist() == [3, 3.5, 4, 0, 3.5]
    assert data["is_first"][row].tolist() == [False, False, False, True, False]
    assert not data["is_terminal"].any()


@pytest.mark.parametrize(
    ("view", "extras"),
    [(Streams(2), {}), (hindsight(), {}), (hindsight(), None), (hindsight(), {"none": ()})],
    ids=["streams", "hindsight", "hindsight without", "hindsight nested"],
)
def test_extras_without_fields(actor, learner, table, view, extras):
    insert(actor, table, with_goals(0, 3) | ({} if extras is None else {"extras": extras}))
    assert learner.sample(table, 4, view=view).data.get("extras") == extras


def test_future_goals_come_after_the_step_and_204_of_256_rows_get_one(actor, learner, table):
    insert(actor, table, with_goals(0, 4))
    data = learner.sample(table, 256, view=hindsight()).data
    marks, goals = data["relabelled"], data["obs"]["desired_goal"]
    assert marks.sum() == 204
    assert set(goals[marks & (data["obs"]["achieved_goal"] == 1)]) == {2, 3, 4}
    assert set(goals[~marks]) == {-1}
    assert_identical(data["next_obs"]["desired_goal"], goals)
    now = data["obs"]["achieved_goal"]
    assert_identical(data["reward"], np.float32(np.where(marks, now + 1 == goals, now / 2)))
    assert_identical(data["terminated"], now == 3)  # as it was stored


@pytest.mark.parametrize(("ratio", "size", "rows"), [(0.29, 100, 29), (0.8, 1, 0), (0, 9, 0)])
@pytest.mark.parametrize("method", ["sample", "batches"])
def test_the_functions_are_called_once_a_batch_in_the_callers_thread(
    actor, learner, table, method, ratio, size, rows
):
    insert(actor, table, with_goals(0, 4))
    calls = []

    def judge(achieved, desired, extras):
        calls.append((achieved.shape, desired.shape, extras, threading.current_thread()))
        return [1] * len(achieved)

    view = hindsight(judge, ratio=ratio, terminated=judge)
    batches = draw(learner, method, table, size, 5, view=view)
    assert [batch.data["relabelled"].sum() for batch in batches] == [rows] * 5
    assert calls == [((rows,), (rows,), {}, threading.current_thread())] * (10 if rows else 0)


def test_a_function_may_change_its_arguments_and_cannot_end_the_batches(actor, learner, table):
    def spoil(achieved, desired, extras):
        achieved -= 7
        desired += 7
        return np.zeros(len(achieved))

    insert(actor, table, with_goals(0, 1))
    view = hindsight(spoil, ratio=1, terminated=lambda achieved, desired, _: achieved == desired)
    assert learner.sample(table, 4, view=view).data["terminated"].all()
    with raises_naming(RuntimeError, "StopIteration"):
        next(learner.batches(table, 4, view=hindsight(lambda *_: next(iter([])))))


def test_a_stream_goes_on_from_an_older_start_if_none_is_among_the_newest(actor, learner, table):
    insert(actor, table, episode(0, 10))
    data = learner.sample(table, 20, view=Streams(8), newest=3).data
    assert data["is_first"].sum() == 20
    assert not data["obs"][data["is_first"]].any()


def test_hindsight_waits_for_an_episode_to_end(actor, learner, table):
    writer = actor.writer(table)
    writer.reset({"achieved_goal": 0, "desired_goal": -1})
    writer.step(0, {"achieved_goal": 1, "desired_goal": -1}, 0, False, False)
    actor.flush()
    with raises_naming(ReplayTimeoutError, table, "can draw none"):
        learner.sample(table, 1, view=hindsight(), timeout=0)
    writer.close()
    data = learner.sample(table, 1, view=hindsight(ratio=1), timeout=PATIENCE).data
    assert (data["obs"]["desired_goal"], data["reward"], data["truncated"]) == (1, 1, True)


@pytest.mark.table(jpeg=["obs.seen"], jpeg_quality=100)
def test_a_jpeg_can_be_the_goal_of_a_plain_picture(actor, learner, table):
    pictures = np.arange(3, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    insert(actor, table, episode(0, 2) | {"obs": {"seen": pictures, "goal": pictures * 0}})
    options = {"strategy": "final", "ratio": 1, "achieved": "seen", "desired": "goal"}
    view = hindsight(lambda seen, goal, _: (seen == goal).all(axis=(1, 2)), **options)
    data = learner.sample(table, 8, view=view).data
    assert (data["obs"]["goal"] == 2).all()
    assert_identical(data["reward"], np.float32(data["terminated"]))


@pytest.mark.parametrize(
    ("nest", "paths", "given"),
    [
        (lambda a, d: (a, d), ("0", "1"), lambda a, d: (a, d)),
        (lambda a, d: {"g": {"a": [a], "d": [d]}}, ("g.a", "g.d"), lambda a, d: ([a], [d])),
        (lambda a, d: {"is.at": a, "go.to": d}, ("is.at", "go.to"), lambda a, d: (a, d)),
        (
            lambda a, d: {"a.x": a, "d.y": -d, "a.y": -a, "d.x": d},
            ("a", "d"),
            lambda a, d: ({"a.x": a, "a.y": -a}, {"d.y": -d, "d.x": d}),
        ),
    ],
    ids=["tuple", "deep", "dots", "several keys"],
)
def test_the_functions_get_each_goal_nested_as_it_was_written(
    actor, learner, table, nest, paths, given
):
    insert(actor, table, episode(0, 2) | {"obs": nest(np.array([1, 2, 3]), np.full(3, 9))})
    calls = []

    def judge(achieved, desired, extras):
        calls.append((achieved, desired))
        return np.zeros(4)

    view = hindsight(judge, strategy="final", ratio=1, achieved=paths[0], desired=paths[1])
    data = learner.sample(table, 4, view=view).data
    reached, goals = 2 - data["action"], np.full(4, 3)
    assert_identical(calls, [given(reached, goals)])
    assert_identical(data["next_obs"], nest(reached, goals))


def test_a_reward_of_several_parts_is_relabelled(actor, learner, table):
    rewards = {"task": np.zeros(2), "costs": np.zeros((2, 3))}
    insert(actor, table, with_goals(0, 2) | {"reward": rewards})
    view = hindsight(lambda a, d, _: {"costs": np.ones((len(a), 3)), "task": a}, ratio=1)
    data = learner.sample(table, 4, view=view).data
    task = np.float32(data["next_obs"]["achieved_goal"])
    assert_identical(data["reward"], {"task": task, "costs": np.ones((4, 3), np.float32)})


def test_goals_count_toward_a_batchs_limit_only_if_they_are_needed(actor, learner, table):
    goals = np.zeros((3, 1 << 16), np.uint8)
    insert(actor, table, episode(0, 2) | {"obs": {"achieved_goal": goals, "desired_goal": goals}})
    with raises_naming(InvalidInputError, "bytes in one batch"):
        learner.sample(table, 50_000, view=hindsight(), fields=["reward"])
    assert learner.info(table).sampled == 0
    data = learner.sample(table, 50_000, view=hindsight(), fields=["action", "relabelled"]).data
    assert data["relabelled"].sum() == 40_000


@pytest.mark.table(capacity=10)
@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
def test_the_newest_items_follow_the_inserts_round_the_ring(actor, learner, table, kind):
    for stop in range(3, 25, 3):
        actor.insert_batch(table, np.arange(stop - 3, stop))
        actor.flush()
        for newest in (1, 4, 2**63):
            batch = learner.sample(table, 300, newest=newest)
            expected = range(stop - min(newest, stop, 10), stop)
            assert set(batch.data) == set(expected)
            np.testing.assert_allclose(batch.probabilities, 1 / len(expected))


@pytest.mark.layouts(3, slow=[3])
def test_fewer_newest_steps_than_shards(actor, learner, table):
    insert(actor, table, *(episode(first, 3) for first in (0, 10, 20)))
    batch = learner.sample(table, 100, newest=2)
    assert len(set(batch.data["obs"])) == 2
    assert set(batch.data["obs"] % 10) == {2}
    assert set(batch.probabilities) == {0.5}


def test_a_wait_says_that_it_is_among_the_newest(actor, learner, table):
    writer = actor.writer(table)
    write_episode(writer, 0, 9, ending=None)
    actor.flush()
    with raises_naming(ReplayTimeoutError, "can draw none", "newest 2"):
        learner.sample(table, 1, view=Streams(3), newest=2, timeout=0)
    view = Sequences(3, pad=False)
    assert learner.sample(table, 1, view=view, newest=3).data["obs"].tolist() == [[6, 7, 8, 9]]


@pytest.mark.layouts(1, 3, slow=[3])
@pytest.mark.table(samples_per_insert=2, min_size=1, tolerance=8)
@pytest.mark.parametrize(
    ("view", "steps"),
    [(Streams(4), 4), (Offsets({"action": range(4)}), 1), (hindsight(), 1)],
    ids=["streams", "offsets", "hindsight"],
)
def test_a_ratio_counts_a_stream_as_its_length(actor, learner, table, view, steps):
    insert(actor, table, with_goals(0, 5))
    drawn = 0
    with raises_naming(ReplayTimeoutError, table, "samples_per_insert"):
        while drawn < 100:
            learner.sample(table, 2, view=view, newest=100, timeout=0)
            drawn += 2 * steps
    assert learner.info(table).sampled == drawn
    assert 16 <= drawn <= 16 + 2 * steps  # 2 for each step past min_size, and the tolerance
