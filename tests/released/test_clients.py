"""The released clients and their commands work with the present server, on two shards."""

import json
import pickle
import textwrap

import numpy as np
import pytest

from replay_client import Actor, Episodes, Learner, Sequences, Transitions
from replay_server import Server, Table
from tests.server.core import twin
from tests.support import (
    PATIENCE,
    ROOT,
    assert_identical,
    assert_names,
    eventually,
    run_released,
    start_released,
)

pytestmark = pytest.mark.layouts(2)

# The checkout comes last on the path, so it gives the tests' modules and nothing else.
INTERPRETER = """
    import dataclasses, pickle, sys, traceback
    sys.path.append(sys.argv[1])
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    from replay_client import Actor, Episodes, Learner, Sequences, Transitions
    from tests.server.core import twin

    names = globals()
    while sys.stdin.buffer.peek():
        code, given = pickle.load(sys.stdin.buffer)
        names.update(given, result=None)
        try:
            exec(code, names)
            reply = names["result"], None
        except Exception as error:
            reply = None, (type(error).__name__, str(error), traceback.format_exc())
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()
"""


class Released:
    """One interpreter with the released packages. Names last from one piece of code to the next."""

    def __init__(self, process):
        self._process = process

    def run(self, code, **names):
        """Returns what the code calls `result`."""
        result, error = self._ask(code, names)
        assert error is None, error[2]
        return result

    def get(self, expression, **names):
        return self.run(f"result = {expression}", **names)

    def assert_raises(self, code, error_name, *facts, **names):
        _, error = self._ask(code, names)
        assert error is not None, f"{code} raised nothing"
        assert error[0] == error_name, error[2]
        assert_names(error[1], *facts)

    def sample(self, size, view=None):
        call = f"learner.sample(table, {size}, view={view}, beta=1, timeout={PATIENCE})"
        return self.get(f"vars({call})")

    def _ask(self, code, names):
        pickle.dump((textwrap.dedent(code), names), self._process.stdin.buffer)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout.buffer)


@pytest.fixture(scope="module")
def released():
    with start_released(INTERPRETER, ROOT) as process:
        try:
            yield Released(process)
        finally:
            process.kill()


@pytest.fixture
def old(released, server, table):
    """The same, with an `actor`, a `learner` and the `table`'s name."""
    opening = "actor, learner = Actor(address), Learner(address, seed=0)"
    released.run(opening, address=server.address, table=table)
    yield released
    released.run("actor.close(); learner.close()")


def command(server, *args):
    main = "from replay_server.cli import main; main()"
    return run_released(main, *args, "--address", server.address)


def chances(batch, values):
    return dict(zip(values.tolist(), batch["probabilities"].tolist(), strict=True))


def in_proportion(priorities):
    total = sum(priorities.values())
    return pytest.approx({value: each / total for value, each in priorities.items()})


@pytest.mark.parametrize("width", [twin.SMALL, twin.LARGE], ids=["plain", "compressed"])
def test_items_and_batches_come_back_as_written(old, table, learner, width):
    ids = np.arange(1, 41)
    old.run(
        """
        for each in ids[:10]:
            actor.insert(table, twin.observation(each, width))
        actor.insert_batch(table, twin.observation(ids[10:], width))
        actor.flush()
        batches = learner.batches(table, 40, replace=False)
        """,
        ids=ids,
        width=width,
    )
    prefetched = old.get("next(batches).data")
    old.run("batches.close()")
    assert sorted(prefetched["id"]) == ids.tolist()
    batch = old.sample(200)
    assert batch["probabilities"] == pytest.approx(1 / 40)
    for data in (prefetched, batch["data"], learner.sample(table, 200).data):
        assert_identical(data, twin.observation(data["id"], width))
    assert all(shard.size for shard in learner.info(table).shards)
    if width == twin.LARGE:
        assert learner.info(table).bytes < 40 * width / 2


@pytest.mark.table(kind="prioritized", mutable=["frame"], alpha=1, epsilon=0)
def test_a_table_with_mutable_fields_is_written_drawn_and_exported(
    old, server, table, learner, tmp_path
):
    frames = np.zeros((4, twin.LARGE), np.uint8)  # which the released actor compresses
    old.run(
        "actor.insert_batch(table, items); actor.flush()",
        items={"frame": frames, "n": np.arange(4)},
    )
    batch = learner.sample(table, 100)
    assert not batch.data["frame"].any()
    written = np.uint8(batch.data["n"] + 1)[:, None].repeat(twin.LARGE, axis=1)
    learner.update(table, batch.keys, {"frame": written})
    learner.flush()
    old.run("learner.update_priorities(table, keys, new)", keys=batch.keys, new=batch.data["n"] + 1)
    batch = old.sample(100)
    assert (batch["data"]["frame"] == batch["data"]["n"][:, None] + 1).all()
    assert chances(batch, batch["data"]["n"]) == in_proportion({n: n + 1 for n in range(4)})
    command(server, "export", table, tmp_path / "items.npz")
    with np.load(tmp_path / "items.npz") as exported:
        assert (exported["frame"] == exported["n"][:, None] + 1).all()


