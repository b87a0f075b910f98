"""A queue hands each group to one worker at a time, until one says that it is done."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import (
    Actor,
    InvalidInputError,
    Learner,
    LeaseLostError,
    QueueEndedError,
    ReplayTimeoutError,
)
from tests.support import PATIENCE, assert_names, eventually, raises_naming

pytestmark = [pytest.mark.layouts(1), pytest.mark.table(kind="queue")]


@pytest.fixture
def actor(actor, table):
    yield actor
    with contextlib.suppress(InvalidInputError), Actor(actor._addresses) as other:
        other.end_input(table)  # or after a failure, closing would wait for room for ever


def fill(actor, table, count):
    actor.insert_batch(table, np.arange(count))
    actor.flush()


def stage(client, table):
    [only] = client.info(table).stages.values()
    return only


def in_background(function, *arguments, **options):
    return ThreadPoolExecutor(1).submit(function, *arguments, **options)


@pytest.mark.layouts(1, 3, "peers")
@pytest.mark.table(capacity=64)
@pytest.mark.parametrize("prefetch", [0, 3])
def test_unrolls_through_a_small_queue_come_once_and_in_order(table, actor, learner, prefetch):
    def produce():
        for number in range(2000):
            actor.insert(table, {"number": number, "obs": np.full((21, 4), number, np.float32)})
        actor.end_input(table)

    producer, seen = in_background(produce), []
    for lease in learner.leases(table, 32, prefetch=prefetch):
        with lease:
            assert (lease.data["obs"] == lease.data["number"][:, None, None]).all()
            seen += lease.data["number"].tolist()
    producer.result()
    info = learner.info(table)
    assert seen == list(range(2000))
    assert (info.finished, info.inserted, info.sampled) == (2000, 2000, 2000)
    assert (info.size, info.bytes, info.evicted, info.redelivered, info.ended) == (0, 0, 0, 0, True)


def test_several_workers_share_the_groups(server, table, actor):
    def work():
        seen = []
        with Learner(server.address) as worker:
            for lease in worker.leases(table, 7):
                with lease:
                    seen += lease.data.tolist()
        return seen

    workers = [in_background(work) for _ in range(3)]
    fill(actor, table, 500)
    actor.end_input(table)
    assert sorted(number for each in workers for number in each.result()) == list(range(500))


def test_an_insert_is_sent_without_a_flush(table, actor, learner):
    for number in range(3):
        actor.insert(table, number)
        with learner.take(table, timeout=PATIENCE) as lease:
            assert lease.data.tolist() == [number]


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param([0, 1, 2, 3, 4, 5], marks=pytest.mark.table(order="fifo")),
        pytest.param([5, 4, 3, 2, 1, 0], marks=pytest.mark.table(order="lifo")),
        pytest.param([3, 1, 4, 2, 5, 0], marks=pytest.mark.table(order="priority")),
    ],
)
def test_released_groups_go_back_to_their_places(table, actor, learner, expected):
    actor.insert_batch(table, np.arange(3), priorities=[-7, 2, -0.0])
    actor.insert(table, 3, priority=np.float32(9))
    actor.insert_group(table, np.array([4]), priority=2)
    actor.insert(table, 5)
    actor.flush()
    first, second = learner.take(table, 2), learner.take(table, 2)
    first.release()
    second.release()
    lease = learner.take(table, 6)
    assert lease.data.tolist() == expected
    assert lease.deliveries.tolist() == [2, 2, 2, 2, 1, 1]
    assert learner.info(table).redelivered == 4


def test_a_lease_is_released_by_an_exception_a_drop_and_a_close(server, table, actor, learner):
    fill(actor, table, 1)
    with pytest.raises(ZeroDivisionError), actor.take(table):
        raise ZeroDivisionError
    assert stage(learner, table).ready == 1

    assert actor.take(table).deliveries.tolist() == [2]
    gc.collect()
    eventually(lambda: stage(learner, table).ready == 1)

    with Actor(server.address) as other:
        lease = other.take(table)
    assert stage(learner, table).ready == 1
    lease.release()
    assert learner.take(table).deliveries.tolist() == [4]


def test_closing_an_iterator_releases_what_it_prefetched(table, actor, learner):
    fill(actor, table, 3)
    leases = learner.leases(table, prefetch=4)
    next(leases).ack()
    eventually(lambda: (now := stage(actor, table)).leased == 2 and now.takes == 1)
    leases.close()
    now = stage(actor, table)
    assert (now.ready, now.leased, now.takes) == (2, 0, 0)
    assert next(leases, None) is None


def test_an_iterator_goes_on_after_a_timeout(table, actor, learner):
    leases = learner.leases(table, 2, prefetch=1, timeout=0.05)
    for first in 0, 2:
        with raises_naming(ReplayTimeoutError, table, "0 groups are ready", "needs 2"):
            next(leases)
        actor.insert_batch(table, np.arange(first, first + 2))
        actor.flush()
        with eventually(lambda: next_or_none(leases)) as lease:
            assert lease.data.tolist() == [first, first + 1]


def next_or_none(leases):
    try:
        return next(leases)
    except ReplayTimeoutError:
        return None


def test_a_second_ack_is_refused(table, actor, learner):
    fill(actor, table, 2)
    with learner.take(table) as lease:
        lease.ack()
    with raises_naming(InvalidInputError, "acknowledged already"):
        lease.ack()
    lease.release()
    (lease := learner.take(table)).release()
    with raises_naming(LeaseLostError, "released"):
        lease.ack()
    info = learner.info(table)
    assert (info.finished, info.size) == (1, 1)


@pytest.mark.table(lease=1)
@pytest.mark.slow
def test_work_may_take_many_times_the_lease(table, actor, learner):
    fill(actor, table, 1)
    with actor.take(table), pytest.raises(ReplayTimeoutError):
        learner.take(table, timeout=4)
    assert learner.info(table).finished == 1


@pytest.mark.table(lease=0.2)
def test_a_lease_lapses_when_its_client_is_not_heard(table, actor, learner):
    fill(actor, table, 2)
    silent, wake = threading.Event(), threading.Event()
    lease = actor.take(table, 2)
    actor._session.worker.post(lambda: (silent.set(), wake.wait()))  # which sends the renewals
    silent.wait()
    again = learner.take(table, 2, timeout=PATIENCE)
    wake.set()
    assert (again.keys.tolist(), again.deliveries.tolist()) == (lease.keys.tolist(), [2, 2])
    with lease, raises_naming(LeaseLostError, table, "lease=0.2"):
        lease.ack()
    assert learner.info(table).finished == 0


@pytest.mark.table(lease=2)
@pytest.mark.slow
def test_prefetched_leases_that_have_lapsed_are_skipped(table, actor, learner):
    fill(actor, table, 4)
    leases, wake = actor.leases(table, prefetch=2), threading.Event()
    first = next(leases)
    eventually(lambda: stage(learner, table).leased == 3)
    actor._session.worker.post(wake.wait)
    eventually(lambda: stage(learner, table).ready == 4)
    learner.take(table, 3).ack()
    wake.set()
    assert (first.data.tolist(), next(leases).data.tolist()) == ([0], [3])


def test_waiting_takes_are_served_in_turn(table, actor, learner):
    takes = []
    for groups in 3, 1, 2:
        takes.append(in_background(learner.take, table, groups))
        eventually(lambda: stage(actor, table).takes == len(takes))
    actor.insert(table, 0)
    actor.flush()
    with raises_naming(ReplayTimeoutError, "behind another take", "needs 3"):
        actor.take(table, timeout=0)
    assert_names(actor.info(table).waiting[0], "3 workers", table, "1 group is ready")
    actor.insert_batch(table, np.arange(1, 6))
    assert [each.result().data.tolist() for each in takes] == [[0, 1, 2], [3], [4, 5]]


def test_at_least_lets_a_take_return_with_fewer(table, actor, learner):
    fill(actor, table, 3)
    with raises_naming(ReplayTimeoutError, "3 groups are ready", "needs 4"):
        learner.take(table, 8, at_least=4, timeout=0)
    assert learner.take(table, 8, at_least=2, timeout=0).data.tolist() == [0, 1, 2]


def test_groups_below_min_version_are_dropped_wherever_they_stand(table, actor, learner):
    for number, version in enumerate([5, 1, 4, 7, 2]):
        actor.insert_group(table, np.full(2, number), version=version)
    actor.flush()
    assert learner.take(table, min_version=-2).versions.tolist() == [5]
    lease, info = learner.take(table, 2, min_version=4), learner.info(table)
    assert (lease.data.tolist(), lease.versions.tolist()) == ([0, 0, 2, 2], [5, 4])
    assert (info.dropped, info.finished, info.size) == (2, 0, 6)


@pytest.mark.parametrize(
    "full",
    [
        pytest.param("capacity of 4", marks=pytest.mark.table(capacity=4)),
        pytest.param("of 4500 bytes", marks=pytest.mark.table(max_bytes=4500)),
    ],
)
def test_inserts_wait_for_room_and_nothing_is_evicted(table, actor, learner, full):
    for number in range(3):
        actor.insert_group(table, np.full((2, 100), number))
    eventually(lambda: learner.info(table).waiting)
    with raises_naming(ReplayTimeoutError, "unconfirmed", "full, with 4 rows", full):
        actor.flush(timeout=0)
    held = learner.take(table)
    assert learner.info(table).size == 4
    with learner.take(table) as lease:
        assert lease.data[:, 0].tolist() == [1, 1]
    actor.flush()
    assert learner.take(table).data[:, 0].tolist() == [2, 2]
    assert held.data[:, 0].tolist() == [0, 0]


@pytest.mark.table(capacity=4)
def test_an_actor_runs_only_a_little_ahead_of_a_full_queue(table, actor, learner):
    returned = []

    def produce():
        for number in range(100):
            actor.insert(table, number)
            returned.append(number)
        actor.end_input(table)

    producer, most_ahead = in_background(produce), 0
    for taken, lease in enumerate(learner.leases(table), 1):
        most_ahead = max(most_ahead, len(returned) - taken)
        lease.ack()
    producer.result()
    assert most_ahead <= 4 + 16


@pytest.mark.table(capacity=200)
def test_nor_does_one_that_last_heard_of_an_empty_queue(server, table, actor, learner):
    fill(actor, table, 1)
    eventually(lambda: not actor._queue(table)._is_busy)
    with Actor(server.address) as other:
        fill(other, table, 199)
    returned = []
    producer = in_background(lambda: [returned.append(actor.insert(table, n)) for n in range(100)])
    eventually(lambda: learner.info(table).waiting and len(returned) >= 16)
    assert learner.info(table).size + len(returned) <= 200 + 17
    learner.take(table, 200).ack()
    producer.result()


@pytest.mark.table(max_bytes=100_000)
def test_a_group_fits_if_it_does_once_compressed(table, actor, learner):
    frames = np.zeros((1, 200_000), np.uint8)
    actor.insert(table, frames[0])
    actor.insert_group(table, frames, version=np.array(3))
    with raises_naming(InvalidInputError, "never fit"):
        actor.insert(table, np.random.default_rng(0).integers(256, size=200_000, dtype=np.uint8))
    assert learner.take(table, 2).versions.tolist() == [0, 3]


def test_a_refused_insert_does_not_look_like_the_end_of_a_take(server, table, actor, learner):
    fill(actor, table, 1)
    learner.end_input(table)
    actor.insert(table, 1)
    eventually(lambda: actor._session._errors)
    with raises_naming(InvalidInputError, "end_input") as caught:
        actor.take(table)
    assert not isinstance(caught.value, QueueEndedError)
    actor.take(table).ack()


@pytest.mark.table(capacity=5, max_bytes=10_000)
def test_what_can_never_fit_or_be_filled_is_refused(table, actor, learner):
    with raises_naming(InvalidInputError, "6 rows", "never fit", "capacity is 5"):
        actor.insert_group(table, {"text": ["a"] * 6})
    with raises_naming(InvalidInputError, "never fit", "max_bytes is 10000"):
        actor.insert(table, {"other": "a" * 10_000})
    with raises_naming(InvalidInputError, "at least one row"):
        actor.insert_group(table, np.zeros(0))
    with raises_naming(InvalidInputError, "never be filled", "capacity=5"):
        learner.take(table, 6)
    for _ in range(3):  # and no refused value has fixed the schema
        actor.insert_group(table, np.zeros(2))
    with raises_naming(InvalidInputError, "never be filled", "full with 2"):
        learner.take(table, 3)
    learner.take(table, 2).ack()


def test_after_the_end_a_take_gets_what_is_left(server, table, actor, learner):
    actor.insert_batch(table, np.arange(5))
    actor.end_input(table)
    with raises_naming(InvalidInputError, table, "end_input"):
        actor.insert(table, 5)
    with (
        Actor(server.address) as late,
        raises_naming(QueueEndedError, "1 of the rows", "end_input"),
    ):
        late.insert(table, 6)
        late.flush()
    learner.take(table, 3).ack()
    held = learner.take(table, 3)
    assert held.data.tolist() == [3, 4]
    with raises_naming(ReplayTimeoutError, "groups leased (2)", "may yet come back"):
        actor.take(table, timeout=0)
    waiting = in_background(actor.take, table, 3)
    held.release()
    waiting.result().ack()
    with raises_naming(QueueEndedError, table):
        learner.take(table)
    assert list(learner.leases(table)) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda actor, learner, table: learner.sample(table, 1),
        lambda actor, learner, table: learner.batches(table, 1),
        lambda actor, learner, table: learner.last(table),
        lambda actor, learner, table: learner.update_priorities(table, np.arange(1), [1.0]),
        lambda actor, learner, table: actor.writer(table),
        lambda actor, learner, table: actor.insert_episode(table, {}),
    ],
)
def test_a_queue_refuses_the_calls_of_other_tables(table, actor, learner, call):
    with raises_naming(InvalidInputError, table, "is a queue", "take", "insert_group"):
        call(actor, learner, table)


@pytest.mark.table(kind="uniform")
def test_other_tables_refuse_the_calls_of_a_queue(table, actor, learner):
    for call in learner.take, actor.leases, actor.end_input, lambda t: actor.insert_group(t, [1]):
        with raises_naming(InvalidInputError, table, "not a queue", "sample"):
            call(table)
    assert learner.info(table).stages == {}


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({"groups": 0}, ["groups"]),
        ({"groups": 2, "at_least": 3}, ["at_least=3"]),
        ({"stage": "train"}, ["no stage 'train'"]),
        ({"min_version": 1.5}, ["min_version"]),
        ({"fields": ["rewrad"]}, ["rewrad", "reward"]),
        ({"timeout": -1}, ["timeout"]),
    ],
)
def test_a_bad_take_leases_nothing(table, actor, learner, options, facts):
    actor.insert(table, {"reward": 1.0})
    actor.flush()
    with raises_naming(InvalidInputError, *facts):
        learner.take(table, **options)
    assert learner.take(table).deliveries.tolist() == [1]
