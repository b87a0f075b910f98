"""Past a stated limit the refusal names it, takes little memory, and leaves the shard serving."""

import asyncio
import contextlib
import queue
import tracemalloc

import grpc
import numpy as np
import pytest

from replay_client import Actor, Episodes, InvalidInputError, Learner, Sequences, Transitions
from replay_common import limits
from replay_common.connection import methods_of
from replay_common.inline import is_inline
from replay_common.nests import infer
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import write_nest
from replay_server import Server, Table, machine
from replay_server.core import senders
from replay_server.core.store import links
from replay_server.rpc import connections as connections
from replay_server.rpc import message_size
from tests.server.core import twin
from tests.server.storage.inline import Traffic, insert, serve
from tests.support import PATIENCE, episode, raises_naming

pytestmark = pytest.mark.layouts(1)


@contextlib.contextmanager
def calls(address):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    assert not is_inline(address), "gRPC would look it up as a host: mark the test `sockets`"
    with grpc.insecure_channel(address, options) as channel:
        yield methods_of(channel)


def delimited(number, data):
    """A field of a message, as bytes."""
    framed = pb.Tensor(data=data).SerializeToString()
    return bytes([number << 3 | 2]) + framed[1:]


def nested(depth):
    return 0 if depth == 0 else [nested(depth - 1)]


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: [0] * (limits.MAX_FIELDS + 1), limits.MAX_FIELDS),
        (lambda: {"deep": nested(limits.MAX_NESTING + 1)}, limits.MAX_NESTING),
        (lambda: np.zeros((1,) * (limits.MAX_AXES + 1)), limits.MAX_AXES),
        (lambda: {"k" * (limits.MAX_NAME_LENGTH + 1): 0}, limits.MAX_NAME_LENGTH),
        (lambda: np.broadcast_to(0.0, 2**40), limits.MAX_ITEM_BYTES),
    ],
    ids=["fields", "nesting", "axes", "name", "bytes"],
)
def test_an_item_past_a_limit_is_refused_and_fixes_no_schema(table, actor, make, limit):
    with raises_naming(InvalidInputError, limit):
        actor.insert(table, make())
    actor.insert(table, 1)
    actor.flush()
    assert actor.info(table).size == 1


def test_a_batch_past_a_limit_is_refused_and_not_counted(table, actor, learner):
    actor.insert_episode(table, episode(0, 2) | {"obs": np.zeros((3, 1 << 20), np.uint8)})
    actor.flush()
    with raises_naming(InvalidInputError, limits.MAX_BATCH_STEPS):
        learner.sample(table, 10**12)
    with raises_naming(InvalidInputError, limits.MAX_BATCH_BYTES):
        learner.sample(table, 1000)
    with raises_naming(InvalidInputError, limits.MAX_BATCH_BYTES):
        learner.sample(table, 1000, view=Episodes())
    with raises_naming(InvalidInputError, limits.MAX_VIEW_LENGTH):
        Sequences(limits.MAX_VIEW_LENGTH, pad=True, past=1)
    assert len(learner.sample(table, 2).keys) == learner.info(table).sampled == 2


SWELLING = {
    "columns": ("Insert", lambda: delimited(3, b"\x12\x00" * 20_000_000)),
    "shapes": ("UpdatePriorities", lambda: delimited(2, delimited(1, delimited(2, bytes(10**7))))),
    "nests": ("Declare", lambda: delimited(2, delimited(1, b"\x22\x00" * 20_000_000))),
}


@pytest.mark.parametrize(("method", "make"), SWELLING.values(), ids=SWELLING)
@pytest.mark.slow
def test_a_message_that_would_swell_is_refused_unparsed(server, table, learner, method, make):
    with calls(server.address) as methods, pytest.raises(grpc.RpcError) as caught:
        list(methods[method](iter([make()]))) if method == "Insert" else methods[method](make())
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert f"{message_size.MAX_ENTRIES:,}" in caught.value.details()
    assert learner.info(table).size == 0


@pytest.mark.sockets
def test_a_message_past_the_size_limit_is_refused(server, table, learner):
    with calls(server.address) as methods, pytest.raises(grpc.RpcError) as caught:
        methods["Declare"](bytes(limits.MAX_REQUEST_BYTES + 1))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(limits.MAX_REQUEST_BYTES) in caught.value.details()
    assert learner.info(table).size == 0


