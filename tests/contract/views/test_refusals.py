"""Bad offsets, streams, hindsight and `newest` are refused by name, and nothing is drawn."""

import itertools
import pickle

import numpy as np
import pytest

from replay_client import Hindsight, InvalidInputError, Offsets, Sequences, Streams, Transitions
from tests.contract.views.plain import hindsight, insert, is_reached, with_goals
from tests.support import draw, episode, raises_naming

pytestmark = pytest.mark.layouts(1)


@pytest.mark.parametrize(
    ("make", "facts"),
    [
        (lambda: Offsets({}), ["dict of paths"]),
        (lambda: Offsets(["obs"]), ["dict of paths"]),
        (lambda: Offsets({"": 0}), ["path"]),
        (lambda: Offsets({0: 0}), ["path"]),
        *(
            (lambda bad=bad: Offsets({"obs.cam": bad}), ["obs.cam", "whole number"])
            for bad in ([], 0.5, [0, 0.1], True, "0", b"0", None, [[0]], {0: 1}, {0, 1})
        ),
        (lambda: Offsets({"obs": itertools.count()}), ["obs", "limit"]),
        (lambda: Offsets({"obs": 2**40}), ["length", "limit"]),
        (lambda: Offsets({"obs": -10_000, "action": 10_000}), ["length", "limit"]),
        (lambda: Streams(0), ["length"]),
        (lambda: Streams(1.5), ["length"]),
        (lambda: Streams(20_000), ["length", "limit"]),
        (lambda: Sequences(2, pad=True, keys="yes"), ["keys"]),
        (lambda: Hindsight(None), ["reward", "function"]),
        (lambda: Hindsight(is_reached, terminated=True), ["terminated", "function"]),
        (lambda: Hindsight(is_reached, strategy="random"), ["random", "future"]),
        (lambda: Hindsight(is_reached, ratio=4), ["ratio"]),
        (lambda: Hindsight(is_reached, achieved=""), ["achieved"]),
        (lambda: Hindsight(is_reached, desired="achieved_goal"), ["different"]),
        (lambda: Transitions(hindsight=is_reached), ["Hindsight"]),
        (lambda: Transitions(3, hindsight=Hindsight(is_reached)), ["n_step=3"]),
    ],
)
def test_a_bad_view_is_refused_as_it_is_made(make, facts):
    with raises_naming(InvalidInputError, *facts):
        make()


def test_views_are_values():
    for make in (lambda: Offsets({"obs": 0, "action": range(2)}), lambda: Streams(2), hindsight):
        assert len({make(), make(), pickle.loads(pickle.dumps(make()))}) == 1
    assert Offsets({"action": range(2)}) == Offsets({"action": np.arange(2)})
    assert Offsets({"action": 0}) != Offsets({"action": [0]})


@pytest.mark.layouts(1, 3, slow=[3])
@pytest.mark.table(capacity=30)
def test_a_draw_that_does_not_fit_the_table(actor, learner, table):
    steps = with_goals(0, 3)
    steps["obs"] |= {"wide": np.zeros((4, 2), int), "real": np.zeros(4), "name": list("abcd")}
    insert(actor, table, steps)
    for options, facts in [
        ({"view": Offsets({"actions": 0})}, ["actions", "nearest is 'action'"]),
        ({"view": Offsets({"next_obs": 0})}, ["next_obs", "names no field"]),
        ({"view": Offsets({"obs": [-20, 20]})}, [40, "capacity"]),
        ({"view": Offsets({"action": 0}), "fields": ["obs"]}, ["obs", "names no field"]),
        ({"view": Streams(31)}, ["Streams", "capacity"]),
        ({"view": Streams(2), "fields": ["terminated"]}, ["terminated", "is_terminal"]),
        ({"view": Sequences(2, pad=True), "fields": ["keys"]}, ["keys", "names no field"]),
        ({"view": hindsight(achieved="obs.achieved_goal")}, ["achieved", "inside an observation"]),
        ({"view": hindsight(desired="goal")}, ["desired", "goal", "names no field"]),
        ({"view": hindsight(desired="wide")}, ["achieved_goal", "wide", "(2,)"]),
        ({"view": hindsight(desired="real")}, ["int64", "float64"]),
        ({"view": hindsight(desired="name")}, ["int64", "text"]),
        ({"view": hindsight(), "fields": ["goal"]}, ["goal", "names no field"]),
        ({"view": Hindsight(is_reached)}, ["view", "Transitions"]),
        *(({"newest": bad}, ["newest"]) for bad in (0, -1, 2.5, True, "3", 2**64)),
        ({"newest": 1, "replace": False}, ["newest=1", "replace=False"]),
        ({"newest": 2, "view": Sequences(3, pad=False)}, ["newest=2", "3 steps"]),
    ]:
        for method in ("sample", "batches"):
            with raises_naming(InvalidInputError, *facts):
                draw(learner, method, table, 2, 1, **options)
    assert learner.info(table).sampled == 0


def test_plain_items_have_none_of_these_views(actor, learner, table):
    actor.insert(table, 1)
    actor.flush()
    views = {"Offsets": Offsets({"obs": 0}), "Streams": Streams(1), "hindsight": hindsight()}
    for name, view in views.items():
        with raises_naming(InvalidInputError, table, "plain items", name):
            learner.sample(table, 1, view=view)


@pytest.mark.parametrize("obs", [np.zeros(3), {}], ids=["an array", "empty"])
def test_hindsight_needs_an_observation_with_parts(actor, learner, table, obs):
    insert(actor, table, episode(0, 2) | {"obs": obs})
    with raises_naming(InvalidInputError, "hindsight", "dicts", "desired goal"):
        learner.sample(table, 1, view=hindsight())


def test_a_function_that_gives_something_else_is_named(actor, learner, table):
    insert(actor, table, with_goals(0, 3))
    for result in (0.0, None, np.zeros(10), np.zeros((8, 1)), ["a"] * 8):
        with raises_naming(InvalidInputError, "reward function"):
            learner.sample(table, 10, view=hindsight(lambda *_, result=result: result))
    for result in (True, None, np.zeros((8, 1), bool), np.full(8, 0.5), ["a"] * 8):
        with raises_naming(InvalidInputError, "terminated function"):
            learner.sample(table, 10, view=hindsight(terminated=lambda *_, result=result: result))


def test_batches_go_on_after_the_users_function_has_raised(actor, learner, table):
    insert(actor, table, with_goals(0, 3))
    divisors = iter([0, 1])
    view = hindsight(lambda achieved, *_: [1 / next(divisors)] * len(achieved), ratio=1)
    batches = learner.batches(table, 2, view=view)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(batches).data["reward"].tolist() == [1, 1]