EPISODES = [
    twin.Episode(number * twin.EPISODE_IDS, length=length, ending=ending)
    for number, (length, ending) in enumerate(
        [(7, twin.TERMINATED), (12, twin.TRUNCATED), (1, twin.TERMINATED), (9, twin.TRUNCATED)], 1
    )
]
# As text, since the present views may have options that the released ones lack.
VIEWS = [
    "Transitions()",
    "Transitions(n_step=3, gamma=0.5, frame_stack=2)",
    "Sequences(4, pad=False, period=2)",
    "Sequences(4, pad=True, past=2, frame_stack=3, extras='first')",
    "Episodes()",
    "Episodes(packed=True)",
]
WRITING = {
    "whole": """
        for base, length, ending in episodes:
            ids, last = base + np.arange(length), np.arange(length) == length - 1
            actor.insert_episode(table, {
                "obs": twin.observation(base + np.arange(length + 1), width),
                "action": twin.action(ids),
                "reward": twin.reward(ids),
                "extras": twin.extras(ids, width),
                "terminated": last & (ending == twin.TERMINATED),
                "truncated": last & (ending == twin.TRUNCATED),
            })
    """,
    "stepwise": """
        writer = actor.writer(table)
        for base, length, ending in episodes:
            writer.reset(twin.observation(base, width))
            for step in range(base, base + length):
                writer.step(
                    twin.action(step),
                    twin.observation(step + 1, width),
                    twin.reward(step),
                    step == base + length - 1 and ending == twin.TERMINATED,
                    False,  # The next reset truncates, and so does the close.
                    extras=twin.extras(step, width),
                )
        writer.close()
    """,
}


@pytest.mark.parametrize(
    ("kind", "writing", "width"),
    [
        ("uniform", "whole", twin.SMALL),
        ("uniform", "stepwise", twin.LARGE),
        ("prioritized", "stepwise", twin.SMALL),
        ("episodic", "whole", twin.LARGE),
        ("episodic", "stepwise", twin.LARGE),
    ],
)
def test_every_view_of_episodes_is_right(old, kind, writing, width):
    episodes = [(each.base, each.length, each.ending) for each in EPISODES]
    old.run(WRITING[writing], episodes=episodes, width=width)
    old.run("actor.flush()")
    steps = {each.step_id(n): (each, n) for each in EPISODES for n in range(each.length)}
    for text in VIEWS:
        view = eval(text, {each.__name__: each for each in (Transitions, Sequences, Episodes)})
        batch = old.sample(500, text)
        drawn = _drawn_ids(view, batch["data"]).tolist()
        drawable = {step for step, place in steps.items() if twin.can_draw(view, *place)}
        assert set(drawn) == drawable, text
        assert batch["probabilities"] == pytest.approx(1 / len(drawable)), text
        expected = twin.expected_data(view, [steps[each] for each in drawn], width)
        assert_identical(batch["data"], expected, text)


