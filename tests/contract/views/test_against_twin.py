"""Each view of each kind of table, and of their mixture, is what the twin says.

The tables have every type of field, open episodes, and episodes that have lost their starts.
"""

import dataclasses
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from replay_client import (
    Actor,
    Episodes,
    Hindsight,
    Learner,
    Offsets,
    Sequences,
    Streams,
    Transitions,
)
from replay_server import Server, Table
from tests.contract.views import twin
from tests.contract.views.twin import ids_of
from tests.support import KINDS, assert_identical, draw, map_leaves

# "other" holds the same fields as the rest, but in another order, and stored in other ways.
MIXTURE = {"uniform": 0.25, "other": 0.3, "prioritized": 0.35, "episodic": 0.1}
SIZE, BETA, GAMMA = 24, 0.7, 0.5

all_sources = pytest.mark.parametrize(
    "source",
    [
        pytest.param(MIXTURE, id="mixture"),  # which draws from every kind
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS),
    ],
)
with_and_without_newest = pytest.mark.parametrize("newest", [None, 44])


def backwards(nest):
    if isinstance(nest, dict):
        return {key: backwards(nest[key]) for key in reversed(nest)}
    return tuple(map(backwards, nest)) if isinstance(nest, tuple) else nest


@pytest.fixture(
    scope="module",
    params=[pytest.param(3, id="3 shards"), pytest.param(1, id="1 shard", marks=pytest.mark.slow)],
)
def world(request):
    settings = {"capacity": 75, "alpha": 1, "epsilon": 0, **twin.SETTINGS}
    tables = [
        Table("uniform", "uniform", capacity=75, **twin.SETTINGS),
        Table("prioritized", "prioritized", **settings, mutable=["action.images.top", "reward"]),
        Table("episodic", "episodic", capacity=75, **twin.SETTINGS),
        Table("other", "uniform", capacity=60, compression="none", **twin.SETTINGS),
    ]
    with (
        Server(tables, shards=request.param, seed=0) as server,
        Actor(server.address) as actor,
        Learner(server.address, seed=0) as learner,
    ):
        writers = [twin.write(actor, name, 100 * n) for n, name in enumerate(KINDS, 1)]
        writers.append(twin.write(actor, "other", 400, backwards))
        twins = {table.name: twin.Twin(learner, table.name) for table in tables}
        yield SimpleNamespace(learner=learner, twins=twins)


def batches_of(world, source, view, size=SIZE, **options):
    """By `sample`, and by `batches`, whose later rounds bring several at once."""
    options |= {"view": pickle.loads(pickle.dumps(view)), "beta": BETA}
    batches = draw(world.learner, "sample", source, size, 1, **options)
    return batches + draw(world.learner, "batches", source, size, 4, **options)[-1:]


def rows_of(world, source, batch, chances_of):
    """Each row's twin and drawn step, after a check of all that the batch has besides data."""
    shares = source if isinstance(source, dict) else {source: 1}
    names = [source] * len(batch.keys) if batch.tables is None else batch.tables.tolist()
    twins = [world.twins[name] for name in names]
    ids = [each.ids[key] for each, key in zip(twins, batch.keys.tolist(), strict=True)]
    chances = {name: chances_of(world.twins[name]) for name in shares}
    expected = [shares[name] * chances[name][id_] for name, id_ in zip(names, ids, strict=True)]
    np.testing.assert_allclose(batch.probabilities, expected, rtol=1e-9)
    for name, share in shares.items():
        rows = [row for row, each in enumerate(names) if each == name]
        assert math.floor(share * len(names)) <= len(rows) <= math.ceil(share * len(names))
        weights = np.array([expected[row] ** -BETA for row in rows])
        np.testing.assert_allclose(batch.weights[rows], weights / weights.max(), rtol=1e-5)
    assert (batch.weights.dtype, batch.probabilities.dtype) == (np.float32, np.float64)
    return list(zip(twins, ids, strict=True))


def test_the_tables_have_the_hard_cases(world):
    for name in ("uniform", "prioritized", "other"):
        episodes = set(world.twins[name].episodes.values())
        assert {each.ending for each in episodes} == {0, twin.TERMINATED, twin.TRUNCATED}
        assert any(not each.has_start for each in episodes)
    assert len({each.shard for each in episodes}) == world.twins["other"].shards


OFFSETS = {
    "obs": [-2, 0, 3],
    "obs.desired_goal": 1,
    "action": range(4),
    "reward": [2, -1, 2],
    "extras": -1,
    "terminated": range(3),
    "truncated": 0,
}


