"""Bad input is refused by the call that passed it, with its cause, and changes nothing."""

import numpy as np
import pytest

from replay_client import (
    Actor,
    Anneal,
    Episodes,
    InvalidInputError,
    Learner,
    ReplayError,
    ReplayTimeoutError,
    Transitions,
    UnauthorizedError,
    UnavailableError,
)
from replay_server import Server, Table
from tests.support import assert_identical, episode, free_port, map_leaves, raises_naming

ITEM = {"position": np.zeros(2, np.float32), "pair": (1, 2)}
BATCH = map_leaves(lambda leaf: np.stack([leaf] * 3), ITEM)


def test_errors_are_also_the_built_in_ones():
    assert issubclass(InvalidInputError, ValueError)
    assert issubclass(ReplayTimeoutError, TimeoutError)
    assert issubclass(UnavailableError, ConnectionError)
    for error in (InvalidInputError, ReplayTimeoutError, UnavailableError, UnauthorizedError):
        assert issubclass(error, ReplayError)


CALLS_WITH_A_TABLE = {
    "insert": lambda actor, learner, name: actor.insert(name, 1),
    "insert_batch": lambda actor, learner, name: actor.insert_batch(name, np.arange(2)),
    "insert_episode": lambda actor, learner, name: actor.insert_episode(name, episode(0, 2)),
    "writer": lambda actor, learner, name: actor.writer(name).reset(0),
    "info": lambda actor, learner, name: actor.info(name),
    "sample": lambda actor, learner, name: learner.sample(name, 1),
    "batches": lambda actor, learner, name: next(learner.batches(name, 1)),
    "update_priorities": lambda actor, learner, name: learner.update_priorities(name, [1], [1]),
    "last": lambda actor, learner, name: learner.last(name),
}


@pytest.fixture(scope="module")
def two_tables():
    with Server([Table("moves"), Table("games")]) as server:
        yield server


@pytest.mark.parametrize("call", CALLS_WITH_A_TABLE)
def test_an_unknown_table_lists_the_known_ones(two_tables, call):
    with (
        Actor(two_tables.address) as actor,
        Learner(two_tables.address) as learner,
        raises_naming(InvalidInputError, "mvoes", "moves", "games"),
    ):
        CALLS_WITH_A_TABLE[call](actor, learner, "mvoes")


BAD_ITEMS = {
    "shape": (ITEM | {"position": np.zeros(5, np.float32)}, ["position", "(2,)", "(5,)"]),
    "extra axis": (ITEM | {"position": np.zeros((1, 2), np.float32)}, ["position", "(1, 2)"]),
    "would broadcast": (ITEM | {"position": np.float32(0)}, ["position", "(2,)"]),
    "dtype": (ITEM | {"pair": (1, 2.5)}, ["pair", "1", "int64"]),
    "missing key": ({"pair": (1, 2)}, ["position"]),
    "extra key": (ITEM | {"colour": 1}, ["colour"]),
    "renamed key": ({"place": ITEM["position"], "pair": (1, 2)}, ["place", "position"]),
    "longer tuple": (ITEM | {"pair": (1, 2, 3)}, ["pair"]),
    "dict for a tuple": (ITEM | {"pair": {"a": 1, "b": 2}}, ["pair", "tuple", "dict"]),
    "dict for an array": (ITEM | {"position": {"x": 1}}, ["position", "dict"]),
    "tuple for a dict": ((ITEM["position"], (1, 2)), ["tuple", "dict"]),
    "objects": (ITEM | {"position": np.array([1.0, 2.0], object)}, ["position", "object"]),
    "text": (ITEM | {"position": np.array(["1", "2"])}, ["position"]),
    "None": (ITEM | {"position": None}, ["position"]),
}


def assert_holds_only_good_items(actor, learner, table):
    """After one good item and a refusal, the actor still works and nothing else got in."""
    actor.insert(table, ITEM)
    actor.insert(table, ITEM)
    actor.flush()
    assert learner.info(table).inserted == 3
    assert_identical(learner.sample(table, 3).data, BATCH)


@pytest.mark.parametrize("case", BAD_ITEMS)
def test_an_item_that_does_not_fit(actor, learner, table, case):
    item, facts = BAD_ITEMS[case]
    actor.insert(table, ITEM)
    with raises_naming(InvalidInputError, *facts):
        actor.insert(table, item)
    assert_holds_only_good_items(actor, learner, table)


