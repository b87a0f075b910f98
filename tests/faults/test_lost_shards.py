"""Four shards, one of which is down."""

import contextlib
import itertools
import time

import numpy as np
import pytest

from replay_client import Actor, Learner, ReplayTimeoutError, UnavailableError
from replay_common.steps import TERMINATED, TRUNCATED
from replay_server import Table
from tests.faults.ratio import RATIO, keep_pace
from tests.support import PATIENCE, assert_frequencies, eventually, free_ports, raises_naming
from tests.support.proxy import Proxy
from tests.support.shards import Run, Shards, is_up, play, stored_items, stored_runs

pytestmark = pytest.mark.slow
SHARDS = range(4)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    tables = [
        Table("drawn", "prioritized", alpha=1, epsilon=0, min_size=12),
        Table("whole", "episodic"),
        Table("long", "episodic", samples_per_insert=1, tolerance=10),
        Table("held", samples_per_insert=1, tolerance=600),
        *(Table(name) for name in ("items", "steps", "slow")),
        *(Table(f"paced{index}", "prioritized", **RATIO) for index in SHARDS),
    ]
    with Shards(tables, len(SHARDS), tmp_path_factory.mktemp("data")) as shards:
        yield shards


@pytest.fixture
def shards(running):
    running.heal()
    return running


def lose(shards, index, client, table):
    shards.kill(index)
    eventually(lambda: not is_up(client, table, index))


def test_learners_draw_from_the_others_and_the_shard_rejoins(shards, caplog):
    items = np.arange(1, 13)  # each is its own priority; together they just meet min_size
    with Actor(shards.addresses) as actor:
        actor.insert_batch("drawn", items, items)
    with Learner(shards.addresses, seed=0) as learner:
        stream = learner.batches("drawn", 2000, prefetch=2, timeout=PATIENCE)
        first = next(stream)
        left = np.unique(first.data[first.keys % 4 != 1])
        assert len(left) == 9
        shards.kill(1)
        batches = [learner.sample("drawn", 2000, timeout=PATIENCE)]
        batches += itertools.islice(stream, 4, 6)
        for batch in batches:
            np.testing.assert_allclose(batch.probabilities, batch.data / left.sum())
            assert_frequencies(batch.data, np.bincount(left, left))
        assert [shard.up for shard in learner.info("drawn").shards] == [True, False, True, True]

        shards.start(1)
        for draw in (stream.__next__, lambda: learner.sample("drawn", 2000)):
            eventually(lambda: len(set(draw().data)) == 12)  # noqa: B023
        batch = learner.sample("drawn", 2000)
        np.testing.assert_allclose(batch.probabilities, batch.data / items.sum())
    [warning] = caplog.messages
    assert f"shard 1 at {shards.addresses[1]} is down" in warning


def test_actors_write_to_the_others_even_if_they_first_connect_meanwhile(shards, caplog):
    with Actor(shards.addresses) as early, Actor(shards.addresses[3]) as late:
        early.insert_batch("items", np.arange(4))
        early.flush()
        lose(shards, 0, early, "items")
        for actor, first in ((early, 4), (late, 34)):
            actor.insert_batch("items", np.arange(first, first + 30))
            actor.flush()
        assert [shard.size for shard in late.info("items").shards] == [0, 21, 21, 21]
        assert len(caplog.messages) == 2

        shards.start(0)
        numbers = itertools.count(64)

        def reaches_shard_0(actor):
            before = observer.info("items").shards[0].size
            actor.insert("items", next(numbers))
            actor.flush()
            return observer.info("items").shards[0].size > before

        with Learner(shards.addresses) as observer:
            eventually(lambda: reaches_shard_0(early))
            eventually(lambda: reaches_shard_0(late))
    assert stored_items(shards.addresses, "items") == list(range(next(numbers)))


