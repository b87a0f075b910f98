"""`fields=` brings only the parts of a batch's data that it names."""

import numpy as np
import pytest

from replay_client import Episodes, InvalidInputError, Sequences, Transitions
from tests.support import assert_identical, episode, raises_naming

pytestmark = pytest.mark.layouts(2)


def write(actor, table):
    for first in (1, 11):
        steps = episode(first, 3)
        n = steps["obs"]
        frames = np.broadcast_to(n[:, None].astype(np.uint8), (4, 1 << 16))
        obs = {"n": n, "images.top": frames, "pair": (n + 100, list(map(str, n)))}
        actor.insert_episode(table, steps | {"obs": obs, "extras": {"value": n[:-1] / 4}})
    actor.flush()


def picked(data, wanted):
    if not isinstance(wanted, dict):
        return data
    if isinstance(data, tuple):
        return tuple(data[n] if n in wanted else None for n in range(len(data)))
    return {key: picked(data[key], part) for key, part in wanted.items()}


@pytest.mark.parametrize(
    ("view", "fields", "wanted"),
    [
        (Transitions(2), ["obs.n", "reward"], {"obs": {"n": 1}, "reward": 1}),
        (Transitions(1, 1, 2), ["next_obs.images.top"], {"next_obs": {"images.top": 1}}),
        (Transitions(), ["discount", "extras"], {"discount": 1, "extras": 1}),
        (Sequences(2, pad=True), ["obs.pair.0", "mask"], {"obs": {"pair": {0: 1}}, "mask": 1}),
        (Episodes(), ["mask"], {"mask": 1}),
        (Episodes(), ["obs.images", "length"], {"obs": {"images.top": 1}, "length": 1}),
        (Episodes(packed=True), ["next_obs.n", "action"], {"next_obs": {"n": 1}, "action": 1}),
    ],
    ids=str,
)
def test_the_chosen_parts_are_as_in_a_whole_batch(actor, learner, table, view, fields, wanted):
    write(actor, table)
    count = 2 if isinstance(view, Episodes) else 6
    whole = learner.sample(table, count, view=view, replace=False)
    batches = learner.batches(table, count, view=view, fields=fields, replace=False)
    part = next(each for each in batches if (each.keys[:2] == whole.keys[:2]).all())
    if count == 2:
        assert_identical(part.data, picked(whole.data, wanted))
    else:
        assert_identical(first_two(part.data), first_two(picked(whole.data, wanted)))


def first_two(data):
    if isinstance(data, dict):
        return {key: first_two(part) for key, part in data.items()}
    return tuple(map(first_two, data)) if isinstance(data, tuple) else data is None or data[:2]


def test_the_paths_of_items_start_inside_them(actor, learner, table):
    actor.insert(table, {"prompt": "2 + 2 =", "scores": [1.0, {"a": 2.0, "b": 3.0}]})
    actor.flush()
    data = learner.sample(table, 1, fields=["scores.1.b"]).data
    assert data.keys() == {"scores"}
    assert data["scores"][0] is None
    assert_identical(data["scores"][1], {"b": np.array([3.0])})


def test_what_is_left_out_does_not_count_toward_the_limit(actor, learner, table):
    write(actor, table)
    with raises_naming(InvalidInputError, "bytes in one batch"):
        learner.sample(table, 100_000)
    assert len(learner.sample(table, 100_000, fields=["action"]).data["action"]) == 100_000


@pytest.mark.parametrize(
    ("fields", "facts"),
    [
        (["obs.image.top"], ["obs.image.top", "obs.images.top"]),
        (["mask"], ["mask", "names no field"]),
        ("action", ["list", "action"]),
        ([], ["one or more"]),
    ],
    ids=str,
)
def test_a_path_that_names_nothing_is_refused_and_draws_nothing(
    actor, learner, table, fields, facts
):
    write(actor, table)
    with raises_naming(InvalidInputError, *facts):
        learner.sample(table, 8, fields=fields)
    assert learner.info(table).sampled == 0