BAD_BATCHES = {
    "uneven rows": (BATCH | {"position": np.zeros((5, 2), "f4")}, None, ["position", 3, 5]),
    "no leading axis": (BATCH | {"pair": (1, 2)}, None, ["pair"]),
    "shape": (BATCH | {"position": np.zeros((3, 7), "f4")}, None, ["position", 2, 7]),
    "one bad value": (BATCH | {"pair": (np.r_[1, 1, 1], np.r_[2, 2, 2.5])}, None, ["pair"]),
    "too few priorities": (BATCH, [1, 1], [2, 3]),
    "NaN priority": (BATCH, [1, 1, np.nan], ["nan", 2]),
    "infinite priority": (BATCH, [np.inf, 1, 1], ["inf", 0]),
    "text priorities": (BATCH, ["a", "b", "c"], ["priorities"]),
}


@pytest.mark.parametrize("case", BAD_BATCHES)
@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
@pytest.mark.layouts(3)
def test_a_batch_that_does_not_fit_is_refused_whole(actor, learner, table, kind, case):
    batch, priorities, facts = BAD_BATCHES[case]
    actor.insert(table, ITEM)
    with raises_naming(InvalidInputError, *facts):
        actor.insert_batch(table, batch, priorities)
    assert_holds_only_good_items(actor, learner, table)


BAD_FIRST_INSERTS = {
    "objects": ({"cards": np.array([{}, {}])}, None, ["cards", "object"]),
    "text that is not Unicode": ({"cards": "\udc80"}, None, ["cards", "surrogate"]),
    "None": ({"cards": None}, None, ["cards"]),
    "huge integer": ({"cards": 2**70}, None, ["cards"]),
    "no fields": ({}, None, []),
    "NaN priority": ({"cards": 1}, np.nan, ["nan"]),
    "infinite priority": ({"cards": 1}, np.inf, ["inf"]),
}


@pytest.mark.parametrize("case", BAD_FIRST_INSERTS)
@pytest.mark.table(kind="prioritized")
def test_a_refused_first_insert_fixes_no_schema(actor, learner, table, case):
    item, priority, facts = BAD_FIRST_INSERTS[case]
    with raises_naming(InvalidInputError, *facts):
        actor.insert(table, item, priority)
    actor.insert(table, ITEM)
    assert_holds_only_good_items(actor, learner, table)


GOOD_EPISODE = episode(0, 4)
BAD_EPISODES = {
    "no last observation": (GOOD_EPISODE | {"obs": np.arange(4)}, ["obs", 4]),
    "short rewards": (GOOD_EPISODE | {"reward": np.zeros(2)}, ["reward", 2, 4]),
    "missing field": ({k: v for k, v in GOOD_EPISODE.items() if k != "action"}, ["action"]),
    "unknown field": (GOOD_EPISODE | {"colour": np.zeros(4)}, ["colour"]),
    "ends midway": (GOOD_EPISODE | {"terminated": np.r_[False, True, False, True]}, []),
    "no steps": (episode(0, 0), []),
}


@pytest.mark.layouts(1)
@pytest.mark.parametrize("case", BAD_EPISODES)
def test_a_malformed_episode(actor, table, case):
    malformed, facts = BAD_EPISODES[case]
    with raises_naming(InvalidInputError, *facts):
        actor.insert_episode(table, malformed)
    actor.insert_episode(table, GOOD_EPISODE)
    actor.flush()
    assert actor.info(table).inserted == 4


GOOD_STEP = {"action": 0, "obs": 2, "reward": 1.0, "terminated": True, "truncated": False}
BAD_STEPS = {
    "obs": ({"obs": np.zeros(3, int)}, ["obs", "(3,)"]),
    "action": ({"action": 0.5}, ["action"]),
    "reward overflow": ({"reward": 1e39}, ["reward"]),
    "nested flag": ({"terminated": {"agent": True}}, ["terminated"]),
    "several flags": ({"truncated": np.array([False, False])}, ["truncated"]),
    "priority": ({"priority": np.nan}, ["nan"]),
    "unexpected extras": ({"extras": {"value": 1.0}}, ["extras"]),
}


@pytest.mark.layouts(1)
@pytest.mark.parametrize("case", BAD_STEPS)
def test_a_refused_step_leaves_its_episode_as_it_was(actor, learner, table, case):
    change, facts = BAD_STEPS[case]
    writer = actor.writer(table)
    writer.reset(0)
    writer.step(0, 1, 1.0, False, False)
    with raises_naming(InvalidInputError, *facts):
        writer.step(**GOOD_STEP | {"obs": 99} | change)
    writer.step(**GOOD_STEP)
    actor.flush()
    assert learner.sample(table, 1, view=Episodes()).data["obs"].tolist() == [[0, 1, 2]]