def test_open_episodes_move_after_two_seconds_except_in_episodic_tables(shards):
    with Actor(shards.addresses) as mover, Actor(shards.addresses) as stayer:
        moving, staying = mover.writer("steps"), stayer.writer("whole")
        for actor, writer in ((mover, moving), (stayer, staying)):
            writer.reset(0)
            play(writer, 0, 3)
            actor.flush()
        [(home, *_)] = stored_runs(shards.addresses, "steps")
        lose(shards, home, mover, "steps")
        time.sleep(2.1)
        for writer in (moving, staying):
            play(writer, 3, 6, terminated=True)
        mover.flush(timeout=10)  # the lost shard holds none of its unconfirmed steps
        with raises_naming(ReplayTimeoutError, "3 steps are unconfirmed"):
            stayer.flush(timeout=0.1)
        shards.start(home)
        eventually(lambda: stored_runs(shards.addresses, "steps")[0].ending)
    before, after = stored_runs(shards.addresses, "steps")
    assert before == Run(home, 0, [0, 1, 2, 3], TRUNCATED)
    assert after == Run(after.shard, 3, [3, 4, 5, 6], TERMINATED)
    assert after.shard != home
    assert stored_runs(shards.addresses, "whole") == [Run(home, 0, list(range(7)), TERMINATED)]


@pytest.mark.parametrize("victim", SHARDS)
def test_the_ratio_goes_on_whichever_shard_is_down(shards, victim):
    table = f"paced{victim}"
    with Actor(shards.addresses) as actor, Learner(shards.addresses, seed=0) as learner:
        actor.insert_batch(table, np.arange(4))
        actor.flush()
        lose(shards, victim, actor, table)

        def write():
            for item in range(400):
                actor.insert(table, item, priority=1e9 if item == 0 else 0.0)

        method = ("sample", "batches")[victim % 2]
        keep_pace(actor, learner, table, write, 400, method)


def test_steps_stuck_on_a_lost_shard_do_not_hold_an_actor_under_a_ratio(shards):
    with (
        Actor(shards.proxied, connect_timeout=5, transport="grpc") as actor,
        Learner(shards.addresses) as learner,
    ):
        actor.insert_batch("held", np.arange(4))
        actor.flush()
        stream = learner.batches("held", 100, timeout=10)
        shards.proxies[2].stall()
        actor.insert_batch("held", np.arange(4, 2804))  # a quarter is more than the tolerance
        shards.kill(2)
        shards.proxies[2].heal()
        for first in range(2804, 3104, 100):
            list(itertools.islice(stream, 8))
            actor.insert_batch("held", np.arange(first, first + 100))
        shards.start(2)
        list(itertools.islice(stream, 4))
    assert stored_items(shards.addresses, "held") == list(range(3104))


def test_an_episode_that_waits_for_its_lost_shard_does_not_hold_the_actor(shards):
    with Actor(shards.addresses, connect_timeout=5) as actor:
        writer = actor.writer("long")
        writer.reset(0)
        play(writer, 0, 1)
        actor.flush()
        lose(shards, 0, actor, "long")  # the first actor starts at the first shard
        play(writer, 1, 400, terminated=True)
        with raises_naming(ReplayTimeoutError, "399 steps are unconfirmed"):
            actor.flush(timeout=0.1)
        shards.start(0)
    assert stored_runs(shards.addresses, "long") == [Run(0, 0, list(range(401)), TERMINATED)]


def test_a_shard_that_missed_one_calls_deadline_rejoins_the_draws(shards):
    with Actor(shards.addresses) as actor:
        actor.insert_batch("slow", np.arange(4))
    with Learner(shards.proxied, connect_timeout=1, seed=0, transport="grpc") as learner:
        eventually(lambda: len(set(learner.sample("slow", 200).data)) == 4)
        shards.proxies[3].stall()
        assert not is_up(learner, "slow", 3)  # sooner than a ping would break the connection
        shards.heal()
        eventually(lambda: len(set(learner.sample("slow", 200).data)) == 4)


def test_ports_that_are_not_published_are_named(shards):
    first, *missing = free_ports(4)
    proxy = Proxy(first, int(shards.addresses[0].rpartition(":")[2]))
    with contextlib.closing(proxy), raises_naming(UnavailableError, *missing):
        Learner(proxy.address, connect_timeout=0.5).tables()
