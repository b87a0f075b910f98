"""Creating, altering, clearing and dropping tables, under clients that go on running."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import (
    Actor,
    Admin,
    InvalidInputError,
    LeaseLostError,
    ReplayTimeoutError,
    Sequences,
    Transitions,
)
from replay_client.transport.grpc import GrpcConnection
from replay_common.connection import Access
from replay_common.fields import Field
from replay_common.schema import Schema
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import write_schema
from tests.support import (
    KINDS,
    PATIENCE,
    assert_names,
    episode,
    eventually,
    keys_and_chances,
    raises_naming,
    write_episode,
)
from tests.support.shards import play, stored_items

pytestmark = pytest.mark.layouts(3, "peers")

COUNTERS = "size", "episodes", "inserted", "sampled", "evicted", "stale_updates", "deleted"


def counters(client, table):
    info = client.info(table)
    return {name: count for name in COUNTERS if (count := getattr(info, name))}


def fill(actor, table, items, priorities=None):
    actor.insert_batch(table, np.array(items), priorities)
    actor.flush()


def test_running_clients_use_a_new_table_at_once(admin, actor, learner):
    assert "new" not in actor.tables() + learner.tables()
    admin.create("new", "prioritized", np.int64(30), alpha=1, epsilon=0, max_bytes="1MB")
    fill(actor, "new", range(3), [1, 2, 5])
    assert keys_and_chances(learner, "new", 3)[1] == pytest.approx([1 / 8, 2 / 8, 5 / 8])
    assert (learner.info("new").kind, learner.info("new").capacity) == ("prioritized", 30)


def test_an_alter_is_judged_by_a_schema_that_only_one_shard_has(admin, table, server):
    schema = write_schema(Schema({"item": Field("item", "uint8", (1000,))}))
    with contextlib.closing(GrpcConnection(server.addresses[2], Access(None, None, 9))) as shard:
        shard.call("Declare", pb.DeclareRequest(table=table, proposal=schema)).result()
    with raises_naming(InvalidInputError, "one step", "max_bytes"):
        admin.alter(table, max_bytes=300)


def test_a_name_is_taken_once(admin, table, actor, caplog):
    fill(actor, table, range(3))
    with raises_naming(InvalidInputError, table, "already", "exist_ok"):
        admin.create(table)
    admin.create(table, capacity=50, exist_ok=True)
    assert_names(caplog.text, "keeps", "capacity=30000")
    assert counters(admin, table) == {"size": 3, "inserted": 3}


def test_admins_that_race_make_one_table(server, admin):
    def create(capacity):
        with Admin(server.address) as own:
            try:
                own.create("raced", capacity=capacity)
            except InvalidInputError:
                return 0
        return capacity

    with ThreadPoolExecutor(4) as pool:
        [winner] = filter(None, pool.map(create, [30, 60, 90, 120]))
    assert admin.info("raced").capacity == winner


@pytest.mark.table(min_size=10)
def test_a_refused_change_names_its_cause_and_changes_nothing(admin, table, actor):
    fill(actor, table, np.zeros((3, 100)))
    for call, name, settings, facts in [
        (admin.create, "other", {"capacty": 5}, ["capacty", "capacity"]),
        (admin.create, "other", {"capacity": 2}, ["capacity", "3 shards"]),
        (admin.create, "other", {"alpha": float("nan")}, ["alpha"]),
        (admin.create, "other", {"ragged": {"a"}}, ["ragged", "list"]),
        (admin.create, "", {}, ["name"]),
        (admin.create, "\ud800", {}, ["name"]),
        (admin.alter, "tabel0", {"alpha": 1}, ["no table", table]),
        (admin.alter, table, {"kind": "episodic"}, ["uniform", "episodic"]),
        (admin.alter, table, {"compression": "none"}, ["compression", "alpha"]),
        (admin.alter, table, {"alpha": 1, "capacity": 9}, ["min_size", "capacity"]),
        (admin.alter, table, {"lease": 5}, ["lease", "queue"]),
        (admin.alter, table, {"max_bytes": 300}, ["one step", "max_bytes"]),
        (admin.clear, "tabel0", {}, ["no table"]),
        (admin.drop, None, {}, ["name"]),
        (admin.delete, table, {"keys": [0.5]}, ["keys", "int64"]),
        (admin.checkpoint, "first", {}, ["data_dir"]),
    ]:
        with raises_naming(InvalidInputError, *facts):
            call(name, **settings)
    assert "other" not in admin.tables()
    assert (admin.info(table).capacity, admin.info(table).size) == (30_000, 3)


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0)
def test_priorities_outlive_any_alpha(admin, table, actor, learner):
    fill(actor, table, range(4), priorities := np.array([1, 4, 9, 16.3]))
    for alpha, epsilon in (0.5, 0), (0, 0), (2, 1), (1, 0):
        admin.alter(table, alpha=alpha, epsilon=epsilon)
        masses = (priorities + epsilon) ** alpha
        assert keys_and_chances(learner, table, 4)[1] == pytest.approx(masses / masses.sum())


@pytest.mark.table(alpha=1, epsilon=0)
def test_a_table_becomes_prioritized_and_back(admin, table, actor, learner):
    fill(actor, table, range(3))
    keys, _ = keys_and_chances(learner, table, 3)
    admin.alter(table, kind="prioritized")
    assert actor.info(table).kind == "prioritized"
    learner.update_priorities(table, keys[:1], [0.5])
    fill(actor, table, [3], [2.5])
    assert keys_and_chances(learner, table, 4)[1] == pytest.approx([0.1, 0.2, 0.2, 0.5])
    admin.alter(table, kind="uniform")
    assert learner.sample(table, 4, replace=False).probabilities == pytest.approx([0.25] * 4)


@pytest.mark.table(capacity=30)
def test_capacity_falls_and_rises(admin, table, server, actor, learner):
    fill(actor, table, range(45))
    keys, _ = keys_and_chances(learner, table, 30)
    admin.alter(table, capacity=12)
    assert stored_items(server.addresses, table) == list(range(33, 45))
    assert (keys_and_chances(learner, table, 12)[0] == keys[-12:]).all()
    admin.alter(table, capacity=60)
    fill(actor, table, range(45, 99))
    assert stored_items(server.addresses, table) == list(range(39, 99))
    assert counters(admin, table) == {"size": 60, "inserted": 99, "evicted": 39, "sampled": 4000}


@pytest.mark.table(max_bytes=30_000)
def test_max_bytes_rises_and_falls_under_a_running_actor(admin, table, actor):
    actor.insert(table, b"small")
    with raises_naming(InvalidInputError, "max_bytes"):
        actor.insert(table, bytes(50_000))
    admin.alter(table, max_bytes=None)
    for number in range(30):
        actor.insert(table, bytes([number]) * 50_000)
    actor.flush()
    assert admin.info(table).size == 31
    admin.alter(table, max_bytes="600kB")
    assert (admin.info(table).size, admin.info(table).bytes < 600_000) == (9, True)


@pytest.mark.table(min_size=100)
def test_a_lower_min_size_ends_a_wait(admin, table, actor, learner):
    fill(actor, table, range(6))
    batches = learner.batches(table, 4, timeout=PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, batches)
        eventually(lambda: admin.info(table).waiting)
        admin.alter(table, min_size=6)
        assert len(first.result().keys) == 4


def test_a_new_ratio_counts_from_now(admin, table, actor, learner):
    fill(actor, table, range(3000))
    learner.sample(table, 1)
    admin.alter(table, samples_per_insert=2, tolerance=100)
    drawn = 0
    with pytest.raises(ReplayTimeoutError, match="samples_per_insert=2"):
        while drawn < 1000:
            drawn += len(learner.sample(table, 30, timeout=0).keys)
    assert drawn == 120
    admin.alter(table, samples_per_insert=None)
    assert len(learner.sample(table, 3000, timeout=PATIENCE).keys) == 3000


@pytest.mark.parametrize("kind", KINDS)
def test_a_clear_leaves_nothing_and_writers_go_on(admin, table, actor, learner, kind):
    writer = actor.writer(table)
    for first in 0, 100, 200:
        write_episode(writer, first, 5, priority=50)
    write_episode(writer, 300, 2, ending=None)
    actor.flush()
    old = learner.sample(table, 100, view=Transitions()).keys
    admin.clear(table)
    assert (counters(admin, table), admin.info(table).bytes) == ({}, 0)

    play(writer, 302, 304, terminated=True)
    write_episode(writer, 400, 2)
    actor.flush()
    learner.update_priorities(table, old, np.ones(100))
    batch = learner.sample(table, 200, view=Transitions())
    later = {400, 401} if kind == "episodic" else {302, 303, 400, 401}
    assert set(batch.data["obs"].tolist()) == later
    assert not np.isin(batch.keys, old).any()
    assert batch.probabilities == pytest.approx(1 / len(later))
    info = admin.info(table)
    assert (info.inserted, info.evicted, info.stale_updates) == (len(later), 0, 100)
    with raises_naming(InvalidInputError, "holds episodes"):
        actor.insert(table, 1)


@pytest.mark.table(samples_per_insert=1, tolerance=30, min_size=30)
def test_a_clear_starts_the_ratio_again(admin, table, actor, learner):
    for _ in range(2):
        fill(actor, table, range(60))
        learner.sample(table, 100, timeout=PATIENCE)
        with pytest.raises(ReplayTimeoutError, match="70 steps ahead"):
            learner.sample(table, 1, timeout=0)
        admin.clear(table)


@pytest.mark.table(kind="queue", capacity=4, stages=["a", "b"], max_started=1)
def test_a_queue_is_altered_and_cleared(admin, table, actor, learner):
    actor.insert_batch(table, np.arange(6))
    first = learner.take(table, 4, stage="a")
    admin.alter(table, capacity=6, max_started=3)
    actor.flush(PATIENCE)
    second = learner.take(table, 4, stage="a")
    assert (first.data.tolist(), second.data.tolist()) == ([0], [1, 2])
    first.ack()
    actor.end_input(table)
    admin.clear(table)
    assert (counters(admin, table), admin.info(table).ended) == ({}, False)
    with raises_naming(LeaseLostError, "cleared"):
        second.ack()
    actor.insert(table, 7)
    assert learner.take(table, stage="a").data.tolist() == [7]


@pytest.mark.layouts(1)
@pytest.mark.table(samples_per_insert=1, tolerance=1)
def test_calls_that_wait_on_a_dropped_table_raise(admin, table, server, actor, learner):
    admin.create("empty")
    admin.create("work", "queue")
    actor.insert_batch(table, np.arange(30))
    with ThreadPoolExecutor(4) as pool, Actor(server.address) as worker:
        waits = [
            pool.submit(actor.flush),
            pool.submit(learner.sample, "empty", 1),
            pool.submit(next, learner.batches("empty", 1)),
            pool.submit(worker.take, "work"),
        ]
        for name in table, "empty", "work":
            eventually(lambda name=name: admin.info(name).waiting)
            admin.drop(name)
        for wait in waits:
            with raises_naming(InvalidInputError, "dropped"):
                wait.result(PATIENCE)
    with raises_naming(InvalidInputError, "dropped before", table):
        eventually(actor.flush)
    assert not {table, "empty", "work"} & set(learner.tables())


def test_a_dropped_name_serves_another_table(admin, table, actor, learner):
    writer = actor.writer(table)
    write_episode(writer, 0, 3, ending=None)
    actor.flush()
    batches = learner.batches(table, 2, view=Sequences(2, pad=False), prefetch=1)
    next(batches)
    admin.drop(table)
    with raises_naming(InvalidInputError, "dropped"):
        eventually(lambda: next(batches) is None)
    with raises_naming(InvalidInputError, "dropped"):
        eventually(lambda: writer.reset(0))
    with raises_naming(InvalidInputError, "no table"):
        actor.insert(table, 1)

    admin.create(table, "queue")
    actor.insert(table, "text")
    assert learner.take(table).data.tolist() == ["text"]
    with raises_naming(InvalidInputError, "dropped"):
        writer.reset(0)


@pytest.mark.table(kind="prioritized", capacity=600)
def test_changes_go_on_under_actors_and_prefetching_learners(admin, table, actor, learner):
    stop = threading.Event()

    def act():
        first = 0
        while not stop.is_set():
            actor.insert_episode(table, episode(first := first + 100, 7))
            actor.flush()

    def learn():
        for batch in learner.batches(table, 32, view=Sequences(3, pad=False), timeout=PATIENCE):
            assert (np.diff(batch.data["obs"]) == 1).all()
            learner.update_priorities(table, batch.keys, batch.data["obs"][:, 0] % 7)
            if stop.is_set():
                return batch

    with ThreadPoolExecutor(2) as pool:
        try:
            actor.insert_episode(table, episode(0, 7))
            work = [pool.submit(act), pool.submit(learn)]
            for settings in {"capacity": 60}, {"alpha": 1}, {"kind": "uniform"}, {"capacity": 900}:
                admin.alter(table, **settings)
                admin.delete(table, learner.sample(table, 2).keys)
                admin.clear(table)
                eventually(lambda: admin.info(table).sampled or any(w.done() for w in work))
        finally:
            stop.set()
        actor.insert_episode(table, episode(0, 7))
        for each in work:
            each.result()
    info = admin.info(table)
    assert info.size == info.inserted - info.evicted