@pytest.mark.layouts(1)
def test_a_step_needs_a_reset_before_it_and_after_an_ending(actor, table):
    writer = actor.writer(table)
    with raises_naming(InvalidInputError, "reset"):
        writer.step(**GOOD_STEP)
    writer.reset(0)
    writer.step(**GOOD_STEP)
    with raises_naming(InvalidInputError, "reset"):
        writer.step(**GOOD_STEP)
    actor.flush()
    assert actor.info(table).inserted == 1


def test_a_table_of_items_takes_no_episodes_and_has_no_views(actor, learner, table):
    actor.insert(table, ITEM)
    actor.flush()
    with raises_naming(InvalidInputError, table, "items"):
        actor.insert_episode(table, GOOD_EPISODE)
    for view in (Transitions(), Episodes()):
        with raises_naming(InvalidInputError, "items"):
            learner.sample(table, 1, view=view)
    assert_holds_only_good_items(actor, learner, table)


def test_a_table_of_episodes_takes_no_items(actor, table):
    actor.insert_episode(table, GOOD_EPISODE)
    with raises_naming(InvalidInputError, table, "episodes"):
        actor.insert(table, ITEM)


@pytest.mark.table(kind="episodic")
def test_an_episodic_table_takes_no_items(actor, table):
    with raises_naming(InvalidInputError, "episodic"):
        actor.insert(table, ITEM)


BAD_DRAWS = {
    "size 0": ({"batch_size": 0}, ["batch_size", 0]),
    "negative size": ({"batch_size": -3}, ["batch_size", -3]),
    "fractional size": ({"batch_size": 2.5}, ["batch_size", 2.5]),
    "NaN beta": ({"beta": np.nan}, ["beta"]),
    "negative beta": ({"beta": -1}, ["beta"]),
    "not a view": ({"view": "transitions"}, ["view"]),
    "negative timeout": ({"timeout": -1}, ["timeout"]),
    "no replacement": ({"replace": False}, ["replace", "prioritized"]),
}


@pytest.mark.parametrize("case", BAD_DRAWS)
@pytest.mark.parametrize("method", ["sample", "batches"])
@pytest.mark.layouts(3)
@pytest.mark.table(kind="prioritized")
def test_a_draw_with_a_bad_option(actor, learner, table, method, case):
    options, facts = BAD_DRAWS[case]
    actor.insert_episode(table, GOOD_EPISODE)
    actor.flush()
    with raises_naming(InvalidInputError, *facts):
        getattr(learner, method)(table, **{"batch_size": 2} | options)
    assert learner.info(table).sampled == 0
    assert len(learner.sample(table, 2).keys) == 2


@pytest.mark.layouts(1)
def test_a_stream_needs_a_prefetch_of_one_or_more(learner, table):
    with raises_naming(InvalidInputError, "prefetch", -1):
        learner.batches(table, 2, prefetch=-1)


def test_an_anneal_needs_steps():
    with raises_naming(InvalidInputError, "steps"):
        Anneal(0.4, 1.0, 0)


@pytest.mark.table(kind="prioritized")
def test_keys_and_priorities_that_do_not_pair_up(actor, learner, table):
    actor.insert_batch(table, BATCH)
    actor.flush()
    keys = learner.sample(table, 5).keys
    with raises_naming(InvalidInputError, 5, 4):
        learner.update_priorities(table, keys, [9.0] * 4)
    with raises_naming(InvalidInputError, "(5, 5)"):
        learner.update_priorities(table, keys, np.full((5, 5), 9.0))
    with raises_naming(InvalidInputError, "keys"):
        learner.update_priorities(table, keys.astype(np.float64), [9.0] * 5)
    np.testing.assert_allclose(learner.sample(table, 50).probabilities, 1 / 3)
    assert learner.info(table).stale_updates == 0


@pytest.mark.parametrize("call", CALLS_WITH_A_TABLE)
def test_a_server_that_is_not_there(call):
    address = f"127.0.0.1:{free_port()}"
    with (
        Actor(address, connect_timeout=0.2) as actor,
        Learner(address, connect_timeout=0.2) as learner,
        raises_naming(UnavailableError, address),
    ):
        CALLS_WITH_A_TABLE[call](actor, learner, "moves")
