"""Showing text that users chose, such as table names, without letting it steer the terminal."""

import sys
from collections.abc import Iterable, Sequence

import typer

_WIDER_THAN_ANY_GRID = 100_000


def printable(text: str) -> str:
    """Spell out control characters, and those that the output's encoding lacks, as Python would."""
    spelt = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return spelt.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str) -> None:
    typer.echo(printable(line))


def print_grid(
    labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """Print rows under headings: `labels` aligned left, then `figures` aligned right."""
    # Only here, since `serve` needs no Rich and starts sooner without it.
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(heading) for heading in labels]
    columns += [Column(heading, justify="right") for heading in figures]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*map(printable, row))
    # Fitting the terminal would cut figures short.
    Console(width=_WIDER_THAN_ANY_GRID, markup=False, emoji=False, highlight=False).print(grid)
