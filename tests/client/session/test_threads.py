"""One client, shared between threads."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import Actor, ReplayError
from tests.support import PATIENCE, run_python, write_episode

pytestmark = pytest.mark.layouts(1)


@pytest.mark.parametrize("way", ["insert", "insert_batch", "writer"])
def test_a_call_that_races_close_is_stored_or_raises(server, table, learner, way):
    actor, busy = Actor(server.address), threading.Event()

    def write():
        writer, taken = actor.writer(table), 0
        if way == "writer":
            writer.reset(0)
        call = {
            "insert": lambda: actor.insert(table, 0),
            "insert_batch": lambda: actor.insert_batch(table, np.zeros(1)),
            "writer": lambda: writer.step(0, 0, 0, False, False),
        }[way]
        with pytest.raises(ReplayError, match=r"closed|no episode is open"):
            while True:
                call()
                taken += 1
                if taken == 100:
                    busy.set()
        return taken

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        assert busy.wait(PATIENCE)
        actor.close()
        assert writing.result() == learner.info(table).inserted


@pytest.mark.slow
def test_threads_may_race_an_actors_first_insert(server, table, learner):
    item, together = [0] * 300, threading.Barrier(8)

    def insert(actor):
        together.wait()
        actor.insert(table, item)

    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            with Actor(server.address) as actor:
                list(pool.map(insert, [actor] * 8))
    assert learner.info(table).inserted == 80


@pytest.mark.table(kind="prioritized")
def test_a_dropped_writer_with_a_priority_lag_is_let_go(table, actor):
    writer = actor.writer(table, priority_lag=2)
    write_episode(writer, 0, 5, priority=1.0)
    actor.flush()
    dropped = weakref.ref(writer)
    del writer
    gc.collect()
    assert dropped() is None


def test_a_closed_client_leaves_no_call_for_the_collector(server, table):
    """One that is collected at exit may wait for ever, for a lock held by a stopped thread."""
    script = """
        import gc, sys, grpc
        from replay_client import Actor, Learner
        gc.disable()
        with Actor(sys.argv[1]) as actor, Learner(sys.argv[1]) as learner:
            actor.insert(sys.argv[2], 1)
            learner.sample(sys.argv[2], 1)
            learner.publish(1)
            actor.weights()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        print(sum(isinstance(each, grpc.Call) for each in gc.garbage))
    """
    assert run_python(script, server.address, table) == "0\n"
