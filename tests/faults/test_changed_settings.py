"""A restart with other settings: no wait lasts for what happened under the old ones."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replay_client import Actor, InvalidInputError, Learner, ReplayTimeoutError
from replay_server import Server, Table
from tests.support import PATIENCE, free_port, raises_naming, run_released
from tests.support.shards import Shards

STEPS = 500


def table(ratio):
    return Table("t", samples_per_insert=ratio, tolerance=100 if ratio else None)


def run(address, steps, ratio):
    """Inserts steps, and draws as many as the ratio asks for them."""
    with Actor(address) as actor, Learner(address) as learner, ThreadPoolExecutor() as pool:
        writing = pool.submit(actor.insert_batch, "t", np.arange(steps))
        for _ in range(10):
            learner.sample("t", steps * ratio // 10, timeout=PATIENCE)
        writing.result(PATIENCE)
        actor.flush(PATIENCE)


def assert_ratio_holds(address, ratio):
    run(address, STEPS // 2, ratio)
    with Learner(address) as learner, raises_naming(ReplayTimeoutError, "more inserts"):
        for _ in range(4):
            learner.sample("t", 100, timeout=0.3)


@pytest.mark.parametrize(
    ("shards", "old", "new"), [(1, 8, 4), (1, 8, 16), (1, None, 8), (2, 8, 4)], ids=str
)
@pytest.mark.slow
def test_a_new_ratio_counts_from_the_change(tmp_path, shards, old, new):
    with Server([table(old)], shards=shards, data_dir=tmp_path) as server:
        run(server.address, STEPS, old or 1)
    for _ in range(2):  # and the change is remembered
        with Server([table(new)], shards=shards, data_dir=tmp_path) as server:
            assert_ratio_holds(server.address, new)


@pytest.mark.slow
def test_so_it_does_for_data_of_the_release_which_stored_no_ratio(tmp_path):
    script = """
        import sys
        from replay_client import Actor, Learner
        from replay_server import Server, Table
        table = Table("t", samples_per_insert=8, tolerance=100)
        with Server([table], data_dir=sys.argv[1]) as server:
            with Actor(server.address) as actor, Learner(server.address) as learner:
                for _ in range(50):
                    actor.insert_batch("t", list(range(10)))
                    learner.sample("t", 80)
    """
    run_released(script, tmp_path)
    with Server([table(4)], data_dir=tmp_path) as server:
        assert_ratio_holds(server.address, 4)


@pytest.mark.slow
def test_so_it_does_when_shards_without_a_disk_restart_in_turn():
    with Shards([table(8)], 2) as shards:
        run(shards.addresses, STEPS, 8)
        shards.set_tables([table(4)])
        for index in range(2):
            shards.restart(index)
            shards.meet()
        assert_ratio_holds(shards.addresses, 4)


def test_running_clients_find_a_new_table():
    port = free_port()
    with Actor(f"127.0.0.1:{port}") as actor, Learner(f"127.0.0.1:{port}") as learner:
        with Server([Table("old")], port=port):
            assert actor.info("old").size == learner.info("old").size == 0
        with Server([Table("old"), Table("new")], port=port):
            actor.insert("new", 7)
            assert learner.tables() == ["old", "new"]
            actor.flush()
            assert learner.sample("new", 1).data.tolist() == [7]
            with raises_naming(InvalidInputError, "no table 'newer'", "'new'"):
                learner.info("newer")
