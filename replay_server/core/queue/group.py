"""A group as a shard holds it, and the way between that and columns.

A group owns all its memory and never changes. So one that stays leased keeps no other's bytes, and
a snapshot copies only references. Builtins do the work for each group, not Python.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from replay_common.arrays import Array, spans
from replay_common.groups import Groups
from replay_common.limits import MIB
from replay_common.schema import Schema

Cell = bytes | tuple[bytes, ...]  # of one field: the group's rows, or its blobs
Group = tuple[bytes, tuple[Cell, ...]]  # a header, and a cell for each field

# The first two are big-endian, so that groups sort into the queue's order as they are.
HEADER = np.dtype(
    [
        ("rank", ">u8"),
        ("key", ">i8"),
        ("version", "<i8"),
        ("priority", "<f8"),
        ("arrived", "<f8"),  # at this stage, in seconds since 1970
        ("bytes", "<i8"),
        ("size", "<i4"),
        ("delivery", "<i4"),  # the number of its present lease at this stage, or of its next
    ]
)
_PAGE_BYTES = 2 * MIB
_PAGE_GROUPS = 4096
_HEADER_OF, _CELLS_OF = operator.itemgetter(0), operator.itemgetter(1)


def _highest_first(priorities: Array) -> Array:
    """A float's bits rise with its magnitude, and the sign's bit puts negative ones last."""
    bits = (priorities + 0.0).view(np.uint64)  # which makes -0.0 plain zero
    return np.where(priorities < 0, bits, bits ^ np.uint64(2**63 - 1))


# For each order, from keys and priorities. The lowest rank goes first, and then the lowest key.
_RANKS: dict[str, Callable[[Array, Array], Array | int]] = {
    "fifo": lambda keys, priorities: 0,
    "lifo": lambda keys, priorities: ~keys.astype(np.uint64),
    "priority": lambda keys, priorities: _highest_first(priorities),
}


def split(
    columns: Groups, order: str, keys: Array, arrived: Array | float, deliveries: Array | int = 1
) -> list[Group]:
    headers = np.empty(len(columns), HEADER)
    headers["rank"], headers["key"] = _RANKS[order](keys, columns.priorities), keys
    headers["version"], headers["priority"] = columns.versions, columns.priorities
    headers["bytes"], headers["size"] = columns.bytes, columns.sizes
    headers["arrived"], headers["delivery"] = arrived, deliveries
    cells = (_cells(columns, n) for n in range(len(columns.schema.fields)))
    return list(zip(_each(headers), zip(*cells, strict=True), strict=True))


def joined(groups: Sequence[Group], schema: Schema, fields: Iterable[int] | None = None) -> Groups:
    """The reverse, with only these fields or with all."""
    headers, cells = headers_of(groups), list(map(_CELLS_OF, groups))
    sizes, keys, deliveries = (headers[n].astype(np.int64) for n in ("size", "key", "delivery"))
    rows = int(sizes.sum())
    columns = {
        number: _column(list(map(operator.itemgetter(number), cells)), rows)
        for number in (range(len(schema.fields)) if fields is None else fields)
    }
    return Groups(schema, sizes, columns, headers["version"], headers["priority"], keys, deliveries)


def headers_of(groups: Iterable[Group]) -> Array:
    return np.frombuffer(b"".join(map(_HEADER_OF, groups)), HEADER)


def redelivered(groups: list[Group]) -> list[Group]:
    headers = headers_of(groups).copy()
    headers["delivery"] += 1
    return list(zip(_each(headers), map(_CELLS_OF, groups), strict=True))


def renumbered(groups: list[Group], order: str, keys: Array) -> list[Group]:
    headers = headers_of(groups).copy()
    headers["rank"], headers["key"] = _RANKS[order](keys, headers["priority"]), keys
    return list(zip(_each(headers), map(_CELLS_OF, groups), strict=True))


def pages(groups: Iterable[Group]) -> Iterator[list[Group]]:
    """A few megabytes at a time, since requests wait while a page is read."""
    rest = iter(groups)
    while some := list(itertools.islice(rest, _PAGE_GROUPS)):
        yield from (some[span] for span in spans(headers_of(some)["bytes"], len(some), _PAGE_BYTES))


def _each(headers: Array) -> list[bytes]:
    each: list[bytes] = headers.view(f"V{HEADER.itemsize}").tolist()
    return each


def _cells(groups: Groups, number: int) -> Iterator[Cell]:
    column, edges = groups.columns[number], groups.edges
    if groups.is_by_group(number):
        return zip(column.tolist())
    if column.dtype == object:
        whole: Any = tuple(column.tolist())
    else:
        whole, edges = column.tobytes(), edges * column.shape[1]
    places = edges.tolist()
    return map(whole.__getitem__, map(slice, places, places[1:]))


def _column(cells: list[Cell], rows: int) -> Array:
    if isinstance(cells[0], tuple):
        return np.fromiter(itertools.chain.from_iterable(cells), object)
    data = b"".join(cells)  # type: ignore[arg-type]
    return np.frombuffer(data, np.uint8).reshape(rows, len(data) // rows)
