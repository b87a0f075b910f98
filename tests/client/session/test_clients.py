"""Addresses, threads, processes and seeds."""

import itertools
import math
import pickle
import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import Actor, InvalidInputError, Learner, ReplayError, Transitions
from replay_server import Server, Table
from tests.support import (
    KINDS,
    PATIENCE,
    assert_identical,
    episode,
    free_port,
    raises_naming,
    run_python,
)
from tests.support.shards import Shards


@pytest.mark.layouts(1)
def test_a_connect_timeout_may_be_endless(server, actor, table):
    actor.insert(table, 7)
    actor.flush()
    for seconds in (1e10, math.inf):
        with Learner(server.address, connect_timeout=seconds) as learner:
            assert learner.last(table, timeout=PATIENCE) == 7


@pytest.mark.layouts(3, "peers")
@pytest.mark.table(kind="prioritized", alpha=1.0, epsilon=0.0)
@pytest.mark.slow
def test_any_one_address_or_all_in_any_order(server, actor, learner, table):
    actor.insert_batch(table, np.arange(7))
    actor.flush()
    sizes = [shard.size for shard in actor.info(table).shards]
    keys = np.unique(learner.sample(table, 500).keys)
    orders = [list(order) for order in itertools.permutations(server.addresses)]
    for number, address in enumerate([*server.addresses, *orders, *map(",".join, orders)]):
        with Learner(address) as other:
            assert [shard.size for shard in other.info(table).shards] == sizes
            other.update_priorities(table, keys, np.arange(7.0) == number % 7)
        assert set(learner.sample(table, 20).keys) == {keys[number % 7]}


@pytest.mark.layouts(3)
def test_addresses_of_two_clusters_are_refused(server, table):
    with Server([Table(table)], shards=3) as other:
        mixed = [*server.addresses[:2], other.addresses[2]]
        with Learner(mixed, connect_timeout=2) as learner, raises_naming(ReplayError, mixed[2]):
            learner.info(table)


@pytest.mark.layouts(3)
def test_the_address_defaults_to_the_environments(server, table, monkeypatch):
    monkeypatch.setenv("REPLAY_ADDRESS", server.address)
    with Actor() as actor:
        actor.insert(table, 1)
    with Learner() as learner:
        assert learner.last(table) == 1


@pytest.mark.layouts(3)
def test_a_proxy_in_the_environment_is_not_used(server, table, monkeypatch):
    for variable in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
    for variable in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(variable, raising=False)
    script = "import sys, replay_client as c; print(c.Actor(sys.argv[1]).info(sys.argv[2]).size)"
    assert run_python(script, server.address, table) == "0\n"


def test_clients_connect_lazily():
    port = free_port()
    actor, learner = Actor(f"127.0.0.1:{port}"), Learner(f"127.0.0.1:{port}")
    with Server([Table("replay")], port=port), actor, learner:
        actor.insert("replay", 1)
        assert learner.last("replay", timeout=PATIENCE) == 1


def test_pickled_clients_work_in_another_process(actor, learner, table):
    actor.insert(table, 0)
    actor.flush()
    learner.sample(table, 1)
    actor.insert(table, 1)
    script = """
        import pickle, sys
        actor, learner = pickle.loads(bytes.fromhex(sys.argv[1]))
        actor.insert(sys.argv[2], 2)
        actor.flush()
        print(*sorted(learner.sample(sys.argv[2], 3, replace=False).data))
    """
    assert run_python(script, pickle.dumps((actor, learner)).hex(), table) == "0 1 2\n"
    actor.insert(table, 3)
    actor.flush()
    assert learner.info(table).inserted == 4


@pytest.mark.table(kind="prioritized")
def test_threads_share_an_actor_and_a_learner(actor, learner, table):
    def work(thread):
        for value in range(100 * thread, 100 * thread + 100):
            actor.insert(table, (value, np.full(3, value)))
            if value % 10 == 0:
                actor.flush()
                batch = learner.sample(table, thread + 1)
                values, copies = batch.data
                assert_identical(copies, np.repeat(values[:, None], 3, axis=1))
                assert len(values) == thread + 1
                learner.update_priorities(table, batch.keys, np.ones(thread + 1))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    actor.flush()
    assert learner.info(table).inserted == 600
    assert set(learner.sample(table, 20_000).data[0]) == set(range(600))


@pytest.mark.layouts(3, "peers")
def test_of_racing_first_inserts_exactly_one_schema_wins(server, learner, table):
    start = threading.Barrier(6)

    def is_accepted(width):
        with Actor(server.addresses[width % 3]) as actor:
            actor.info(table)
            start.wait(PATIENCE)
            try:
                actor.insert_batch(table, np.zeros((3, width)))
            except InvalidInputError:
                return False
        return True

    with ThreadPoolExecutor(6) as threads:
        (winner,) = np.flatnonzero(list(threads.map(is_accepted, range(1, 7)))) + 1
    assert learner.info(table).size == 3
    assert learner.sample(table, 3, replace=False).data.shape == (3, winner)