def offsets_of(rows):
    at, masks = {}, {}
    for path, offsets in OFFSETS.items():
        distances, is_obs = np.ravel(offsets).tolist(), path.startswith("obs")
        ids = np.array([[each.nearest(id_, n, is_obs) for n in distances] for each, id_ in rows])
        wanted = np.array([[id_ + n for n in distances] for _, id_ in rows])
        columns = 0 if isinstance(offsets, int) else slice(None)
        at[path], masks[path] = ids[:, columns], (ids == wanted)[:, columns]
    twins = [each for each, _ in rows]
    terminated = [
        [each.flags(id_ + 1)["terminated"] for id_ in ids]
        for each, ids in zip(twins, at["terminated"].tolist(), strict=True)
    ]
    return {
        "obs": {
            "achieved_goal": twin.observation(at["obs"])["achieved_goal"],
            "desired_goal": twin.observation(at["obs.desired_goal"])["desired_goal"],
        },
        "action": twin.every_type(at["action"]),
        "reward": twin.reward(at["reward"]),
        "extras": twin.extras(at["extras"]),
        "terminated": np.array(terminated),
        "truncated": np.array([each.flags(id_ + 1)["truncated"] for each, id_ in rows]),
        "mask": masks,
    }


@all_sources
@with_and_without_newest
def test_offsets(world, source, newest):
    for batch in batches_of(world, source, Offsets(OFFSETS), newest=newest):
        rows = rows_of(world, source, batch, lambda each: each.chances(2, 4, newest=newest))
        assert_identical(batch.data, offsets_of(rows))


def streams_of(rows, ids, newest):
    """`ids` are those that were drawn, since a window may go on with any of several episodes."""
    cells = []
    for (each, drawn), window in zip(rows, ids.tolist(), strict=True):
        starts = each.starts(each.episode(drawn).shard, len(window), newest) or {drawn}
        allowed, is_first = {drawn}, drawn % 100 == 0
        for id_ in window:
            assert id_ in allowed
            is_last = id_ == each.episode(id_).last
            assert each.episode(id_).ending or not is_last
            key = -1 if is_last else each.keys[id_]
            cells.append((is_first, is_last, each.flags(id_)["terminated"], key))
            allowed, is_first = starts if is_last else {id_ + 1}, is_last
    is_first, is_last, is_terminal, keys = (
        np.reshape(column, ids.shape) for column in zip(*cells, strict=True)
    )
    return {
        "obs": twin.observation(ids),
        "action": twin.every_type(ids * ~is_last),
        "reward": twin.reward((ids - 1) * ~is_first),
        "extras": twin.extras(ids * ~is_last),
        "is_first": is_first,
        "is_last": is_last,
        "is_terminal": is_terminal,
        "keys": keys,
    }


@all_sources
@pytest.mark.parametrize(("length", "newest"), [(1, None), (8, None), (5, 44)])
def test_streams(world, source, length, newest):
    for batch in batches_of(world, source, Streams(length), newest=newest):
        rows = rows_of(world, source, batch, lambda each: each.chances(1, length, newest=newest))
        ids = ids_of(batch.data["obs"])
        assert ids.shape == (SIZE, length)
        assert_identical(batch.data, streams_of(rows, ids, newest))


def new_reward(achieved, desired, extras):
    """It checks what it is given, and tells the three apart."""
    assert_identical(achieved, twin.every_type(achieved["id"]))
    assert_identical(desired, twin.every_type(desired["id"]))
    assert_identical(extras, twin.extras(achieved["id"] - 1))
    return achieved["id"] % 100 * 100 + desired["id"] % 100


def has_arrived(achieved, desired, extras):
    return achieved["id"] == desired["id"]


def transitions_of(rows, stack):
    def frames(ahead):
        ids = np.array([[each.nearest(id_, n, True) for n in ahead] for each, id_ in rows])
        return ids if stack > 1 else ids[:, 0]

    ids = np.array([id_ for _, id_ in rows])
    flags = [each.flags(id_ + 1) for each, id_ in rows]
    terminated = np.array([each["terminated"] for each in flags])
    return {
        "obs": twin.observation(frames(range(1 - stack, 1))),
        "next_obs": twin.observation(frames(range(2 - stack, 2))),
        "action": twin.every_type(ids),
        "reward": twin.reward(ids),
        "discount": np.float32(GAMMA) * ~terminated,
        "terminated": terminated,
        "truncated": np.array([each["truncated"] for each in flags]),
        "extras": twin.extras(ids),
    }


