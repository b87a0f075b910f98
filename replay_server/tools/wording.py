"""Amounts, as reports and errors give them."""

import math


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def amount(steps: int, episodes: int | None) -> str:
    """`episodes` is None for plain items."""
    if episodes is None:
        return counted(steps, "item")
    return f"{counted(episodes, 'episode')} ({counted(steps, 'step')})"


def grouped(groups: int, rows: int) -> str:
    return f"{counted(groups, 'group')} ({counted(rows, 'row')})"


def duration(seconds: float) -> str:
    if seconds == math.inf:
        return "long"
    for unit, length in [("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)]:
        if seconds >= length:
            decimals = 1 if unit != "s" and seconds < 10 * length else 0
            return f"{seconds / length:.{decimals}f} {unit}"
    return f"{seconds * 1000:.3g} ms"


def first(amount: str) -> str:
    """Such as "first 2 items", or "first item"."""
    return f"first {amount.removeprefix('1 ')}"
