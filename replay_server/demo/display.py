"""The learner's progress: a live picture in a terminal, and a line for each check elsewhere."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from replay_client import TableInfo
from replay_server.demo import EPISODES, EXPERIENCE, STATES

_USES = {EXPERIENCE: "training", EPISODES: "actors' return", STATES: "mean value"}
_HEADINGS = "seconds   steps  written/s  drawn/s  mean value  actors' return  greedy return"
_ROW = "{:7.1f} {:7,} {:10,.0f} {:8,.0f} {:11.1f} {:15.1f} {:14.1f}"
_TOP_RETURN, _CURVE_HEIGHT, _CURVE_WIDTH = 500, 10, 72


class Progress(NamedTuple):
    seconds: float
    steps: int
    greedy_return: float
    actors_return: float
    mean_value: float
    tables: dict[str, TableInfo]


@contextlib.contextmanager
def showing_progress(at_start: TableInfo) -> Iterator[Callable[[Progress], None]]:
    console = Console(markup=False, highlight=False)
    history: list[Progress] = []

    def show(progress: Progress) -> None:
        if history:
            figures = _figures(progress, history[-1].seconds, history[-1].tables[EXPERIENCE])
        else:
            figures = _figures(progress, 0, at_start)
        history.append(progress)
        if console.is_interactive:
            live.update(Group(_HEADINGS, figures, _picture(history, console)))
            live.refresh()
        else:
            console.out(figures)
            live.update(_picture(history, console))  # Printed once, at the end.

    console.out("Waiting for the actors' first steps.")
    if not console.is_interactive:
        console.out(_HEADINGS)
    with Live(Group(), console=console, auto_refresh=False) as live:
        yield show
    console.line()


def _figures(now: Progress, earlier_seconds: float, earlier: TableInfo) -> str:
    table, elapsed = now.tables[EXPERIENCE], now.seconds - earlier_seconds
    written, drawn = table.inserted - earlier.inserted, table.sampled - earlier.sampled
    scores = now.mean_value, now.actors_return, now.greedy_return
    return _ROW.format(now.seconds, now.steps, written / elapsed, drawn / elapsed, *scores)


def _picture(history: Sequence[Progress], console: Console) -> Group:
    return Group("", "Greedy return", *_curve(history, console), "", _tables(history[-1]))


def _curve(history: Sequence[Progress], console: Console) -> Iterator[Text]:
    blocks = "    #####" if console.options.ascii_only else " ▁▂▃▄▅▆▇█"
    width = min(max(console.width - 6, 1), _CURVE_WIDTH)
    steps, returns = [each.steps for each in history], [each.greedy_return for each in history]
    column_returns = np.interp(np.linspace(0, steps[-1], width), steps, returns)
    eighths = np.rint(column_returns / _TOP_RETURN * _CURVE_HEIGHT * 8).astype(int)
    for row in reversed(range(_CURVE_HEIGHT)):
        label = (row + 1) * _TOP_RETURN // _CURVE_HEIGHT if row % 2 else ""
        bars = "".join(blocks[filled] for filled in np.clip(eighths - 8 * row, 0, 8))
        yield Text.assemble(f"{label:>3} |", (bars.rstrip(), "green"))
    yield Text("     0" + f"{steps[-1]:,} learner steps".rjust(width - 1))


def _tables(progress: Progress) -> Table:
    figures = (Column(name, justify="right") for name in ("held, by shard", "written", "drawn"))
    grid = Table("table", "kind", "used for", *figures, box=None, pad_edge=False)
    for name, table in progress.tables.items():
        held = " + ".join(f"{shard.size:,}" for shard in table.shards)
        grid.add_row(
            name, table.kind, _USES[name], held, f"{table.inserted:,}", f"{table.sampled:,}"
        )
    return grid
