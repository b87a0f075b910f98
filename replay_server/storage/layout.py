"""What a table's files are called, and the state that opens a snapshot."""

import struct
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from replay_server.core.table import TableShard
from replay_server.storage.positions import MAX_COUNT

SNAPSHOT, NEW_SNAPSHOT, SYNCED = "snapshot", "snapshot.new", "synced"
JOURNAL_PLACE = struct.Struct("<QQ")  # a generation, and a length

Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]


class Snapshot(BaseModel):
    """The first record of a snapshot: the table as it was when journal `generation` began."""

    model_config = ConfigDict(extra="forbid")

    name: str
    settings: dict[str, str | float]
    generation: Count
    inserted: Count
    counters: tuple[Count, Count, Count, Count, float]  # as in `SetCounters`
    key_starts: list[tuple[Count, Count]]
    ledger: tuple[list[Count], list[Count]]
    newest: tuple[float, int, int]
    blocks: dict[str, int]  # each file, oldest first, and the position after its last row
    # Blocks are written once, so they don't show that an episode was truncated and then went on.
    breaks: list[tuple[int, int, Count]] = []  # a sender, its episode, and a first step


def fixed_settings(table: TableShard) -> dict[str, str | float]:
    """The settings that stored data depends on."""
    names = ["kind", "compression", *table.selector.fixed_settings]
    return {name: getattr(table.spec, name) for name in names}


def journal_name(generation: int) -> str:
    return f"journal-{generation:010d}"


def journals_in(directory: Path) -> dict[int, Path]:
    paths = sorted(directory.glob("journal-" + "[0-9]" * 10))
    return {int(path.name.removeprefix("journal-")): path for path in paths}


def block_name(generation: int, start: int) -> str:
    return f"rows-{generation:010d}-{start:020d}"


def blocks_in(directory: Path) -> list[Path]:
    return sorted(directory.glob("rows-*"))


def set_aside(paths: Collection[Path]) -> None:
    """Keeps damaged files for the user."""
    for path in paths:
        if path.exists():
            (folder := path.parent / "damaged").mkdir(exist_ok=True)
            path.replace(folder / path.name)
