"""Clients that live through the death of every shard."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from replay_client import Actor, Learner, ReplayTimeoutError, UnavailableError
from replay_common.steps import TERMINATED
from replay_server import Server, Table
from tests.support import PATIENCE, eventually, free_ports, raises_naming, write_episode
from tests.support.command import serving
from tests.support.shards import Run, Shards, play, stored_items, stored_runs

pytestmark = pytest.mark.slow
TABLES = [Table("items"), Table("steps"), Table("whole", "episodic")]


def open_episodes(actor):
    writers = [actor.writer("steps"), actor.writer("whole")]
    for writer in writers:
        writer.reset(0)
        play(writer, 0, 3)
    return writers


def test_with_a_data_dir_episodes_go_on_and_resent_items_are_stored_once(tmp_path):
    with Shards(TABLES, 1, tmp_path) as shards, Actor(shards.proxied, transport="grpc") as actor:
        writers = open_episodes(actor)
        actor.insert("items", 0)
        actor.flush()
        shards.proxies[0].drop_replies()
        actor.insert_batch("items", np.arange(1, 10))
        eventually(lambda: len(stored_items(shards.addresses, "items")) == 10)
        shards.kill(0)
        actor.insert_batch("items", np.arange(10, 20))
        for writer in writers:
            play(writer, 3, 6, terminated=True)
        shards.heal()
        actor.flush()
        assert stored_items(shards.addresses, "items") == list(range(20))
        for table in ("steps", "whole"):
            assert stored_runs(shards.addresses, table) == [Run(0, 0, list(range(7)), TERMINATED)]


def test_without_a_data_dir_clients_go_on_and_nothing_is_spliced():
    with (
        Shards(TABLES, 1) as shards,
        Actor(shards.addresses) as actor,
        Learner(shards.addresses) as learner,
        ThreadPoolExecutor() as pool,
    ):
        writers = open_episodes(actor)
        actor.insert("items", 0)
        actor.flush()
        old = learner.sample("items", 1)
        shards.kill(0)
        waiting = pool.submit(learner.sample, "items", 1, timeout=PATIENCE)
        actor.insert("items", 1)
        for writer in writers:
            play(writer, 3, 6, terminated=True)
            write_episode(writer, 10, 2)
        shards.start(0)
        actor.flush()
        assert waiting.result().data == [1]
        assert waiting.result().keys != old.keys
        later = Run(0, 0, [10, 11, 12], TERMINATED)
        assert stored_runs(shards.addresses, "steps") == [
            Run(0, 3, [3, 4, 5, 6], TERMINATED),
            later,
        ]
        assert stored_runs(shards.addresses, "whole") == [later]
        assert learner.info("whole").dropped == 3


def test_a_ratio_comes_back_with_its_counters_priorities_and_data(tmp_path):
    table = Table("t", "prioritized", alpha=1, epsilon=0, samples_per_insert=10, tolerance=100)
    with Shards([table], 2, tmp_path) as shards, Learner(shards.addresses, seed=0) as learner:
        with Actor(shards.addresses) as actor:
            actor.insert_batch("t", np.arange(1, 5))
        batch = learner.sample("t", 120)
        learner.update_priorities("t", batch.keys, batch.data)
        learner.flush()
        keys = dict(zip(batch.data.tolist(), batch.keys.tolist(), strict=True))
        shards.restart(0, 1)
        eventually(lambda: all(shard.up for shard in learner.info("t").shards))
        info = learner.info("t")
        assert (info.size, info.inserted, info.sampled) == (4, 4, 120)
        with Learner(shards.addresses, seed=0) as fresh:
            batch = fresh.sample("t", 50)
        np.testing.assert_allclose(batch.probabilities, batch.data / 10)
        assert batch.keys.tolist() == [keys[item] for item in batch.data.tolist()]
        with raises_naming(ReplayTimeoutError, "needs 4 more inserts"):  # 3 x 10 - 170 = -140
            learner.sample("t", 1, timeout=0.5)


def test_a_dead_cluster_is_unavailable_until_it_is_back():
    with (
        Shards(TABLES, 2) as shards,
        Actor(shards.addresses, connect_timeout=0.5) as actor,
        Learner(shards.addresses, connect_timeout=0.5) as learner,
    ):
        actor.insert_batch("items", np.arange(2))
        actor.flush()
        watched, idle = (learner.batches("items", 1, prefetch=1) for _ in range(2))
        next(watched), next(idle)
        eventually(lambda: learner.info("items").sampled == 4)
        shards.kill(0, 1)
        with pytest.raises(UnavailableError):
            actor.info("items")
        next(watched), next(idle)  # both now draw ahead, in vain

        actor.insert_batch("items", np.arange(100, 1334))
        start = time.monotonic()
        with raises_naming(UnavailableError, "1234 steps are unconfirmed"):
            actor.flush()
        assert time.monotonic() - start >= 0.5
        with raises_naming(UnavailableError, *shards.addresses):
            next(watched)

        shards.start(0, 1)
        eventually(lambda: is_whole(actor) and is_whole(learner))
        eventually(lambda: len(stored_items(shards.addresses, "items")) == 1234)
        assert next(watched).data >= 100
        assert next(idle).data >= 100, "an outage that nobody waited through raises nothing"


def is_whole(client):
    with contextlib.suppress(UnavailableError):
        return all(shard.up for shard in client.info("items").shards)


def shard_processes(parent):
    """The ids of a process's children that are shards."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if b"replay_server.process.main\0%d\0" % parent in path.read_bytes():
                found.add(int(path.parent.name))
    return found


def survives_a_kill(address, victim):
    with Actor(address) as actor:
        actor.insert_batch("items", np.arange(10))
        actor.flush()
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{victim}").exists())
        actor.insert_batch("items", np.arange(10, 20))
        eventually(lambda: is_whole(actor))
    assert stored_items(address, "items") == list(range(20))


def test_a_server_restarts_a_dead_shard(tmp_path, caplog):
    others = shard_processes(os.getpid())
    with Server(TABLES, shards=2, data_dir=tmp_path) as server:
        survives_a_kill(server.address, max(shard_processes(os.getpid()) - others))
    assert "ended with status -9; restarting it" in caplog.text
    assert shard_processes(os.getpid()) == others


def test_serve_restarts_a_dead_shard(tmp_path):
    flags = ["--shards", 2, "--port", free_ports(2)[0], "--data-dir", tmp_path]
    with serving("--table", "items:uniform:100", *flags) as server:
        survives_a_kill(server.address, min(shard_processes(server.process.pid)))


def test_a_ratio_goes_on_after_a_shard_comes_back_empty():
    table = Table("items", min_size=100, samples_per_insert=4, tolerance=64)
    with (
        Shards([table], 2) as shards,
        Actor(shards.addresses) as actor,
        Learner(shards.addresses) as learner,
        ThreadPoolExecutor() as pool,
    ):

        def write():
            for item in range(1000):
                actor.insert("items", item)
            actor.flush(PATIENCE)

        writing = pool.submit(write)
        for _ in range(20):
            learner.sample("items", 40, timeout=PATIENCE)
        shards.restart(0)

        def drawn_until_written():
            with contextlib.suppress(ReplayTimeoutError):
                learner.sample("items", 40, timeout=0.1)
            return writing.done()

        eventually(drawn_until_written)
        writing.result()
        assert learner.info("items").sampled > 2000