def test_by_default_a_table_keeps_inside_its_containers_memory(monkeypatch, tmp_path):
    (tmp_path / "memory").mkdir()
    for name in ("memory/memory.limit_in_bytes", "memory.max"):  # control groups 1 and 2
        (tmp_path / name).write_text(f"{150 * limits.MIB}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    with Server([Table("t", compression="none")]) as server, Actor(server.address) as actor:
        actor.insert_batch("t", np.zeros((40, limits.MIB), np.uint8))
        actor.flush()
        info = actor.info("t")
    assert 25 * limits.MIB < info.bytes <= 30 * limits.MIB  # 60% of what the process leaves
    assert info.size + info.evicted == 40


def test_what_would_not_fit_in_a_shards_memory_is_refused(monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 300 * limits.MIB)
    with (
        Server([Table("plain", compression="none"), Table("packed")]) as server,
        Actor(server.address) as actor,
        Learner(server.address) as learner,
    ):
        for table in ("plain", "packed"):
            actor.insert(table, np.zeros(limits.MIB, np.uint8))
        actor.flush()
        with raises_naming(InvalidInputError, "spare memory"):
            learner.sample("plain", 60)
        assert len(learner.sample("plain", 20).keys) == 20
        assert len(learner.sample("packed", 60).keys) == 60  # the learner unpacks these
        with raises_naming(InvalidInputError, "weights", "spare"):
            learner.publish(np.zeros(220 * limits.MIB, np.uint8))
        assert learner.publish(np.ones(3)) == actor.weights()[0]


@pytest.mark.slow
def test_weights_that_fit_once_fit_when_the_tables_are_full(monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 300 * limits.MIB)
    with (
        Server([Table("t", compression="none")]) as server,
        Actor(server.address) as actor,
        Learner(server.address) as learner,
    ):
        with raises_naming(InvalidInputError, 40 * limits.MIB, "max_bytes"):
            learner.publish(np.zeros(41 * limits.MIB, np.uint8))
        learner.publish(np.zeros(40 * limits.MIB, np.uint8))
        actor.insert_batch("t", np.zeros((130, limits.MIB), np.uint8))
        actor.flush()
        assert actor.info("t").evicted
        idle = queue.SimpleQueue()  # a publisher that announces its weights, and sends none
        idle.put(header(1, 40 * limits.MIB))
        with calls(server.address) as methods:
            waiting = methods["Publish"].future(iter(idle.get, None))
            assert learner.publish(np.ones(40 * limits.MIB, np.uint8)) == actor.weights()[0]
            assert not waiting.done()
            idle.put(None)


def header(version, size):
    piece = pb.WeightsPiece(header=pb.WeightsPiece.Header(version=version))
    write_nest(piece.header.nest, infer(np.zeros(size, np.uint8), "weights"))
    return piece.SerializeToString()


@pytest.mark.sockets
def test_no_version_ends_all_publishing(server, actor, learner):
    with calls(server.address) as methods, pytest.raises(grpc.RpcError, match="past the clock"):
        methods["Publish"](iter([header(2**62, 0)]))
    assert learner.publish(1.0) == actor.weights()[0]


@pytest.mark.parametrize(
    ("changes", "view"),
    [
        ({"reward": np.zeros((4, 2048), np.float32)}, Transitions(n_step=4096)),
        ({"obs": np.zeros((5, 0))}, Transitions(n_step=2048, frame_stack=2048)),
        ({"obs": np.zeros((5, 0))}, Sequences(2048, pad=True, frame_stack=2048)),
    ],
    ids=["rewards", "stacks", "sequences"],
)
def test_a_small_batch_that_takes_much_to_make_is_refused(table, actor, learner, changes, view):
    actor.insert_episode(table, episode(0, 4) | changes)
    actor.flush()
    with raises_naming(InvalidInputError, limits.MAX_BATCH_BYTES):
        learner.sample(table, 64, view=view)


def test_a_refusal_is_repeated_only_for_its_own_table_and_sequence():
    def insert(table, sequence, data):
        request = pb.InsertRequest(sequence=sequence)
        request.open.table, request.open.writer, request.steps.count = table, 42, 1
        write_nest(request.open.schema.item, infer(np.uint8(0), "item"))
        request.steps.columns.add(plain=pb.Tensor(dtype="uint8", shape=[1], data=data))
        return next(methods["Insert"](iter([request.SerializeToString()]))).refusal.reason

    with Server([Table("a"), Table("b")]) as server, calls(server.address) as methods:
        assert "got 0" in insert("a", 1, b"")
        assert "as first sent under sequence 1" in insert("a", 1, b"x")
        assert insert("a", 2, b"x") == insert("b", 1, b"x") == ""


def test_connections_past_the_limit_are_refused_until_one_leaves(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 2)
    door = connections.ConnectionLimits()
    with door.call_from("a"), door.call_from("a"):
        with door.call_from("b"), raises_naming(connections.TooManyCallsError, "connections", 2):
            door.call_from("c").__enter__()
        with door.call_from("c"):
            assert door.connections == 2


def test_only_the_longest_silent_writers_are_forgotten(monkeypatch):
    monkeypatch.setattr(senders, "MAX_SENDERS", 3)

    async def run():
        async with serve(Table("t")) as table:
            table.declare(Traffic(twin.LARGE, 0).schema)
            for sequence, writer in enumerate([1, 2, 3, 1, 4], 1):
                await insert(table, writer, pb.InsertRequest(sequence=sequence))
            return list(table.table.senders.sequences)

    assert asyncio.run(run()) == [3, 1, 4]


def test_a_long_view_does_not_multiply_the_work_of_many_short_episodes():
    """A rectangle of these episodes by that length would take over 100 MB."""
    view, count = Sequences(limits.MAX_VIEW_LENGTH, pad=True), 2000

    async def run():
        async with serve(Table("t")) as table:
            traffic = Traffic(twin.LARGE, 0)
            table.declare(traffic.schema)
            store = table.table.store
            while len(store.ring) < count:
                request = traffic.request(1, table.spec)
                await insert(table, 1, request)
            slots = store.ring.slots_between(0, count)
            tracemalloc.start()
            reached = links.reach(store.before, slots, view.length)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            walked = links.walk(store.before, slots, 200)
            assert sorted(reached) == sorted(walked[walked > 0])
            return peak

    assert asyncio.run(run()) < 10 * limits.MIB


def test_long_interleaved_episodes_come_back_whole(table, actor, learner):
    writer = actor.writer(table, num_envs=2, autoreset="disabled")
    starts, length = np.array([0, 10**6]), 5000
    writer.reset(starts)
    for step in range(1, length + 1):
        writer.step(starts, starts + step, np.zeros(2), np.full(2, step == length), [False, False])
    actor.flush()
    obs = learner.sample(table, 16, view=Episodes()).data["obs"]
    assert set(obs[:, 0]) == set(starts)
    assert (obs == obs[:, :1] + np.arange(length + 1)).all()


@pytest.mark.layouts(3)
@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0, samples_per_insert=1)
def test_a_client_cannot_pass_for_a_shard(server, table, actor, learner):
    with calls(server.address) as methods:
        lies = pb.News.Table(highest_priority=1e9, inserted=[2**62] * 3, sampled=[0] * 3)
        cluster = methods["Describe"](b"").cluster
        asked = pb.News(cluster=cluster, sender=1).SerializeToString()
        lies.epoch = methods["Gossip"](asked).tables[table].epoch
        news = pb.News(cluster=cluster, tables={table: lies}, sender=1, password=b"mine")
        heard = methods["Gossip"](news.SerializeToString())
    assert not heard.password
    zeros = {"inserted": [0] * 3, "sampled": [0] * 3}
    ratio = {"samples_per_insert": 1, "min_size": 1, **zeros}
    assert heard.tables[table] == pb.News.Table(
        highest_priority=1, ratio=ratio, epoch=lies.epoch, **zeros
    )
    actor.insert_batch(table, np.arange(3))
    actor.flush(PATIENCE)
    assert learner.sample(table, 9).probabilities == pytest.approx(1 / 3)
