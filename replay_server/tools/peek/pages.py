"""Which pages of a table to read, so that the work does not grow with the table."""

import itertools
from collections.abc import Iterator

import numpy as np

from replay_client import Learner, ShardInfo, TableInfo
from replay_client.reading import Page, read_pages
from replay_common.limits import MIB

_SPREAD_PAGES = 32
_SPREAD_BYTES = 64 * MIB  # for tables whose single steps are larger than a page


def holders(table: TableInfo) -> list[ShardInfo]:
    return [shard for shard in table.shards if shard.size]


def every_page(client: Learner, table: TableInfo) -> Iterator[Page]:
    for shard in holders(table):
        yield from read_pages(client, table.name, shard.index)


def spread_pages(client: Learner, table: TableInfo) -> Iterator[Page]:
    """Evenly spaced from each shard's oldest steps to its newest. A small table is read whole."""
    pages = _spread(client, table)
    if first := next(pages, None):
        yield first
        most = min(_SPREAD_BYTES // max(first.schema.row_bytes, 1), _SPREAD_PAGES)
        yield from itertools.islice(pages, max(most - 1, 0))


def _spread(client: Learner, table: TableInfo) -> Iterator[Page]:
    for shard in (shards := holders(table)):
        if (page := _page_at(client, table.name, shard, shard.evicted)) is None:
            continue
        yield page
        count = max(_SPREAD_PAGES // len(shards), 2)
        read_to = page.start + page.steps.count
        for place in np.linspace(page.start, shard.inserted - page.steps.count, count)[1:]:
            start = max(int(place), read_to)
            if start < shard.inserted and (page := _page_at(client, table.name, shard, start)):
                yield page
                read_to = page.start + page.steps.count


def pages_backwards(client: Learner, table: str, shard: ShardInfo, stop: int) -> Iterator[Page]:
    """From the page that ends at step `stop` to the oldest, which may overlap the next."""
    if (oldest := _page_at(client, table, shard, shard.evicted)) is None:
        return
    for start in range(stop - oldest.steps.count, oldest.start, -oldest.steps.count):
        if (page := _page_at(client, table, shard, start)) is None:
            return
        yield page
        if page.start > start:  # the rest was evicted meanwhile
            break
    yield oldest


def _page_at(client: Learner, table: str, shard: ShardInfo, start: int) -> Page | None:
    return next(read_pages(client, table, shard.index, start), None)