def relabelled(rows, view, marks, goals):
    """`marks` and `goals` are the batch's own, since they go by lot."""
    data, hindsight = transitions_of(rows, view.frame_stack), view.hindsight
    desired = data["obs"]["desired_goal"]["id"].copy()
    assert marks.sum() == math.floor(hindsight.ratio * len(rows))
    for row in np.flatnonzero(marks):
        (each, id_), goal = rows[row], goals[row]
        episode = each.episode(id_)
        least = {"future": id_ + 1, "final": episode.last, "episode": episode.first + 1}
        assert least[hindsight.strategy] <= goal <= episode.last
        desired[row], data["reward"][row] = goal, (id_ + 1) % 100 * 100 + goal % 100
        if hindsight.terminated:
            data["terminated"][row] = goal == id_ + 1
            data["discount"][row] = 0 if goal == id_ + 1 else GAMMA
    for name in ("obs", "next_obs"):
        data[name] = twin.observation(ids_of(data[name]), desired)
    return data | {"relabelled": marks}


@all_sources
@pytest.mark.parametrize(
    ("hindsight", "stack", "newest"),
    [
        (Hindsight(new_reward), 1, None),
        (Hindsight(new_reward, strategy="final", ratio=1, terminated=has_arrived), 3, None),
        (Hindsight(new_reward, strategy="episode", ratio=0.5, terminated=has_arrived), 1, 44),
    ],
    ids=["future", "final", "episode"],
)
def test_hindsight(world, source, hindsight, stack, newest):
    view = Transitions(gamma=GAMMA, frame_stack=stack, hindsight=hindsight)
    for batch in batches_of(world, source, view, newest=newest):
        rows = rows_of(world, source, batch, lambda each: each.chances(stack - 1, 1, True, newest))
        goals = batch.data["obs"]["desired_goal"]["id"].reshape(SIZE, -1)[:, 0]
        assert_identical(batch.data, relabelled(rows, view, batch.data["relabelled"], goals))


@all_sources
def test_transitions_among_the_newest_look_back_past_them(world, source):
    for batch in batches_of(world, source, Transitions(1, GAMMA, 3), newest=20):
        rows = rows_of(world, source, batch, lambda each: each.chances(2, newest=20))
        assert_identical(batch.data, transitions_of(rows, 3))


@all_sources
@with_and_without_newest
def test_sequences_with_keys(world, source, newest):
    view = Sequences(3, past=2, pad=True, keys=True)
    for batch in batches_of(world, source, view, newest=newest, fields=["keys", "action"]):
        rows = rows_of(world, source, batch, lambda each: each.chances(2, 3, newest=newest))
        ids = [[id_ + n if id_ + n in each.keys else 0 for n in range(-2, 3)] for each, id_ in rows]
        keys = [
            [each.keys.get(id_, -1) for id_ in window]
            for (each, _), window in zip(rows, ids, strict=True)
        ]
        assert_identical(batch.data, {"action": twin.every_type(ids), "keys": np.array(keys)})


@all_sources
@pytest.mark.parametrize(("packed", "newest"), [(False, None), (True, None), (False, 44)])
def test_whole_episodes(world, source, packed, newest):
    def chances(each):
        starts = [id_ for id_ in each.chances(finished=True, newest=newest) if id_ % 100 == 0]
        return dict.fromkeys(starts, 1 / len(starts))

    for batch in batches_of(world, source, Episodes(packed), 12, newest=newest):
        rows = rows_of(world, source, batch, chances)
        lengths = np.array([each.episode(id_).last - id_ for each, id_ in rows])
        times = np.arange(lengths.max() + 1)
        seen = np.array([id_ + times for _, id_ in rows]) * (times <= lengths[:, None])
        steps = seen[:, :-1] * (seen[:, 1:] > 0)
        if packed:
            seen = steps = steps[steps > 0]
            assert_identical(batch.data["next_obs"], twin.observation(steps + 1))
        assert_identical(batch.data["obs"], twin.observation(seen))
        assert_identical(batch.data["extras"], twin.extras(steps))
        assert_identical(batch.data["length"], lengths)


HINDSIGHT = Transitions(gamma=GAMMA, hindsight=Hindsight(new_reward, strategy="final", ratio=1))
WINDOWS = [
    pytest.param(Offsets(OFFSETS), (2, 4), id="offsets"),
    pytest.param(Streams(6), (1, 6), id="streams"),
    pytest.param(HINDSIGHT, (0, 1, True), id="hindsight"),
]


