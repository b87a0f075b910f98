"""Amounts, as reports and errors give them."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def amount(steps: int, episodes: int | None) -> str:
    """`episodes` is None for plain items."""
    if episodes is None:
        return counted(steps, "item")
    return f"{counted(episodes, 'episode')} ({counted(steps, 'step')})"


def first(amount: str) -> str:
    """Such as "first 2 items", or "first item"."""
    return f"first {amount.removeprefix('1 ')}"
