"""One shard, and a network that fails between it and its clients."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import (
    Actor,
    Learner,
    ReplayError,
    ReplayTimeoutError,
    Transitions,
    UnavailableError,
)
from replay_client.session import deadline
from replay_common.steps import TERMINATED, TRUNCATED
from replay_server import Server, Table
from tests.support import PATIENCE, assert_names, eventually, raises_naming, start_python
from tests.support.shards import Run, Shards, play, stored_items, stored_runs

NAMES = "lost cut killed frozen flooded empty quiet silent unwritten".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def running():
    tables = [Table(name) for name in NAMES]
    tables += [Table("updated", "prioritized", alpha=1, epsilon=0), Table("whole", "episodic")]
    with Shards(tables, 1) as shards:
        yield shards


@pytest.fixture
def shards(running):
    running.heal()
    return running


@pytest.fixture
def observer(shards):
    with Learner(shards.addresses) as learner:
        yield learner


def test_an_insert_whose_reply_is_lost_is_stored_once(shards, observer):
    with Actor(shards.proxied, transport="grpc") as actor:
        actor.insert("lost", 0)
        actor.flush()
        shards.proxies[0].drop_replies()
        actor.insert_batch("lost", np.arange(1, 50))
        eventually(lambda: observer.info("lost").size == 50)
        with raises_naming(ReplayTimeoutError, 49, "unconfirmed"):
            actor.flush(timeout=0)
        shards.heal()
        actor.insert("lost", 50)
    assert stored_items(shards.addresses, "lost") == list(range(51))


def test_an_update_that_a_cut_swallows_is_sent_again(shards):
    with Actor(shards.addresses) as actor:
        actor.insert_batch("updated", np.arange(2))
    with Learner(shards.proxied, seed=0, transport="grpc") as learner:
        batch = learner.sample("updated", 64)
        shards.proxies[0].stall()
        learner.update_priorities("updated", batch.keys, 1 + 2 * batch.data)
        with pytest.raises(ReplayTimeoutError):
            learner.flush(timeout=0.1)
        shards.proxies[0].cut()
        shards.heal()
        batch = learner.sample("updated", 64)
    np.testing.assert_allclose(batch.probabilities, (1 + 2 * batch.data) / 4)


@pytest.mark.parametrize("table", ["cut", "whole"])
def test_an_episode_goes_on_over_a_cut_stream(shards, table):
    with Actor(shards.proxied, transport="grpc") as actor:
        writer = actor.writer(table)
        writer.reset(0)
        for first in (0, 3):
            play(writer, first, first + 3)
            actor.flush()
            shards.proxies[0].cut()
        play(writer, 6, 9, terminated=True)
    assert stored_runs(shards.addresses, table) == [Run(0, 0, list(range(10)), TERMINATED)]


@pytest.mark.slow
def test_a_killed_actors_episode_is_truncated_not_terminated(shards, observer):
    code = """
        import sys
        from replay_client import Actor

        actor = Actor(sys.argv[1])
        writer = actor.writer("killed")
        writer.reset(0)
        writer.step(0, 1, 1.0, False, False)
        actor.flush()
        print(flush=True)
        input()
    """
    with start_python(code, shards.addresses[0]) as process:
        process.stdout.readline()
        process.kill()
    data = observer.sample("killed", 1, view=Transitions(3, gamma=0.5), timeout=PATIENCE).data
    assert (data["terminated"], data["truncated"], data["discount"]) == (False, True, 0.5)


@pytest.mark.slow
def test_a_frozen_shard_is_unavailable_and_loses_nothing(shards):
    with Actor(shards.addresses, connect_timeout=1) as actor, ThreadPoolExecutor() as pool:
        actor.insert("frozen", 0)
        actor.flush()
        learner = Learner(shards.addresses, connect_timeout=1)
        learner.sample("frozen", 1)
        flooder = Actor(shards.addresses, connect_timeout=1)
        flooder.insert("flooded", noise := np.random.default_rng(0).random(1 << 17))
        flooder.flush()
        shards.freeze(0)

        def flood():  # so that pings queue behind data
            for _ in range(100):
                flooder.insert("flooded", noise)

        calls = [pool.submit(learner.sample, "frozen", 1), pool.submit(flood)]
        actor.insert_batch("frozen", np.arange(1, 38))
        with raises_naming(UnavailableError, shards.addresses[0], 37, "unconfirmed"):
            actor.flush()
        assert [type(call.exception(PATIENCE)) for call in calls] == [UnavailableError] * 2
        shards.heal()
        for client in (actor, flooder, learner):
            eventually(lambda: succeeds(client.info, "frozen"))  # noqa: B023
        flooder.close()
        learner.close()
    assert stored_items(shards.addresses, "frozen") == list(range(38))


def succeeds(call, *args):
    try:
        call(*args)
    except UnavailableError:
        return False
    return True


@pytest.mark.parametrize("method", ["sample", "batches"])
def test_a_wait_logs_its_reason_again_and_again(observer, method, monkeypatch, caplog):
    monkeypatch.setattr(deadline, "LOG_EVERY", 0.05)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lambda: next(getattr(observer, method)("unwritten", 1)))
        try:
            eventually(lambda: sum("has 0 steps, needs 1" in m for m in caplog.messages) >= 2)
        finally:
            observer.close()
        assert isinstance(waiting.exception(PATIENCE), ReplayError)


def test_a_second_server_says_that_the_port_is_taken(shards):
    port = int(shards.addresses[0].rpartition(":")[2])
    with raises_naming(ReplayError, port, "taken"):
        Server([Table("replay")], port=port)


def test_a_client_ignores_http_proxy(shards, monkeypatch):
    shards.proxies[0].stall()
    for variable in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(variable, f"http://{shards.proxied[0]}")
    for variable in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(variable, raising=False)
    with Learner(shards.addresses, connect_timeout=5) as learner:
        assert learner.info("unwritten").size == 0


@pytest.mark.slow
def test_keepalives_leave_a_long_wait_alone_and_it_logs_after_30_s(shards, caplog):
    # The shortest connect_timeout pings most often.
    with Learner(shards.addresses, connect_timeout=1) as learner, ThreadPoolExecutor() as pool:
        waiting = pool.submit(learner.sample, "empty", 1, timeout=100)
        eventually(lambda: caplog.records)
        time.sleep(10)  # past the server's own ping timeout too
        with Actor(shards.addresses) as actor:
            actor.insert("empty", 7)
        assert waiting.result(PATIENCE).data == [7]
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert_names(record.getMessage(), "waiting for 30 s", "has 0 steps, needs 1")


@pytest.mark.slow
def test_keepalives_clear_away_silent_clients(shards, observer):
    with (
        Actor(shards.proxied, connect_timeout=PATIENCE, transport="grpc") as actor,
        ThreadPoolExecutor() as pool,
    ):
        writer = actor.writer("silent")
        writer.reset(0)
        play(writer, 0, 2)
        actor.flush()
        with Learner(shards.proxied, transport="grpc") as learner:
            pool.submit(learner.sample, "quiet", 1)
            eventually(lambda: observer.info("quiet").waiting)
            shards.proxies[0].stall()
            eventually(lambda: not observer.info("quiet").waiting)
        observer.sample("silent", 1, view=Transitions(3), timeout=PATIENCE)
        shards.heal()
        play(writer, 2, 4, terminated=True)
    assert stored_runs(shards.addresses, "silent") == [
        Run(0, 0, [0, 1, 2], TRUNCATED),
        Run(0, 2, [2, 3, 4], TERMINATED),
    ]