@with_and_without_newest
@pytest.mark.parametrize(("view", "window"), WINDOWS)
def test_without_replacement_every_drawable_step_comes_once(world, view, window, newest):
    for name in ("uniform", "episodic"):
        each = world.twins[name]
        keys = [each.keys[id_] for id_ in each.chances(*window, newest=newest)]
        options = {"view": view, "newest": newest, "replace": False, "fields": [twin.ID]}
        assert sorted(world.learner.sample(name, len(keys), **options).keys) == sorted(keys)
    batch = world.learner.sample({"uniform": 1, "other": 1, "episodic": 1}, 30, **options)
    assert len(set(zip(batch.tables, batch.keys, strict=True))) == 30


def part(data, paths):
    """What `fields=` leaves of dicts."""
    found = {}
    for key, value in data.items():
        inner = [path.removeprefix(f"{key}.") for path in paths if path.startswith(f"{key}.")]
        if key in paths:
            found[key] = value
        elif inner and isinstance(value, dict):
            found[key] = part(value, inner)
    return found


@pytest.mark.parametrize(
    ("view", "fields"),
    [
        (Offsets(OFFSETS), ["mask"]),
        (Offsets(OFFSETS), ["mask.obs.desired_goal", "action.images.top", "terminated"]),
        (Offsets(OFFSETS), ["obs.desired_goal.cam", "reward"]),
        (HINDSIGHT, ["reward"]),
        (HINDSIGHT, ["relabelled"]),
        (HINDSIGHT, ["action.text", "truncated"]),
        (HINDSIGHT, ["obs.desired_goal.tokens"]),
        (HINDSIGHT, ["next_obs", "discount", "extras"]),
        (Streams(1), ["keys", "is_first"]),
        (Streams(1), ["reward", "obs.achieved_goal.cam"]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else type(value).__name__,
)
def test_chosen_fields_are_as_in_a_whole_batch(world, view, fields):
    window = (2, 4) if isinstance(view, Offsets) else (0, 1, True) if view is HINDSIGHT else (1, 1)
    batch = world.learner.sample(MIXTURE, SIZE, view=view, fields=fields, beta=BETA)
    rows = rows_of(world, MIXTURE, batch, lambda each: each.chances(*window))
    if isinstance(view, Offsets):
        whole = offsets_of(rows)
    elif isinstance(view, Streams):
        whole = streams_of(rows, np.array([[id_] for _, id_ in rows]), None)
    else:
        goals = [each.episode(id_).last for each, id_ in rows]
        whole = relabelled(rows, view, np.ones(SIZE, bool), goals)
    assert_identical(batch.data, part(whole, fields))


@pytest.mark.parametrize(("view", "window"), WINDOWS)
def test_batches_can_be_pickled_and_own_their_arrays(world, view, window):
    batches = draw(world.learner, "batches", MIXTURE, 8, 6, view=view, prefetch=8)[-2:]
    arrays = []
    for batch in batches:
        assert_identical(vars(pickle.loads(pickle.dumps(batch))), vars(batch))
        map_leaves(lambda leaf: arrays.append(getattr(leaf, "values", leaf)), vars(batch))
    assert all(array.flags.writeable for array in arrays)
    for number, array in enumerate(arrays):
        assert not any(np.shares_memory(array, other) for other in arrays[:number])


@pytest.mark.torch
@pytest.mark.parametrize(("view", "window"), WINDOWS)
def test_a_dataset_gives_tensors_and_keeps_keys_and_tables_in_numpy(world, view, window):
    torch = pytest.importorskip("torch")
    from replay_client.integrations.torch import ReplayDataset

    def back_in_numpy(leaf):
        if isinstance(leaf, np.ndarray):
            assert leaf.dtype == object
            return leaf
        if not isinstance(leaf, torch.Tensor):
            return type(leaf).from_lengths(leaf.values.numpy(), leaf.lengths.numpy())
        if leaf.dtype == torch.bfloat16:
            return leaf.float().numpy().astype(twin.ml_dtypes.bfloat16)
        return leaf.numpy()

    dataset = ReplayDataset(world.learner, MIXTURE, SIZE, view=view, newest=44, beta=BETA)
    loader = torch.utils.data.DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=None)
    batch = next(iter(loader))
    assert type(batch.keys) is type(batch.tables) is np.ndarray
    moved = {name: getattr(batch, name) for name in ("data", "probabilities", "weights")}
    batch = dataclasses.replace(batch, **map_leaves(back_in_numpy, moved))
    rows = rows_of(world, MIXTURE, batch, lambda each: each.chances(*window, newest=44))
    if isinstance(view, Offsets):
        expected = offsets_of(rows)
    elif isinstance(view, Streams):
        expected = streams_of(rows, ids_of(batch.data["obs"]), 44)
    else:
        goals = batch.data["obs"]["desired_goal"]["id"]
        expected = relabelled(rows, view, batch.data["relabelled"], goals)
    assert_identical(batch.data, expected)
