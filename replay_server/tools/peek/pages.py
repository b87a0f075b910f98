"""Which pages of a table to read, so that the work does not grow with the table."""

import itertools
from collections.abc import Iterator

import numpy as np

from replay_client import Admin, ShardInfo, TableInfo
from replay_client.reading import Page, read_pages
from replay_common.limits import MIB

_SPREAD_PAGES = 32
_SPREAD_BYTES = 64 * MIB  # for tables whose single steps are larger than a page


def holders(table: TableInfo) -> list[ShardInfo]:
    return [shard for shard in table.shards if shard.size]


def every_page(client: Admin, table: TableInfo) -> Iterator[Page]:
    for shard in holders(table):
        yield from read_pages(client, table.name, shard.index)


def spread_pages(client: Admin, table: TableInfo) -> Iterator[Page]:
    """Evenly spaced from each shard's oldest steps to its newest. A small table is read whole."""
    left = _SPREAD_BYTES
    for page in itertools.islice(_spread(client, table), _SPREAD_PAGES):
        yield page
        if (left := left - page.nbytes) <= 0:
            return


def _spread(client: Admin, table: TableInfo) -> Iterator[Page]:
    for shard in (shards := holders(table)):
        if (page := _page_at(client, table.name, shard, 0)) is None:
            continue
        yield page
        count = max(_SPREAD_PAGES // len(shards), 2)
        read_to = page.stop
        end = page.end
        for place in np.linspace(page.start, end - (page.stop - page.start), count)[1:]:
            start = max(int(place), read_to)
            if start < end and (page := _page_at(client, table.name, shard, start)):
                yield page
                read_to = page.stop


def pages_backwards(client: Admin, table: str, shard: ShardInfo, stop: int = 0) -> Iterator[Page]:
    """From the newest page, or one that reaches position `stop`, to the oldest.

    They may overlap, but leave no gap.
    """
    if (oldest := _page_at(client, table, shard, 0)) is None:
        return
    stop = stop or oldest.end
    count = oldest.stop - oldest.start  # a guess at the next page's, since steps may vary in size
    while stop > oldest.stop:
        start = max(stop - count, oldest.start + 1)
        if (page := _page_at(client, table, shard, start)) is None:  # they were deleted
            stop = start
            continue
        count = page.stop - page.start
        if page.stop >= stop:
            yield page
            stop = start
        if page.start > start:  # the rest was evicted meanwhile
            break
    yield oldest


def _page_at(client: Admin, table: str, shard: ShardInfo, start: int) -> Page | None:
    return next(read_pages(client, table, shard.index, start), None)
