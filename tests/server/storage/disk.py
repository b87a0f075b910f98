"""Items that show any mix-up, and a look at a disk table's files."""

import contextlib

import numpy as np

from replay_client.reading import read_pages

WIDTH = 8000
_NOISE = np.random.default_rng(0).integers(0, 256, WIDTH, np.uint8).view(np.uint64)


def noise(numbers):
    """No two rows are alike, and none compresses."""
    return (_NOISE ^ np.asarray(numbers, np.uint64)[..., None]).view(np.uint8)


def write(actor, start, stop, table="t"):
    for first in range(start, stop, 50):
        numbers = np.arange(first, min(first + 50, stop))
        actor.insert_batch(table, {"number": numbers, "data": noise(numbers)})
        actor.flush()


def check_draw(learner, table="t", count=200):
    data = learner.sample(table, count).data
    assert (data["data"] == noise(data["number"])).all()
    return data["number"]


def held(client, table="t"):
    """The numbers of all items, once their data has been checked."""
    numbers = []
    for shard in client.info(table).shards:
        for page in read_pages(client, table, shard.index):
            own, data = sorted(page.columns(), key=np.ndim)
            assert (data == noise(own)).all()
            numbers += own.tolist()
    return sorted(numbers)


def segments(data_dir):
    return sorted(data_dir.glob("shard-*/table-*/segment-*"))


def file_bytes(data_dir):
    size = 0
    for path in data_dir.glob("shard-*/table-*/*"):
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size