def _drawn_ids(view, data):
    """A step's action is its id."""
    if isinstance(view, Transitions):
        return data["action"]
    if isinstance(view, Sequences):
        return data["action"][:, view.past]
    if view.packed:
        return data["action"][np.cumsum(data["length"]) - data["length"]]
    return data["action"][:, 0]


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0)
@pytest.mark.parametrize("bases", [100, [100, 200, 300]], ids=["single", "vector"])
def test_lagged_priorities_reach_their_own_steps(old, bases):
    """Each step's priority is its observation, and comes two calls late."""
    old.run(
        """
        vector = {"num_envs": len(bases), "autoreset": "disabled"} if bases.ndim else {}
        writer = actor.writer(table, priority_lag=2, **vector)
        writer.reset(bases)
        for n in range(8):
            late = bases + n - 2.0 if n >= 2 else None
            never = bases < 0
            writer.step(-(bases + n), bases + n + 1, bases / 2, never, never, priority=late)
            actor.flush()
        """,
        bases=np.array(bases),
    )
    batch = old.sample(2000)
    data = batch["data"]
    assert_identical((data["action"], data["next_obs"]), (-data["obs"], data["obs"] + 1))
    assert_identical(data["reward"], (data["obs"] // 100 * 50).astype(np.float32))
    found = chances(batch, data["obs"])
    assert found.keys() == {base + n for base in np.ravel(bases) for n in range(8)}
    told = {obs: found[obs] for obs in found if obs % 100 < 6}
    assert {obs: each / told[100] * 100 for obs, each in told.items()} == pytest.approx(
        {obs: obs for obs in told}
    )


@pytest.mark.parametrize("autoreset", ["next_step", "same_step"])
def test_a_vector_writer_keeps_its_environments_episodes_apart(old, autoreset):
    """Environment 0 terminates on seeing 102, and starts again from 500."""
    first = ([101, 201], False, None)
    calls = {
        "next_step": [first, ([102, 202], True, None), ([500, 203], False, None)],
        "same_step": [first, ([500, 202], True, [102, 0]), ([501, 203], False, None)],
    }
    old.run(
        """
        writer = actor.writer(table, num_envs=2, autoreset=autoreset)
        writer.reset(twin.observation([100, 200], twin.LARGE))
        for seen, ends, final in calls:
            last = {"final_obs": twin.observation(final, twin.LARGE)} if final else {}
            obs, ended = twin.observation(seen, twin.LARGE), np.array([ends, False])
            writer.step(np.zeros(2), obs, np.ones(2), ended, np.zeros(2, bool), **last)
        writer.close()
        actor.flush()
        """,
        autoreset=autoreset,
        calls=calls[autoreset],
    )
    data = old.sample(300)["data"]
    ids = data["obs"]["id"]
    assert set(ids) == {100, 101, 200, 201, 202} | ({500} if autoreset == "same_step" else set())
    assert_identical(data["obs"], twin.observation(ids, twin.LARGE))
    assert_identical(data["next_obs"], twin.observation(ids + 1, twin.LARGE))
    assert_identical(data["terminated"], ids == 101)
    assert_identical(data["truncated"], np.isin(ids, [202, 500]))


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0, capacity=4)
def test_updates_change_the_chances_and_stale_ones_are_counted(old):
    old.run("for value in range(4): actor.insert(table, value, priority=value + 1); actor.flush()")
    batch = old.sample(300)
    assert chances(batch, batch["data"]) == in_proportion({0: 1, 1: 2, 2: 3, 3: 4})
    assert batch["weights"] == pytest.approx(1 / (batch["data"] + 1))

    keys = batch["keys"][np.unique(batch["data"], return_index=True)[1]]
    old.run("learner.update_priorities(table, keys, [8, 6, 4, 2])", keys=keys)
    batch = old.sample(300)
    assert chances(batch, batch["data"]) == in_proportion({0: 8, 1: 6, 2: 4, 3: 2})

    old.run("actor.insert_batch(table, np.arange(4, 8)); actor.flush()")
    old.run("learner.update_priorities(table, keys, np.ones(4)); learner.flush()")
    assert old.get("learner.info(table).stale_updates") == 4


def test_the_newest_transition_is_found(old):
    old.run(
        """
        writer = actor.writer(table)
        for first in (10, 20, 30):
            writer.reset(first)
            writer.step(-first, first + 1, 0.5, True, False)
        actor.flush()
        """
    )
    last = old.get("learner.last(table)")
    assert [last[name] for name in ("obs", "action", "reward", "next_obs")] == [30, -30, 0.5, 31]
    assert last["terminated"]


@pytest.mark.table(capacity=10)
@pytest.mark.slow
def test_info_and_its_command_give_the_counters(old, server, table, learner):
    old.run("actor.insert_batch(table, np.arange(14)); actor.flush(); learner.sample(table, 3)")
    expected = {"name": table, "kind": "uniform", "size": 10, "capacity": 10, "inserted": 14}
    expected |= {"evicted": 4, "sampled": 3, "bytes": learner.info(table).bytes}
    assert old.get("learner.tables()") == learner.tables()

    printed = json.loads(command(server, "info", "--json"))["tables"]
    [from_command] = [each for each in printed if each["name"] == table]
    for info in (from_command, old.get("dataclasses.asdict(learner.info(table))")):
        assert {name: info[name] for name in expected} == expected
        shards = [(shard["address"], shard["up"], shard["size"]) for shard in info["shards"]]
        assert shards == [(address, True, 5) for address in server.addresses]


@pytest.mark.table(capacity=10)
@pytest.mark.slow
def test_top_shows_a_table(server, table, actor):
    actor.insert_batch(table, np.arange(14))
    actor.flush()
    text = command(server, "top", table, "--once", "--interval", 0.05)
    assert_names(text, "2 of 2 shards up")
    assert [table, "uniform", "10", "100%"] in [line.split()[:4] for line in text.splitlines()]


@pytest.mark.slow
def test_an_export_has_every_item(server, table, actor, tmp_path):
    items = twin.observation(np.arange(1, 41), twin.LARGE)
    actor.insert_batch(table, items)
    actor.flush()
    command(server, "export", table, tmp_path / "items.npz")
    with np.load(tmp_path / "items.npz") as file:
        order = np.argsort(file["id"])
        assert_identical({name: file[name][order] for name in items}, items)


def test_a_waiting_draw_is_woken_by_an_insert(old, table, actor, learner):
    old.run(f"drawing = ThreadPoolExecutor().submit(learner.sample, table, 1, timeout={PATIENCE})")
    eventually(lambda: learner.info(table).waiting)
    actor.insert(table, 7)
    actor.flush()
    assert old.get("drawing.result().data").tolist() == [7]


def test_weights_pass_between_released_and_present_clients(old, actor, learner):
    rng = np.random.default_rng(0)
    weights = {"layer": (rng.random((1500, 1000), np.float32), np.arange(3))}  # several pieces
    first = old.get("learner.publish(weights)", weights=weights)
    for version, fetched in (old.get("actor.weights()"), actor.weights()):
        assert version == first
        assert_identical(fetched, weights)
    second = learner.publish([np.ones(2)])
    version, fetched = old.get(f"actor.weights(newer_than={first}, timeout={PATIENCE})")
    assert version == second
    assert_identical(fetched, [np.ones(2)])


def test_a_released_actor_gets_tied_weights_in_full(old, learner):
    tied = np.random.default_rng(0).random((1500, 1000), np.float32)
    weights = {"in": tied, "between": np.arange(3, dtype=np.int8), "out": tied, "last": np.ones(2)}
    learner.publish(weights)
    assert_identical(old.get("actor.weights()[1]"), weights)


@pytest.mark.table(kind="episodic", capacity=20)
def test_refusals_keep_their_types_and_reasons(old, table, actor):
    old.assert_raises("learner.sample('absent', 1)", "InvalidInputError", "absent")
    old.assert_raises("learner.sample(table, 1, timeout=0.2)", "ReplayTimeoutError", table)
    writer = actor.writer(table)
    writer.reset(np.zeros(2))
    writer.step(0, np.ones(2), 1, True, False)
    actor.flush()
    old.assert_raises("actor.writer(table).reset(np.zeros(3))", "InvalidInputError", "obs", "shape")
    # One step more than a shard's share.
    too_long = """
        writer = actor.writer(table)
        writer.reset(np.zeros(2))
        for step in range(11):
            writer.step(0, np.zeros(2), 0, step == 10, False)
            actor.flush()
    """
    old.assert_raises(too_long, "InvalidInputError", "capacity", 10)
    assert old.sample(1)["data"]["obs"].tolist() == [[[0, 0], [1, 1]]]


def test_only_the_right_token_is_let_in(released):
    token = "a long enough secret"
    with Server([Table("t")], shards=2, token=token) as server:
        for wrong in (None, "another long secret"):
            call = "with Actor(address, token=token) as actor: actor.tables()"
            names = {"address": server.address, "token": wrong}
            released.assert_raises(call, "UnauthorizedError", "token", **names)
        with Actor(server.address, token=token) as actor:
            actor.insert("t", 1)
        drawn = released.run(
            """
            with Actor(address, token=token) as actor:
                actor.insert_batch("t", np.array([2, 3]))
            with Learner(address, token=token) as learner:
                result = learner.sample("t", 3, replace=False).data
            """,
            token=token,
        )
        assert sorted(drawn) == [1, 2, 3]
        with Learner(server.address, token=token) as learner:
            assert learner.info("t").inserted == 3


@pytest.mark.table(kind="queue")
def test_a_released_client_is_told_that_a_queue_is_one(old, table):
    for call in "actor.insert(table, 1)", "learner.sample(table, 1)", "learner.last(table)":
        old.assert_raises(call, "InvalidInputError", table, "is a queue")
    assert old.get("learner.info(table).size") == 0


def test_the_keys_of_a_batchs_data_keep_their_order(old, table, actor, learner):
    steps = {"action": np.arange(3), "reward": np.ones(3), "extras": {"z": np.ones(3)}}
    flags = {"terminated": np.arange(3) == 2, "truncated": np.zeros(3, bool)}
    actor.insert_episode(table, {"obs": np.arange(4), **steps, **flags})
    actor.flush()
    for view in "Transitions()", "Sequences(2, pad=True)", "Episodes()", "Episodes(packed=True)":
        assert list(learner.sample(table, 2, view=eval(view)).data) == list(
            old.sample(2, view)["data"]
        )
    assert list(learner.last(table)) == old.get("list(learner.last(table))")
