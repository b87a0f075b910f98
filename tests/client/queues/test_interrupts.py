"""Wherever Ctrl-C lands, no group is lost, doubled or left leased."""

import numpy as np
import pytest

from tests.support import SEED, run_python

pytestmark = [pytest.mark.layouts(1), pytest.mark.table(kind="queue", stages=["a", "b"], lease=1e6)]

INTERRUPTED_WORK = """
    import gc, itertools, random, signal, sys
    import numpy as np
    from replay_client import Actor, ReplayTimeoutError
    address, table, wanted, seed = sys.argv[1:]
    rng, numbers, inserted, acked = random.Random(seed), itertools.count(), [], []
    sys.unraisablehook = lambda _: None  # an interrupt can land in a finalizer

    def work(lease):
        with lease:
            lease.ack({"twice": 2 * lease.data["number"]})
            acked.extend(lease.data["number"].tolist())

    def step():
        if rng.random() < 0.5:
            actor.insert(table, {"number": (number := next(numbers))})
        else:
            actor.insert_group(table, {"number": [number := next(numbers)]})
        inserted.append(number)
        if rng.random() < 0.5:
            work(actor.take(table, 2, stage="a", timeout=0))
        else:
            work(next(actor.leases(table, 2, stage="a", prefetch=1, timeout=0)))

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    actor, fired = Actor(address), 0
    actor.insert(table, {"number": -1})
    while fired < int(wanted):
        try:
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, 1e-2 / 300 ** rng.random())
                step()
            except ReplayTimeoutError:
                pass
            finally:
                armed = False
        except KeyboardInterrupt:
            armed, fired = False, fired + 1
    gc.collect()
    actor.end_input(table)
    for lease in actor.leases(table, 100, stage="a"):  # which a stray lease would keep waiting
        work(lease)
    actor.close()
    print(*inserted, "/", *acked)
"""


@pytest.mark.parametrize("signals", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_signals_at_random_moments_strand_no_group(server, table, learner, signals):
    printed = run_python(INTERRUPTED_WORK, server.address, table, signals, SEED)
    inserted, acked = (list(map(int, part.split())) for part in printed.split("/"))
    data = learner.take(table, 30_000, stage="b").data
    assert len(set(acked)) == len(acked)
    assert len(np.unique(data["number"])) == len(data["number"]) == learner.info(table).inserted
    assert set(inserted) <= set(data["number"].tolist())
    assert (data["twice"] == 2 * data["number"]).all()
