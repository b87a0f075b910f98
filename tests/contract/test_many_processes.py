"""32 actor processes and 2 learner processes at once, with every item accounted for."""

import contextlib

import numpy as np
import pytest

from replay_client import Episodes, Learner
from replay_server import Server, Table
from tests.support import PATIENCE, start_python

ACTORS, EPISODES, STEPS = 32, 20, 25
TOTAL = ACTORS * EPISODES * STEPS

ACTOR = f"""
    import sys
    import numpy as np
    from replay_client import Actor

    with Actor(sys.argv[1], connect_timeout={PATIENCE}) as actor:
        writer = actor.writer("episodes")
        print("ready", flush=True)
        input()
        for ids in np.arange({TOTAL}).reshape({ACTORS}, {EPISODES}, {STEPS})[int(sys.argv[2])]:
            actor.insert_batch("items", (ids, -ids))
            writer.reset(ids[0])
            for id_ in ids:
                actor.insert("ranked", (id_, -id_))
                writer.step(-id_, id_ + 1, 0.0, id_ == ids[-1], False)
"""

LEARNER = f"""
    import sys
    import numpy as np
    from replay_client import Learner

    with Learner(sys.argv[1], connect_timeout={PATIENCE}) as learner:
        print("ready", flush=True)
        input()
        for rounds, batch in enumerate(learner.batches("ranked", 64), start=1):
            assert (batch.data[0] == -batch.data[1]).all()
            learner.update_priorities("ranked", batch.keys, np.ones(64))
            ids, negated = learner.sample("items", 16, replace=False).data
            assert len(set(ids)) == 16 and (ids == -negated).all()
            obs = learner.sample("episodes", 2).data["obs"]
            assert (obs == obs[:, :1] + np.arange({STEPS} + 1)).all()
            if learner.info("ranked").inserted >= {TOTAL}:
                break
    print(rounds)
"""


def run_together(address):
    """Run the actors and learners to their end, and return how many rounds the learners made."""
    with contextlib.ExitStack() as stack:
        processes = []
        for index, script in enumerate([ACTOR] * ACTORS + [LEARNER] * 2):
            processes.append(stack.enter_context(start_python(script, address, index)))
            stack.callback(processes[-1].kill)
        assert {process.stdout.readline() for process in processes} == {"ready\n"}
        for process in processes:
            print(file=process.stdin, flush=True)
        assert {process.wait(PATIENCE) for process in processes} == {0}
        return sum(int(process.stdout.read()) for process in processes[ACTORS:])


@pytest.mark.slow
def test_every_item_is_stored_once():
    tables = [Table("items"), Table("ranked", "prioritized"), Table("episodes", "episodic")]
    with Server(tables, shards=3, seed=0) as server, Learner(server.address, seed=0) as learner:
        rounds = run_together(server.address)
        for table in tables:
            info = learner.info(table.name)
            assert (info.size, info.inserted, info.stale_updates) == (TOTAL, TOTAL, 0)
        assert learner.info("items").sampled == 16 * rounds

        everything = np.arange(TOTAL)
        ids, _ = learner.sample("items", TOTAL, replace=False).data
        np.testing.assert_array_equal(np.sort(ids), everything)
        ids, _ = learner.sample("ranked", 30 * TOTAL).data
        np.testing.assert_array_equal(np.unique(ids), everything)
        view = Episodes(packed=True)
        steps = learner.sample("episodes", ACTORS * EPISODES, view=view, replace=False).data
        np.testing.assert_array_equal(np.sort(steps["obs"]), everything)
