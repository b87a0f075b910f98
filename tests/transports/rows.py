"""Large items that don't compress, each of which can be told from its number."""

from pathlib import Path

import numpy as np

ROWS = np.random.default_rng(0).integers(256, size=(32, 40_000), dtype=np.uint8)


def fill(actor, table):
    actor.insert_batch(table, {"number": np.arange(len(ROWS)), "row": ROWS})
    actor.flush()


def is_whole(batch):
    return (batch.data["row"] == ROWS[batch.data["number"]]).all()


def buffers_of(pid="self"):
    """How many of the shards' buffers this process has mapped."""
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:replay-batch")