@pytest.mark.layouts(1)
def test_a_closed_client_says_so(actor, learner, table):
    actor.insert(table, 1)
    writer = actor.writer(table)
    for client in (actor, learner, actor, learner):
        client.close()
    for call in (lambda: actor.insert(table, 2), lambda: learner.sample(table, 1)):
        with raises_naming(ReplayError, "closed"):
            call()
    with pytest.raises(ReplayError):
        writer.reset(0)
        writer.step(0, 1, 0.0, True, False)


@pytest.mark.slow
def test_inserts_block_while_a_shard_is_stalled_and_none_is_lost():
    item, most = np.random.default_rng(0).bytes(1_000_000), 1000
    enough = threading.Event()

    def insert_until_told(actor):
        for count in range(most):
            if enough.is_set():
                return count
            actor.insert("replay", np.frombuffer(item, np.uint8))
        return most

    with (
        Shards([Table("replay", capacity=4)], 1) as shards,
        Actor(shards.addresses) as actor,
        ThreadPoolExecutor() as threads,
    ):
        actor.insert("replay", np.frombuffer(item, np.uint8))
        actor.flush()
        shards.freeze(0)
        try:
            inserting = threads.submit(insert_until_told, actor)
            with pytest.raises(TimeoutError):
                inserting.result(2)
        finally:
            enough.set()
            shards.heal()
        count = inserting.result(PATIENCE)
        actor.flush()
        assert 0 < count < most / 2
        assert actor.info("replay").inserted == 1 + count


def seeded_run(shards, seed):
    """Return what a learner draws from each kind of table, and the keys apart."""
    drawn, keys = [], set()
    with (
        Server([Table(kind, kind, 90) for kind in KINDS], shards=shards, seed=seed) as server,
        Actor(server.address) as actor,
        Learner(server.address, seed=seed) as learner,
    ):
        for number in range(12):
            actor.insert_batch("uniform", 10 * number + np.arange(10))
            for kind in ("prioritized", "episodic"):
                writer = actor.writer(kind)
                writer.reset(100 * number)
                for step in range(1, 2 + number):
                    writer.step(0, 100 * number + step, 0.0, step > number, False, priority=step)
            actor.insert_episode("episodic", episode(number, 3))
            actor.flush()
            batches = [
                learner.sample("uniform", 8, replace=False),
                learner.sample("episodic", 8),
                learner.sample("prioritized", 8, view=Transitions()),
            ]
            errors = batches[-1].data["obs"] % 7
            learner.update_priorities("prioritized", batches[-1].keys, errors)
            drawn += [(batch.data, batch.probabilities, batch.weights) for batch in batches]
            keys.update(batches[0].keys)
    return drawn, keys


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.slow
def test_seeds_repeat_the_batches_but_never_the_keys(shards):
    (first, first_keys), (second, second_keys) = seeded_run(shards, 5), seeded_run(shards, 5)
    assert_identical(second, first)
    assert not first_keys & second_keys
    with pytest.raises(AssertionError):
        assert_identical(seeded_run(shards, 6)[0], first)


def test_importing_the_client_loads_only_its_own_few_libraries():
    script = """
        import sys
        import cramjam, grpc, google.protobuf.message, numpy
        before = {name.partition(".")[0] for name in sys.modules}
        import replay_client
        after = {name.partition(".")[0] for name in sys.modules}
        print(*(name for name in after - before - sys.stdlib_module_names if name[0] != "_"))
    """
    loaded = set(run_python(script).split()) - {"cython_runtime"}
    assert loaded == {"replay_client", "replay_common"}


@pytest.mark.layouts(1)
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's allocator")
def test_a_client_leaves_the_environment_and_the_allocator_alone(server, table):
    script = """
        import ctypes, os, sys
        from replay_client import Actor
        libc, environment = ctypes.CDLL(None), dict(os.environ)
        libc.mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [
            ("before", ctypes.c_int * 3), ("mappings", ctypes.c_int), ("after", ctypes.c_int * 6)
        ]})
        with Actor(sys.argv[1]) as actor:
            actor.insert(sys.argv[2], 0)
        mappings = libc.mallinfo().mappings
        libc.malloc(12_000_000)  # by default, a block this large gets a mapping of its own
        print(libc.mallinfo().mappings - mappings, environment == os.environ)
    """
    assert run_python(script, server.address, table) == "1 True\n"
