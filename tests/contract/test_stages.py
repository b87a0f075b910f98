"""Groups move through a queue's stages whole, and each ack may change their rows."""

import pickle

import numpy as np
import pytest

from replay_client import Actor, InvalidInputError, QueueEndedError, Ragged, ReplayTimeoutError
from replay_server import Server, Table
from tests.support import assert_identical, raises_naming

STAGES = ["generate", "score", "train"]
pytestmark = [
    pytest.mark.layouts(1),
    pytest.mark.table(kind="queue", stages=STAGES, ragged=["tokens"]),
]


def prompts(actor, table, count):
    actor.insert_batch(table, {"prompt": [f"{number} + 2 =" for number in range(count)]})
    actor.flush()


def counts(client, table):
    return [(each.ready, each.leased) for each in client.info(table).stages.values()]


@pytest.mark.layouts(1, 3)
def test_a_short_group_keeps_its_own_rows_through_the_pipeline(table, actor, learner):
    prompts(actor, table, 3)
    sizes = [8, 7, 8]
    owner = np.repeat([0, 1, 2], sizes)
    with actor.take(table, 4, stage="generate") as lease:
        tokens = [[group] * row for row, group in enumerate(owner.tolist())]
        rows = {"prompt": lease.data["prompt"][owner], "tokens": tokens}
        lease.ack(rows, sizes=sizes, version=12)
        keys = lease.keys
    with actor.take(table, 4, stage="score") as lease:
        lease.ack({"reward": owner / 2}, keep=[False, True, True])
    assert counts(learner, table) == [(0, 0), (0, 0), (2, 0)]

    with learner.take(table, 2, stage="train") as lease:
        assert lease.data["prompt"].tolist() == ["1 + 2 ="] * 7 + ["2 + 2 ="] * 8
        assert [row.tolist() for row in lease.data["tokens"]] == tokens[8:]
        assert lease.data["reward"].tolist() == [0.5] * 7 + [1.0] * 8
        assert_identical(lease.keys, keys[1:])
        assert (lease.sizes.tolist(), lease.versions.tolist()) == ([7, 8], [12, 12])
    info = learner.info(table)
    assert (info.finished, info.dropped, info.size, info.bytes) == (2, 1, 0, 0)
    assert pickle.loads(pickle.dumps(info)) == info


@pytest.mark.table(jpeg=["camera"])
@pytest.mark.parametrize(
    "_",
    [pytest.param(each, marks=pytest.mark.table(compression=each)) for each in ("auto", "none")],
)
def test_every_type_of_field_survives_acks_that_add_and_replace(table, actor, learner, _):
    rng = np.random.default_rng(0)
    fixed = {
        "frames": np.repeat(rng.integers(255, size=(3, 8), dtype=np.uint8), 500, axis=1),
        "noise": rng.random((3, 600)),
        "state": (np.arange(3), np.zeros((3, 0), np.float16)),
    }
    varying = {"text": ["", "é\0", "é\0"], "raw": [b"\0", b"", b"a\0"]}
    camera = np.full((3, 16, 16, 3), 100, np.uint8)
    actor.insert_group(table, fixed | varying | {"extras": {"a": [1, 2, 3], "b": [4, 5, 6]}})
    with actor.take(table, stage="generate", fields=["extras.b", "noise"]) as lease:
        assert_identical(lease.data, {"noise": fixed["noise"], "extras": {"b": np.arange(4, 7)}})
        lease.data["noise"][:] = 0  # which is the worker's own
        lease.ack({"extras": {"b": ["x", "y", "z"]}, "camera": camera})
    with actor.take(table, stage="score") as lease:
        lease.ack({"tokens": Ragged.from_lengths(np.arange(5, dtype=np.int32), [2, 0, 3])})

    data = learner.take(table, stage="train").data
    assert_identical({name: data[name] for name in fixed}, fixed)
    assert {name: data[name].tolist() for name in varying} == varying
    assert {name: each.tolist() for name, each in data["extras"].items()} == {
        "a": [1, 2, 3],
        "b": ["x", "y", "z"],
    }
    assert np.abs(data["camera"].astype(int) - camera).max() <= 2
    assert [row.tolist() for row in data["tokens"]] == [[0, 1], [], [2, 3, 4]]


