"""Copies a table's files, as hard links wherever a file is never written again."""

import shutil
from collections.abc import Container, Mapping
from pathlib import Path

from replay_common.limits import MIB
from replay_server.storage import layout
from replay_server.storage.files import sync_path

_PIECE_BYTES = MIB


def copy_table(
    source: Path, target: Path, lengths: Mapping[str, int], segments: Container[int] | None = None
) -> None:
    """`lengths` says how much to take of a journal that is still growing.

    While segments are being written, `segments` has the numbers of those that are sealed.
    """
    target.mkdir(parents=True)
    journals = layout.journals_in(source).values()
    for path in filter(Path.is_file, source.iterdir()):
        if path in journals:  # a shard that starts on the copy appends to it
            copy_start(path, target / path.name, lengths.get(path.name, path.stat().st_size))
        elif (number := layout.segment_number(path)) is not None:
            if segments is None or number in segments:
                link(path, target / path.name)
        elif path.name not in (layout.SYNCED, layout.NEW_SNAPSHOT):
            link(path, target / path.name)
    sync_path(target)


def link(source: Path, target: Path) -> None:
    """Or a copy, across file systems and where there are no hard links."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
        sync_path(target)


def copy_start(source: Path, target: Path, length: int) -> None:
    with source.open("rb") as original, target.open("wb") as copy:
        while piece := original.read(min(length - copy.tell(), _PIECE_BYTES)):
            copy.write(piece)
    sync_path(target)
