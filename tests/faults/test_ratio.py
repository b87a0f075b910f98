"""`samples_per_insert` makes the faster side wait, and never both."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import Episodes, ReplayTimeoutError, Sequences
from tests.faults.ratio import RATIO, keep_pace
from tests.support import PATIENCE, assert_names, eventually, raises_naming, write_episode

pytestmark = [pytest.mark.layouts(1, 2, 4), pytest.mark.table(**RATIO)]
each_method = pytest.mark.parametrize("method", ["sample", "batches"])


@each_method
@pytest.mark.layouts(1, 2, 4, slow=[4])
@pytest.mark.table(kind="prioritized", alpha=1)
def test_it_holds_when_one_shard_gets_all_the_draws(table, actor, learner, method):
    def write():
        for item in range(320):
            actor.insert(table, item, priority=1e9 if item == 0 else 0.0)

    keep_pace(actor, learner, table, write, 320, method)


@each_method
@pytest.mark.layouts(1, 2, 4, slow=[4])
@pytest.mark.parametrize(
    ("kind", "view"), [("prioritized", Sequences(10, pad=False)), ("episodic", Episodes())]
)
def test_it_holds_for_sequences_and_episodes(table, actor, learner, method, kind, view):
    def write():
        writer = actor.writer(table)
        for first in range(0, 320, 10):
            write_episode(writer, first, 10, priority=1e9 if first == 0 else 0.0)

    keep_pace(actor, learner, table, write, 320, method, batch_size=4, view=view)


@pytest.mark.table(samples_per_insert=128, tolerance=1)
def test_one_thread_can_alternate_under_a_tight_tolerance(table, actor, learner):
    actor.insert(table, 0)  # min_size
    for item in range(20):
        actor.insert(table, item)
        actor.insert(table, item)
        learner.sample(table, 256, timeout=PATIENCE)
    learner.sample(table, 256, timeout=PATIENCE)
    actor.flush()
    with raises_naming(ReplayTimeoutError, "needs 2 more inserts"):
        learner.sample(table, 256, timeout=0.2)


@pytest.mark.table(tolerance=1)
def test_inserts_pass_the_tolerance_while_a_draw_lacks_data(table, actor, learner):
    write_episode(actor.writer(table), 0, 40)
    batch = learner.sample(table, 1, view=Sequences(40, pad=False), timeout=PATIENCE)
    assert batch.data["obs"].tolist() == [list(range(41))]


@pytest.mark.layouts(1, 4)
@pytest.mark.table(min_size=10)
def test_info_tells_who_waits_and_why(table, actor, learner):
    def waiting(text):
        return eventually(lambda: [line for line in learner.info(table).waiting if text in line])

    assert learner.info(table).waiting == ()
    with ThreadPoolExecutor() as pool:
        draw = pool.submit(learner.sample, table, 1000, timeout=PATIENCE)
        assert_names(waiting("1 learner is waiting")[0], "has 0 steps, needs 10")
        actor.insert_batch(table, np.arange(10))
        draw.result()
        draw = pool.submit(learner.sample, table, 1, timeout=PATIENCE)
        assert_names(waiting("more inserts")[0], "learner", 234)
        actor.insert_batch(table, np.arange(1000))
        draw.result()
    assert_names(waiting("1 actor is waiting")[0], "until learners draw", "samples_per_insert=4")
    with raises_naming(ReplayTimeoutError, "unconfirmed", "until learners draw"):
        actor.flush(timeout=0.1)
    learner.sample(table, 3000, timeout=PATIENCE)
    actor.flush(PATIENCE)
    eventually(lambda: learner.info(table).waiting == ())


@pytest.mark.layouts(1)
@pytest.mark.table(samples_per_insert=1, tolerance=1, capacity=10, compression="none")
def test_writing_to_a_table_that_takes_no_more_blocks(table, actor, learner):
    item, taken = np.zeros(1 << 17, np.uint8), []

    def write():
        for number in range(200):
            actor.insert(table, item)
            taken.append(number)

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        eventually(lambda: learner.info(table).waiting and len(taken) > 60)
        with pytest.raises(TimeoutError):
            writing.result(timeout=0.3)
        assert len(taken) < 70, "it holds 8 MiB, which is 64 of these"
        while learner.info(table).sampled < 200:
            learner.sample(table, 20, timeout=PATIENCE)
        writing.result(PATIENCE)
    actor.flush(PATIENCE)
    assert learner.info(table).inserted == 200
