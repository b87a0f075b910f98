"""Rows with a field of each type. A row is its fields' names, each with a seed for its value."""

import functools

import numpy as np

from replay_client.queues.acks import in_columns
from replay_server import Table
from replay_server.config import spec_of
from replay_server.core.queue.group import joined

STAGES = ["generate", "score", "train"]
_VALUES = {
    "id": np.int64,
    "frame": lambda seed: np.full(4096, seed % 251, np.uint8),  # large enough to be compressed
    "text": lambda seed: "é" * (seed % 3) + str(seed),
    "tokens": lambda seed: np.arange(seed % 4, dtype=np.int32) + np.int32(seed),
    "reward": lambda seed: np.float32(seed / 2),
}
FIRST_FIELDS, LATER_FIELDS = ("id", "frame", "text", "tokens"), tuple(_VALUES)


def queue_table(**settings):
    usual = {"capacity": 60, "max_bytes": 1 << 20, "stages": STAGES, "lease": 2.5}
    return Table("t", "queue", ragged=["tokens"], **usual | settings)


_SPEC = spec_of(queue_table(), 1)


def row(names, seed):
    return tuple((name, seed) for name in sorted(names))


def data_of(rows):
    data = {name: [_VALUES[name](dict(each)[name]) for each in rows] for name, _ in rows[0]}
    return {name: v if name in ("text", "tokens") else np.array(v) for name, v in data.items()}


def columns_of(groups):
    """From each group's rows."""
    rows, sizes = [each for group in groups for each in group], np.array(list(map(len, groups)))
    return in_columns(data_of(rows), sizes, True, _SPEC, None)


@functools.cache
def weigh(rows):
    return int(columns_of([rows]).bytes[0])


def _plain(value):
    return value if isinstance(value, str) else (str(value.dtype), value.tobytes())


def values_of(rows):
    """In a form that compares with ==, as `values_in` gives."""
    return [{name: _plain(_VALUES[name](seed)) for name, seed in each} for each in rows]


def values_in(groups):
    """A list for each group."""
    names = groups.schema.parts["item"].keys
    each = zip(*groups.decoded(), strict=True)
    rows = [dict(zip(names, map(_plain, values), strict=True)) for values in each]
    return [rows[start:stop] for start, stop in zip(groups.edges, groups.edges[1:], strict=False)]


def described(groups):
    """Each group's key, delivery, version, priority and values."""
    numbers = groups.keys, groups.deliveries, groups.versions, groups.priorities
    return list(zip(*(each.tolist() for each in numbers), values_in(groups), strict=True))


def places(queue):
    """By stage and by lease or 0, the groups that are there."""
    held = {(number, 0): list(stage.ready) for number, stage in enumerate(queue.stages)}
    held |= {(lease.stage, name): lease.groups for name, lease in queue.leases.items()}
    return {place: groups for place, groups in held.items() if groups}


def contents(queue):
    """All that a restart must bring back."""
    return {
        "groups": {
            place: described(joined(groups, queue.stages[place[0]].schema))
            for place, groups in places(queue).items()
        },
        "leased": [stage.leased for stage in queue.stages],
        "counters": (vars(queue.counters).copy(), queue.size, queue.bytes, queue.ended),
        "senders": (dict(queue.senders.sequences), list(queue.senders.gaps), dict(queue.last_acks)),
    }
