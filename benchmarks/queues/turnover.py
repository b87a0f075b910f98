"""A shard's memory and disk while groups pass through its queue."""

import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from benchmarks.meter import Meter, Span
from benchmarks.queues.cargo import check_bytes, check_order
from benchmarks.tapes import Array
from replay_client import Actor
from replay_server import Server, Table

BATCH = 1_000
GROUP_BYTES = 400  # so that a million fill the journal several times over


def turn_over(groups: int, hold_one: bool) -> tuple[Span, dict[str, Array]]:
    """Returns the work's cost, with its checks, and the bytes in use after each batch."""
    random, memory, disk = np.random.default_rng(0), [], []
    with ExitStack() as stack:
        data_dir = stack.enter_context(tempfile.TemporaryDirectory())
        table = Table("work", kind="queue", capacity=2 * BATCH)
        server = stack.enter_context(Server([table], data_dir=data_dir))
        actor, meter = stack.enter_context(Actor(server.address)), Meter()
        if hold_one:
            actor.insert("work", {"payload": np.zeros(GROUP_BYTES, np.uint8)})
            # Its ack, at the end, raises if the lease was lost on the way.
            stack.enter_context(actor.take("work"))
        for _ in range(groups // BATCH):
            batch = {"payload": random.integers(256, size=(BATCH, GROUP_BYTES), dtype=np.uint8)}
            actor.insert_batch("work", batch)
            with actor.take("work", BATCH) as lease:
                check_bytes(lease.data, batch)
            memory.append(meter.resident_bytes())
            disk.append(_disk_bytes(data_dir))
        span = meter.read(len(disk) * BATCH)
        check_order(actor.info("work").size, int(hold_one))
    return span, {"Memory": np.array(memory), "Disk": np.array(disk)}


def _disk_bytes(data_dir: str) -> int:
    total = 0
    for folder, _, names in os.walk(data_dir):
        for name in names:
            with suppress(FileNotFoundError):  # a snapshot has just replaced it
                total += Path(folder, name).stat().st_size
    return total