def test_later_acks_are_cast_to_the_stage_whatever_their_order_of_keys(table, actor, learner):
    prompts(actor, table, 2)
    first, second = (client.take(table, stage="generate") for client in (actor, learner))
    first.ack({"tokens": [np.ones(2, np.int16)], "p": np.ones(1, np.float32)}, sizes=[1])
    second.ack({"p": [0.5], "tokens": [[]]}, sizes=[1])
    data = actor.take(table, 2, stage="score").data
    assert_identical(data["p"], np.array([1, 0.5], np.float32))
    assert (data["tokens"].values.dtype, data["tokens"].lengths.tolist()) == (np.int16, [2, 0])


@pytest.mark.parametrize(
    ("data", "options", "facts"),
    [
        ({"score": [1.0] * 5}, {"sizes": [2, 2]}, ["add up to 4", "5 rows"]),
        ({"score": [1.0] * 4}, {"sizes": [4]}, ["sizes", "2 groups"]),
        ({"score": [1.0] * 4}, {"sizes": [5, -1]}, ["sizes"]),
        ({"score": [1.0] * 4}, {"sizes": [4, 0]}, ["at least one row", "keep"]),
        ({"score": [1.0]}, {"keep": [True, False]}, ["2 rows", "has 1", "every group"]),
        ({"score": [1.0, 2.0]}, {"keep": [1, 0]}, ["keep", "bool"]),
        ({"score": [1.0, 2.0]}, {"version": -1}, ["version"]),
        ({"score": ["a", "b"]}, {}, ["score", "numbers"]),
        ({"score": np.ones((2, 3))}, {}, ["score", "shape"]),
        ({"socre": [1.0, 2.0]}, {}, ["stage 'score'", "lack", "socre"]),
        ({"score": [1.0, 2.0]}, {"sizes": [1, 1]}, ["lack", "prompt"]),
        (np.ones(2), {}, ["dicts", "sizes"]),
        (None, {}, ["lack", "score"]),
        (None, {"sizes": [1, 1]}, ["sizes", "data"]),
    ],
)
def test_a_refused_ack_leaves_the_lease_open(table, actor, data, options, facts):
    prompts(actor, table, 3)
    actor.take(table, stage="generate").ack({"score": [0.0]})
    lease = actor.take(table, 2, stage="generate")
    with raises_naming(InvalidInputError, *facts):
        lease.ack(data, **options)
    assert counts(actor, table) == [(0, 2), (1, 0), (0, 0)]
    lease.ack({"score": [1.0, 2.0]})
    assert actor.take(table, 3, stage="score").data["score"].tolist() == [0, 1, 2]


def test_a_failed_generation_is_dropped_with_no_rows(table, actor):
    prompts(actor, table, 3)
    actor.take(table, stage="generate").ack({"tokens": []}, sizes=[0], keep=[False])
    lease = actor.take(table, 2, stage="generate")
    lease.ack({"tokens": [[1], [2]]}, sizes=[0, 2], keep=[False, True])
    assert actor.take(table, 3, stage="score").keys.tolist() == [lease.keys[1]]
    assert actor.info(table).dropped == 2


def test_the_last_stage_takes_no_data_and_every_take_names_a_stage(table, actor):
    prompts(actor, table, 1)
    for wrong in None, "scor":
        with raises_naming(InvalidInputError, table, *STAGES):
            actor.take(table, stage=wrong)
    for stage in STAGES[:2]:
        actor.take(table, stage=stage).ack()
    lease = actor.take(table, stage="train")
    with raises_naming(InvalidInputError, "'train'", "no data"):
        lease.ack({"loss": [1.0]})
    lease.ack()


@pytest.mark.table(max_started=8, capacity=20)
def test_max_started_holds_generators_back_and_drops_nothing(table, actor, learner):
    prompts(actor, table, 20)
    for expected in 5, 3:
        lease = actor.take(table, 5, stage="generate")
        assert len(lease.keys) == expected
        lease.ack({"x": np.zeros(10 * expected)}, sizes=[10] * expected)  # past the capacity
    with raises_naming(ReplayTimeoutError, "8 groups are started", "max_started=8", "'score'"):
        actor.take(table, stage="generate", timeout=0)
    with raises_naming(InvalidInputError, "never be filled", "max_started=8"):
        learner.take(table, 9, stage="train")
    actor.take(table, 8, stage="score").ack()
    learner.take(table, 2, stage="train").ack()
    lease = actor.take(table, 5, stage="generate")
    assert counts(actor, table) == [(10, 2), (0, 0), (6, 0)]
    lease.release()
    assert len(actor.take(table, 5, stage="generate").keys) == 2
    assert learner.info(table).dropped == 0


