"""Capacity, counters, and waiting for data."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import Actor, Episodes, ReplayError, ReplayTimeoutError, Transitions
from tests.support import KINDS, PATIENCE, draw, episode, eventually, raises_naming

both_methods = pytest.mark.parametrize("method", ["sample", "batches"])
COUNTERS = ["size", "capacity", "bytes", "episodes", "inserted", "sampled", "evicted"]


def shard_sizes(client, table):
    return [shard.size for shard in client.info(table).shards]


def first_batch(learner, method, table, batch_size, **options):
    result = getattr(learner, method)(table, batch_size, **options)
    return result if method == "sample" else next(result)


@pytest.mark.layouts(1, 3, "peers")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.table(capacity=30)
def test_info_counts_steps(server, actor, learner, table, kind):
    empty = learner.info(table)
    assert (empty.size, empty.capacity, empty.episodes, empty.inserted) == (0, 30, 0, 0)
    for number in range(9):
        actor.insert_episode(table, episode(10 * number, 5))
    actor.flush()
    learner.sample(table, 7, view=Transitions())
    learner.sample(table, 2, view=Episodes())
    learner.last(table)
    info = actor.info(table)
    assert (info.size, info.episodes, info.inserted, info.evicted) == (30, 6, 45, 15)
    assert (info.sampled, info.stale_updates) == (7 + 2 * 5, 0)
    assert info.bytes >= 30 * (8 + 8 + 4)
    assert len(info.shards) == len(server.addresses)
    for counter in COUNTERS:
        assert sum(getattr(shard, counter) for shard in info.shards) == getattr(info, counter)


@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
@pytest.mark.table(capacity=12)
def test_the_oldest_items_are_evicted(actor, learner, table, kind):
    for value in range(40):
        actor.insert(table, value)
    actor.flush()
    assert set(learner.sample(table, 1000).data) == set(range(28, 40))
    assert learner.info(table).evicted == 28


@pytest.mark.layouts(1)
@pytest.mark.table(capacity=12)
def test_a_batch_larger_than_the_table_leaves_its_end(actor, learner, table):
    actor.insert_batch(table, np.arange(100))
    actor.flush()
    assert set(learner.sample(table, 12, replace=False).data) == set(range(88, 100))
    info = learner.info(table)
    assert (info.inserted, info.evicted) == (100, 88)


@pytest.mark.layouts(3)
@pytest.mark.table(capacity=10)
def test_a_capacity_that_the_shards_do_not_divide_is_kept_exactly(actor, table):
    actor.insert_batch(table, np.arange(100))
    actor.flush()
    assert actor.info(table).capacity == 10
    assert sorted(shard_sizes(actor, table)) == [3, 3, 4]


@pytest.mark.layouts(3, "peers")
def test_items_are_dealt_evenly_by_count(actor, table):
    for count in (1, 1, 5, 2, 100, 1, 1000, 1):
        if count == 1:
            actor.insert(table, 0)
        else:
            actor.insert_batch(table, np.arange(count))
        actor.flush()
        assert np.ptp(shard_sizes(actor, table)) <= 1
    assert actor.info(table).size == 1111


@pytest.mark.layouts(3)
@pytest.mark.slow
def test_different_actors_start_at_different_shards(server, learner, table):
    for value in range(40):
        with Actor(server.address) as actor:
            actor.insert(table, value)
    assert min(shard_sizes(learner, table)) > 0


def test_items_arrive_without_a_flush(actor, learner, table):
    actor.insert(table, 1)
    eventually(lambda: learner.info(table).size == 1)


def test_an_empty_batch_inserts_nothing(actor, table):
    actor.insert(table, 1)
    actor.insert_batch(table, np.arange(0))
    actor.flush()
    assert actor.info(table).inserted == 1


@both_methods
@pytest.mark.parametrize("size", [1, 2, 257])
def test_a_batch_has_exactly_the_size_asked_for(actor, learner, table, method, size):
    actor.insert_batch(table, np.arange(5))
    actor.flush()
    assert {len(batch.data) for batch in draw(learner, method, table, size, 10)} == {size}


@pytest.mark.layouts(1, 3, "peers")
def test_last_is_the_newest_item_on_any_shard(actor, learner, table):
    for value in range(7):
        actor.insert(table, {"value": value})
        actor.flush()
        assert learner.last(table) == {"value": value}


@pytest.mark.layouts(1, 3, "peers")
@both_methods
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.table(min_size=1000)
def test_min_size_counts_steps_over_all_shards(actor, learner, table, kind, method):
    actor.insert_episode(table, episode(0, 120))
    actor.flush()
    with raises_naming(ReplayTimeoutError, table, 120, 1000):
        first_batch(learner, method, table, 4, timeout=0.2)
    actor.insert_episode(table, episode(0, 879))
    actor.flush()
    with raises_naming(ReplayTimeoutError, 999, 1000):
        first_batch(learner, method, table, 4, timeout=0.2)
    assert learner.info(table).sampled == 0
    actor.insert_episode(table, episode(0, 1))
    actor.flush()
    assert len(first_batch(learner, method, table, 4, timeout=PATIENCE).keys) == 4


@both_methods
def test_a_draw_without_replacement_needs_enough_items(actor, learner, table, method):
    actor.insert_batch(table, np.arange(7))
    actor.flush()
    with raises_naming(ReplayTimeoutError, 7, 8):
        first_batch(learner, method, table, 8, replace=False, timeout=0.2)
    actor.insert(table, 7)
    batch = first_batch(learner, method, table, 8, replace=False, timeout=PATIENCE)
    assert sorted(batch.data) == list(range(8))


@pytest.mark.table(capacity=12)
def test_a_wait_that_can_never_end_names_the_capacity(actor, learner, table):
    actor.insert_batch(table, np.arange(12))
    actor.flush()
    with raises_naming(ReplayError, 12, 13):
        learner.sample(table, 13, replace=False, timeout=0.2)


def test_an_empty_table_times_out(learner, table):
    with raises_naming(ReplayTimeoutError, table, 0):
        learner.sample(table, 4, timeout=0.1)
    with raises_naming(ReplayTimeoutError, table):
        learner.last(table, timeout=0.1)


def test_a_timeout_of_zero_still_draws_what_is_there(actor, learner, table):
    with pytest.raises(ReplayTimeoutError):
        learner.sample(table, 4, timeout=0)
    actor.insert(table, 5)
    actor.flush()
    assert learner.sample(table, 4, timeout=0).data.tolist() == [5] * 4


WAITING_CALLS = {
    "sample": lambda learner, table: learner.sample(table, 1, timeout=PATIENCE).data[0],
    "batches": lambda learner, table: next(learner.batches(table, 1, timeout=PATIENCE)).data[0],
    "last": lambda learner, table: learner.last(table, timeout=PATIENCE),
}


@pytest.mark.parametrize("call", WAITING_CALLS)
def test_a_waiting_call_wakes_and_holds_up_no_other(actor, learner, table, call):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(WAITING_CALLS[call], learner, table)
        with pytest.raises(ReplayTimeoutError):
            learner.sample(table, 1, timeout=0.2)
        assert learner.info(table).size == 0
        assert not waiting.done()
        actor.insert(table, 42)
        assert waiting.result(PATIENCE) == 42


@pytest.mark.parametrize("prefetch", [1, 2, 4, 16])
def test_a_stream_is_never_more_than_prefetch_ahead(actor, learner, table, prefetch):
    actor.insert_batch(table, np.arange(30))
    actor.flush()
    stream = learner.batches(table, 10, prefetch=prefetch)
    ahead = []
    for taken in range(1, 41):
        next(stream)
        # Each `info` is a round trip to every shard, which gives an eager stream time to run on.
        ahead += [actor.info(table).sampled / 10 - taken for _ in range(2)]
    assert max(ahead) <= prefetch
    assert prefetch == 1 or max(ahead) > 0
