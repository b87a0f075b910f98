"""What a table's files are called, and the state that opens a snapshot."""

import struct
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_COUNT = 1 << 61  # no sound file has more, and sums of a few still fit in int64
SNAPSHOT, NEW_SNAPSHOT, SYNCED = "snapshot", "snapshot.new", "synced"
JOURNAL_PLACE = struct.Struct("<QQ")  # a generation, and a length
_SEGMENT_NAMES = "segment-" + "[0-9]" * 10

Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Settings = dict[str, str | float | list[str]]  # those that the stored data depends on


class State(BaseModel):
    """The first record of a snapshot: the table as it was when journal `generation` began."""

    model_config = ConfigDict(extra="forbid")

    name: str
    settings: Settings
    generation: Count
    epoch: Count = 0


def journal_name(generation: int) -> str:
    return f"journal-{generation:010d}"


def journals_in(directory: Path) -> dict[int, Path]:
    paths = sorted(directory.glob("journal-" + "[0-9]" * 10))
    return {int(path.name.removeprefix("journal-")): path for path in paths}


def block_name(generation: int, start: int) -> str:
    return f"rows-{generation:010d}-{start:020d}"


def blocks_in(directory: Path) -> list[Path]:
    return sorted(directory.glob("rows-*"))


def segment_name(number: int) -> str:
    return f"segment-{number:010d}"


def segment_number(path: Path) -> int | None:
    """None for any other file."""
    return int(path.name.removeprefix("segment-")) if path.match(_SEGMENT_NAMES) else None


def segments_in(directory: Path) -> dict[int, Path]:
    return {segment_number(path) or 0: path for path in sorted(directory.glob(_SEGMENT_NAMES))}


def set_aside(paths: Collection[Path]) -> None:
    """Keeps damaged files for the user."""
    for path in paths:
        if path.exists():
            (folder := path.parent / "damaged").mkdir(exist_ok=True)
            path.replace(folder / path.name)
