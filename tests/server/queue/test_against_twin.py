"""A queue does as its twin does, through snapshots, restarts and crashes."""

import asyncio
import collections
import shutil

import pytest

from replay_server.core.queue import group, line, queue, takes
from replay_server.shard.lapses import Lapses
from replay_server.storage.queue import restore
from tests.server.queue.play import Play
from tests.server.queue.rows import queue_table
from tests.server.storage.inline import serve_queue
from tests.support import SEED

SETTINGS = {
    "fifo": {"max_started": 9},
    "lifo": {"order": "lifo", "max_bytes": 15_000},
    "priority": {"order": "priority", "max_started": 20},
    "one stage": {"order": "priority", "stages": ["only"], "capacity": 8},
}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Lines have many buckets, and leases take several records of a snapshot."""
    monkeypatch.setattr(line, "_BUCKET", 2)
    monkeypatch.setattr(group, "_PAGE_GROUPS", 4)
    monkeypatch.setattr("os.fsync", lambda file: None)


async def played(settings, folder, seed, requests=40):
    table = queue_table(**settings)
    play = Play(table, seed)
    for life in range(6):
        async with serve_queue(table, folder / str(life), clock=play.clock) as served:
            await play.connect(served)
            for number in range(requests):
                await play.act()
                if number == requests // 2 and life % 3:
                    await served.changes._compactor.take_snapshot()
                if number == requests // 3 and life == 4:
                    await play.end_input()
            await play.hang_up()
            if life % 2:  # as a crash leaves them
                shutil.copytree(folder / str(life), folder / str(life + 1))
        if not life % 2:
            shutil.copytree(folder / str(life), folder / str(life + 1))
    return play


@pytest.mark.parametrize(("name", "seed"), [("fifo", 0), *((name, None) for name in SETTINGS)])
def test_a_queue_does_as_its_twin(tmp_path, name, seed):
    """The fixed seed is the one that the wrong queues below fail with."""
    seed = f"{SEED} {name}" if seed is None else seed
    assert asyncio.run(played(SETTINGS[name], tmp_path, seed)).twin.history


@pytest.mark.slow
def test_longer_plays_reach_every_kind_of_answer(tmp_path):
    seen = collections.Counter()
    for name, settings in SETTINGS.items():
        play = asyncio.run(played(settings, tmp_path / name, name, 250))
        seen += play.seen + play.twin.counters
    assert seen.keys() >= {
        *("lapse", "lost ack", "resent while waiting", "finished", "dropped", "redelivered"),
        *("LeaseLostError", "QueueEndedError", "InvalidInputError"),
    }


WRONG = {
    "a release is no delivery": (queue, "redelivered", lambda groups: groups),
    "one too many starts": (takes, "_may_start", lambda queue, take: 10 - queue.started),
    "at_least is ignored": (takes, "_needed", lambda queue, take: 1),
    "a frozen shard lapses leases": (Lapses, "_advance", lambda self: self._clock()),
    "a restart forgets senders": (
        restore,
        "_LOADERS",
        restore._LOADERS | {restore.Code.QUEUE_SENDERS: lambda queue, buffers: None},
    ),
    "old versions stay": (line.Line, "has_below", lambda self, version: False),
}


@pytest.mark.parametrize("fault", WRONG)
def test_the_twin_shows_up_a_queue_that_is_slightly_wrong(monkeypatch, tmp_path, fault):
    monkeypatch.setattr(*WRONG[fault])
    with pytest.raises((AssertionError, queue.LeaseLostError)):
        asyncio.run(played(SETTINGS["fifo"], tmp_path, 0))
