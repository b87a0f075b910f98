"""What a table's parts save: records, each a code and some buffers. docs/storage.md lists them."""

import enum
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from replay_common.arrays import Array


class Code(enum.IntEnum):
    SCHEMA = 1
    END = 2
    # In journals.
    BEGIN = 10
    EARLIER_SYNCED = 11
    KEYS = 12
    INSERT = 13
    DISMISS = 14
    UPDATE = 15
    COUNTERS = 16
    LEDGER = 17
    TRUNCATE = 18
    WRITE_BACK = 19  # in snapshots too
    # In blocks.
    ROWS = 20
    # In a disk table's journals; the last two in its snapshots too.
    FILED_INSERT = 21
    SEGMENTS = 22
    MOVED = 23
    # In snapshots.
    STATE = 30
    SENDERS = 31
    AWAITED = 32
    OPEN_EPISODES = 33
    MASSES = 34
    DELETED = 35
    # In the files of these names.
    WEIGHTS = 40
    SYNCED = 50
    CATALOGUE = 51
    # In a queue's journals.
    STAGE_SCHEMA = 60
    ENQUEUE = 61
    LEASE = 62
    ACK = 63
    RELEASE = 64
    DROP = 65
    END_INPUT = 66
    CLEAR_QUEUE = 67
    DELETE_GROUPS = 68
    # In a queue's snapshots.
    GROUPS = 70
    QUEUE_SENDERS = 71
    # In journals: what an admin did.
    CLEAR = 80
    DELETE = 81
    SELECTION = 82


Buffers = list[Any]  # bytes or arrays to write; memoryviews once read
Encoded = tuple[Code, Buffers]
# Gives the present positions of stored ones, or -1. They differ only after a salvage.
Relocate = Callable[[Array], Array]
Loaders = dict[Code, Callable[[Buffers, Relocate], None]]

NUMBER = struct.Struct("<Q")


def encode_tuples(tuples: Iterable[tuple[int, ...]]) -> Array:
    return np.array(list(tuples), "<u8")


def decode_tuples(buffer: memoryview, width: int) -> list[Any]:
    return list(map(tuple, np.frombuffer(buffer, "<u8").reshape(-1, width).tolist()))
