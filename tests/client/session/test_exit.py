"""What a client does when its process ends, or when nothing refers to it any more."""

import numpy as np
import pytest

from tests.support import run_python

pytestmark = pytest.mark.layouts(2)

# The exit begins right after these: Python 3.12.0 to 3.12.2 start no thread from then on.
LAST_WORDS = {
    "one insert": ("actor.insert(table, 0)", 1),
    "many inserts": ("[actor.insert(table, value) for value in range(1000)]", 1000),
    "an open episode": ("w = actor.writer(table); w.reset(0); w.step(0, 1, 0, False, False)", 1),
}


@pytest.mark.parametrize(("code", "steps"), LAST_WORDS.values(), ids=LAST_WORDS)
def test_an_exit_without_close_stores_the_steps(server, learner, table, code, steps):
    script = f"""
        import os, sys
        from replay_client import Actor
        os.dup2(1, 2)
        actor, table = Actor(sys.argv[1]), sys.argv[2]
        {code}
    """
    assert run_python(script, server.address, table) == ""
    assert learner.info(table).size == steps


@pytest.mark.table(kind="queue", lease=1e6)
def test_an_exit_without_close_releases_leases_and_stores_the_groups(server, learner, table):
    script = """
        import os, sys
        from replay_client import Actor
        os.dup2(1, 2)
        actor, table = Actor(sys.argv[1]), sys.argv[2]
        actor.insert(table, 0)
        lease = actor.take(table)
        for value in range(1, 1000):
            actor.insert(table, value)
    """
    assert run_python(script, server.address, table) == ""
    assert learner.take(table, 1000, timeout=0).data.tolist() == list(range(1000))


@pytest.mark.table(kind="prioritized", alpha=1.0, epsilon=0.0)
@pytest.mark.parametrize("ending", ["pass", "del learner; os._exit(0)"], ids=["exit", "dropped"])
def test_a_learner_that_is_not_closed_sends_its_updates(server, actor, learner, table, ending):
    actor.insert_batch(table, np.arange(1000))
    actor.flush()
    script = f"""
        import os, sys
        from replay_client import Learner
        learner = Learner(sys.argv[1])
        batch = learner.sample(sys.argv[2], 1)
        print(batch.data[0], flush=True)
        learner.update_priorities(sys.argv[2], batch.keys, [1e15])
        {ending}
    """
    favourite = int(run_python(script, server.address, table))
    assert set(learner.sample(table, 10).data) == {favourite}


@pytest.mark.table(kind="episodic")
def test_actors_that_a_pools_tasks_drop_store_their_steps(server, learner, table):
    """The pool ends its workers by SIGTERM, so they run nothing at exit."""
    script = """
        import multiprocessing, sys
        from replay_client import Actor

        def collect(number):
            writer = Actor(sys.argv[1]).writer(sys.argv[2])
            writer.reset(0)
            for step in range(100):
                writer.step(0, step, 0, False, False)

        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(collect, range(8))
    """
    run_python(script, server.address, table)
    assert learner.info(table).size == 800


@pytest.mark.table(kind="episodic")
def test_a_dropped_writer_is_closed(actor, table):
    for _ in range(300):
        writer = actor.writer(table)
        writer.reset(0)
        for step in range(3):
            writer.step(0, step, 0, False, False)
    del writer
    actor.flush()
    info = actor.info(table)
    assert (info.episodes, info.size) == (300, 900)