def test_a_stage_ends_only_when_no_more_can_reach_it(table, actor, learner):
    prompts(actor, table, 3)
    learner.end_input(table)
    actor.take(table, 2, stage="generate").ack()
    held = actor.take(table, 2, stage="generate")
    actor.take(table, 2, stage="score").ack()
    with raises_naming(ReplayTimeoutError, "2 groups are ready", "'generate' has 0 ready and 1"):
        learner.take(table, 16, stage="train", timeout=0)
    held.ack(keep=[False])
    with pytest.raises(QueueEndedError):
        actor.take(table, stage="score")
    learner.take(table, 16, stage="train").ack()
    assert learner.info(table).finished == 2


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({"stages": []}, ["stages"]),
        ({"stages": "train"}, ["stages"]),
        ({"stages": ["a", "a"]}, ["same name"]),
        ({"max_started": 0}, ["max_started"]),
        ({"lease": 0}, ["lease"]),
        ({"order": "random"}, ["order", "lifo"]),
        ({"samples_per_insert": 1}, ["samples_per_insert", "queue"]),
        ({"kind": "uniform", "stages": ["a"]}, ["stages", "kind='queue'"]),
    ],
)
def test_bad_settings_are_refused(options, facts):
    with raises_naming(InvalidInputError, *facts):
        Table("work", **{"kind": "queue"} | options)


def test_each_queue_lives_whole_on_one_shard():
    tables = [Table(f"work{number}", "queue", capacity=2) for number in range(3)]
    with Server(tables, shards=3) as server, Actor(server.address) as actor:
        for table in tables:
            actor.insert_batch(table.name, np.arange(2))
        actor.flush()
        shards = [actor.info(table.name).shards for table in tables]
    held = [[(shard.size, shard.capacity) for shard in each] for each in shards]
    assert all(sorted(each) == [(0, 0), (0, 0), (2, 2)] for each in held)
    assert sorted(each.index((2, 2)) for each in held) == [0, 1, 2]


def test_a_list_of_rows_in_an_ack_never_becomes_a_field_for_each_row(table, actor, learner):
    prompts(actor, table, 2)
    lease = actor.take(table, 2, stage="generate")
    for unclear in np.arange(16).reshape(4, 4).tolist(), [[1], [1, 2], [1], [1]]:
        with raises_naming(InvalidInputError, "logprobs", "ragged"):
            lease.ack({"logprobs": unclear}, sizes=[2, 2])
    with raises_naming(InvalidInputError, "reward", "object"):
        lease.ack({"reward": [1.0, None]})
    rows = np.arange(12).reshape(4, 3)
    lease.ack({"logprobs": rows.tolist()}, sizes=[2, 2], version=np.array(7))
    lease = learner.take(table, 2, stage="score", min_version=np.array(7))
    assert_identical(lease.data, {"logprobs": rows})


def test_after_a_refused_ack_the_exit_sends_no_old_rows_on(table, actor):
    prompts(actor, table, 1)
    with actor.take(table, stage="generate") as lease, raises_naming(InvalidInputError, "add up"):
        lease.ack({"tokens": [[1], [2]]}, sizes=[3])
    assert counts(actor, table) == [(1, 0), (0, 0), (0, 0)]


def test_stages_need_an_order():
    with raises_naming(InvalidInputError, "stages", "a set has no order"):
        Table("work", kind="queue", stages=set(STAGES))


def test_a_running_actor_learns_of_a_higher_limit(tmp_path):
    def serve(max_bytes, port=0):
        queue = Table("work", kind="queue", max_bytes=max_bytes)
        return Server([queue], port=port, data_dir=tmp_path)

    with serve(10_000) as first, Actor(first.address) as actor:
        actor.insert("work", "short")
        actor.flush()
        first.stop()
        with serve(100_000, int(first.address.rpartition(":")[2])):
            actor.insert("work", "long" * 10_000)
            actor.flush()
            assert actor.info("work").size == 2
