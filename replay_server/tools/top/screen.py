"""One screen of `top`. All text goes in as `Text`, which Rich never reads as markup."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from replay_common.settings import TableSpec
from replay_server.tools.stages import STAGE_FIGURES, stage_rows
from replay_server.tools.terminal import printable
from replay_server.tools.top.activity import Activity, Buckets, activities, bottlenecks, cpu
from replay_server.tools.top.watcher import Reading
from replay_server.tools.wording import duration

# A narrow terminal loses these columns, in this order.
_DISPENSABLE = (
    *("address", "kind", "draw p99", "stale", "max_bytes", "uptime", "full", "waiting"),
    *("compression", "ratio", "memory", "steps", "draws/s", "inserts/s"),
    *("input", "dropped", "redelivered", "rows", "oldest lease", "waiting takes", "oldest"),
)
_MOST_BARS = 6
_HISTOGRAM_WIDTH = 36
_GAP = 2
_SHARE_WIDTH = len(" 100% ")
_LEAST_SHOWN_WAIT = 0.005  # of the time; less would show as 0%


def screen(reading: Reading, names: Sequence[str], width: int, most_shards: int) -> Group:
    """With no `names`, of all tables."""
    tables, shards = activities(reading, names or reading.tables)
    queues = {name: each for name, each in tables.items() if reading.tables[name].traits.queue}
    drawn = {name: each for name, each in tables.items() if name not in queues}
    up = f"{len(shards)} of {len(reading.addresses)} shards up"
    style = "dim" if len(shards) == len(reading.addresses) else "bold red"
    histograms = [each for name in tables for each in _histograms(name, tables[name], width)]
    return Group(
        Text(printable(f"replay-server at {reading.addresses[0]}, {up}"), style),
        *(Text(printable(line), "bold") for line in bottlenecks(reading, drawn, queues)),
        Text(),
        *_tables(reading, drawn, width),
        *_queues(reading, queues, width),
        _grid(list(_shard_rows(reading, shards, most_shards)), width),
        Text(),
        Columns(histograms, padding=(1, 2 * _GAP)),
    )


def _tables(reading: Reading, tables: dict[str, Activity], width: int) -> Iterator[RenderableType]:
    if tables:
        yield _grid([_table_row(reading.tables[n], each) for n, each in tables.items()], width)
        yield Text()


def _queues(reading: Reading, queues: dict[str, Activity], width: int) -> Iterator[RenderableType]:
    headings = ("queue", "stage", *STAGE_FIGURES)
    totals = [_queue_row(reading.tables[name], each) for name, each in queues.items()]
    stages = [
        dict(zip(headings, row, strict=True))
        for name, each in queues.items()
        for row in stage_rows(name, each.stages)
    ]
    for rows in filter(None, [totals, stages]):
        yield _grid(rows, width)
        yield Text()
    if reasons := [reason for each in queues.values() for reason in each.queue.waiting]:
        yield from map(Text, map(printable, [*reasons, ""]))


def _queue_row(spec: TableSpec, activity: Activity) -> dict[str, str]:
    row, queue = {"queue": spec.name, "shard": str(spec.holders[0])}, activity.queue
    if not queue.stages:
        return row | {"input": "down"}
    return row | {
        "input": "ended" if queue.ended else "open",
        "rows": _amount(queue.size),
        "full": f"{queue.size / spec.capacity:.0%}",
        "memory": decimal(queue.bytes),
        "max_bytes": decimal(activity.max_bytes),
        "inserts/s": _amount(activity.inserts),
        "finished/s": _amount(activity.finishes),
        "dropped": _amount(queue.dropped),
        "redelivered": _amount(queue.redelivered),
        "waiting": _waiting(activity, "workers"),
    }


def _waiting(table: Activity, readers: str) -> str:
    share, who = max((table.actors_wait, "actors"), (table.learners_wait, readers))
    return f"{who} {share:.0%}" if share >= _LEAST_SHOWN_WAIT else "-"


def _table_row(spec: TableSpec, table: Activity) -> dict[str, str]:
    compressed, latency = table.raw_bytes > table.bytes, table.draw_seconds
    return {
        "table": spec.name,
        "kind": spec.kind,
        "steps": _amount(table.size),
        "full": f"{table.size / spec.capacity:.0%}",
        "memory": decimal(table.bytes),
        "max_bytes": decimal(table.max_bytes),
        "compression": f"{table.raw_bytes / table.bytes:.1f}x" if compressed else "-",
        "inserts/s": _amount(table.inserts),
        "draws/s": _amount(table.draws),
        "ratio": _amount(table.draws / table.inserts) if table.inserts else "-",
        "stale": f"{table.stale_updates / table.updates:.1%}" if table.updates else "-",
        "draw p99": duration(latency.quantile(0.99)) if latency.total else "-",
        "waiting": _waiting(table, "learners"),
    }


def _shard_rows(
    reading: Reading, shards: dict[int, Activity], most: int
) -> Iterator[dict[str, str]]:
    """At most `most` shards: first the ones that are down, and then the busiest."""
    loads = dict.fromkeys(range(len(reading.addresses)), math.inf)
    loads |= {index: cpu(span) for index, span in reading.spans.items()}
    shown = sorted(loads, key=lambda index: -loads[index])[:most]
    for index in sorted(shown):
        row = {"shard": str(index), "address": reading.addresses[index], "cpu": "down"}
        if shard := shards.get(index):
            row |= {
                "cpu": f"{loads[index]:.0%}",
                "uptime": duration(reading.spans[index].after.uptime),
                "steps": _amount(shard.size),
                "memory": decimal(shard.bytes),
                "inserts/s": _amount(shard.inserts),
                "draws/s": _amount(shard.draws),
            }
        yield row
    if len(shown) < len(loads):
        yield {"shard": f"{len(loads) - len(shown)} more"}


def _grid(rows: list[dict[str, str]], width: int) -> Table:
    """Whole columns are left out rather than figures cut short."""
    headings = dict.fromkeys(itertools.chain(*rows))
    longest = max(width // 4, 14)
    cells = {name: [_cut(row.get(name, ""), longest) for row in rows] for name in headings}
    widths = {name: max(len(name), *map(cell_len, map(str, cells[name]))) for name in headings}
    for name in _DISPENSABLE:
        if sum(widths.values()) + _GAP * (len(widths) - 1) > width:
            widths.pop(name, None)
    labels = ("table", "kind", "queue", "stage", "input", "shard", "address")
    columns = [Column(n, justify="left" if n in labels else "right", no_wrap=True) for n in widths]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in zip(*(cells[name] for name in widths), strict=True):
        grid.add_row(*row)
    return grid


def _cut(text: str, width: int) -> Text:
    cut = Text(printable(text))
    cut.truncate(width, overflow="ellipsis")
    return cut


def _histograms(name: str, table: Activity, width: int) -> Iterator[RenderableType]:
    if table.priorities.total:
        yield _histogram("priorities", name, table.priorities, "{:g}".format, width)
    if table.ages.total:
        yield _histogram("age of recent draws", name, table.ages, duration, width)
    elif table.ages_so_far.total:
        yield _histogram("age of all draws", name, table.ages_so_far, duration, width)


def _histogram(
    title: str, name: str, buckets: Buckets, label: Callable[[float], str], width: int
) -> Text:
    width, bars = min(width, _HISTOGRAM_WIDTH), _bars(buckets)
    labels = [f"≤ {label(bound)}" if bound < math.inf else "more" for bound in bars]
    margin = max(map(len, labels))
    text = _cut(f"{title}: {name}", width)
    text.stylize("bold")
    for each, count in zip(labels, bars.values(), strict=True):
        share = count / buckets.total
        text.append(f"\n{each:<{margin}} {'<1%' if 0 < share < 0.01 else f'{share:.0%}':>4} ")
        length = round(count / max(bars.values()) * (width - margin - _SHARE_WIDTH))
        text.append("█" * length, "cyan")
    return text


def _bars(buckets: Buckets) -> dict[float, float]:
    """The first bar takes in the lowest 1%, and then neighbours are joined until they fit."""
    floor = buckets.quantile(0.01)
    top = max(bound for bound, count in buckets.items() if count)
    bounds = [bound for bound in buckets if floor <= bound <= top]
    bounds = bounds[:: -math.ceil(len(bounds) / _MOST_BARS)][::-1]
    return {
        upper: sum(count for bound, count in buckets.items() if lower < bound <= upper)
        for lower, upper in itertools.pairwise([-math.inf, *bounds])
    }


def _amount(value: float) -> str:
    for unit in ("", "k", "M", "G"):
        if value < 999.5:  # more would round to four digits
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:,.0f}T"
