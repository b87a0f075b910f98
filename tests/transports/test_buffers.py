"""A batch in shared memory stays whole and private, and nothing is left behind."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from replay_client import Actor, Learner
from replay_server import Table
from tests.support import PATIENCE, eventually, run_python, start_python
from tests.support.shards import Shards
from tests.transports.rows import buffers_of, fill, is_whole

DRAWING = """
import sys
from replay_client import Learner
held = []
for batch in Learner(sys.argv[1]).batches("t", 64):
    held = [*held[-3:], batch]
    print(flush=True)
"""

FORKING = """
import os, sys
from replay_client import Learner
from tests.transports.rows import is_whole
learner = Learner(sys.argv[1])
batch, kept, (done, finish) = learner.sample("t", 64), learner.sample("t", 64), os.pipe()
learner.sample("t", 64)  # whose buffer is free at the fork
if not (child := os.fork()):
    os.read(done, 1)
    was_whole = is_whole(batch) and is_whole(kept)
    kept.data["row"][:] = 0
    os._exit(0 if was_whole else 1)
batch.data["row"][:] = 0
del batch
for _ in range(5):
    assert is_whole(batch := learner.sample("t", 64))
    batch.data["row"][:] = 0
os.write(finish, b"!")
assert os.waitpid(child, 0)[1] == 0
assert is_whole(kept)
"""


@pytest.fixture(autouse=True)
def _local(monkeypatch):
    monkeypatch.setenv("REPLAY_TRANSPORT", "auto")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Shards([Table("t")], 1, tmp_path_factory.mktemp("data")) as shards:
        with Actor(shards.addresses) as actor:
            fill(actor, "t")
        yield shards


@pytest.fixture
def shards(running):
    running.heal()
    eventually(lambda: not buffers_of(running.pid(0)))
    return running


def test_batches_that_are_held_are_never_written_again(shards):
    with Learner(shards.addresses) as learner:
        held = [learner.sample("t", 8) for _ in range(100)]  # more than a shard lends
        assert 0 < buffers_of(shards.pid(0)) < len(held)
        for spoiled in held[::2]:
            spoiled.data["row"][:] = 0
        del held[::2], spoiled
        assert all(is_whole(learner.sample("t", 8)) for _ in range(100))
    shards.kill(0)
    assert all(map(is_whole, held))
    del held
    eventually(lambda: not buffers_of())


def test_buffers_are_used_again(shards):
    with Learner(shards.addresses) as learner:
        for _ in range(30):
            assert is_whole(learner.sample("t", 64))
        assert 0 < buffers_of(shards.pid(0)) <= 4


@pytest.mark.slow
def test_an_idle_learner_gives_its_buffers_up(shards):
    with Learner(shards.addresses) as learner:
        assert is_whole(learner.sample("t", 128))
        eventually(lambda: not buffers_of(shards.pid(0)) and not buffers_of())


@pytest.mark.slow
def test_no_batch_is_torn_when_a_shard_is_killed_in_a_draw(shards):
    def draw():
        for batch in learner.batches("t", 256, timeout=PATIENCE):
            held.append(batch)
            del held[:-4]
            assert all(map(is_whole, held))
            counts.append(1)
            if stopping:
                return

    held, counts, stopping = [], [], []
    with Learner(shards.addresses) as learner, ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(draw)
        try:
            for _ in range(3):
                counts.clear()
                eventually(lambda: len(counts) > 8 or drawing.done())
                shards.restart(0)
        finally:
            stopping.append(True)
        drawing.result()
        assert is_whole(learner.sample("t", 256))
        assert learner.info("t").shards[0].transport == "local"
    held.clear()
    eventually(lambda: not buffers_of())


def test_a_learner_that_is_killed_in_a_draw_leaves_nothing(shards):
    shard = psutil.Process(shards.pid(0))
    before = shard.num_fds()
    with start_python(DRAWING, shards.addresses[0]) as learner:
        for _ in range(6):
            learner.stdout.readline()
        assert buffers_of(shard.pid)
        os.kill(learner.pid, signal.SIGKILL)
    eventually(lambda: not buffers_of(shard.pid) and shard.num_fds() <= before)


def test_after_a_fork_each_process_has_its_batches_to_itself(shards):
    run_python(FORKING, shards.addresses[0])


def test_a_batch_that_is_held_takes_no_descriptor(shards):
    with Learner(shards.addresses) as learner:
        learner.sample("t", 8)
        before = psutil.Process().num_fds()
        held = [learner.sample("t", 8) for _ in range(40)]
        assert buffers_of() >= len(held)
        assert psutil.Process().num_fds() < before + len(held) // 2
