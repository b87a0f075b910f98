"""The catalogue's file."""

import contextlib
import logging
from pathlib import Path

from pydantic import ValidationError

from replay_common.errors import ReplayError
from replay_server.catalogue import Saved
from replay_server.core.records import Code
from replay_server.storage.files import StoredRecord, frame, read_records, sync_file, sync_path

log = logging.getLogger("replay_server")

CATALOGUE = "catalogue"
_SPARE_BYTES = 16_384  # by which it can grow on a full disk


def read_catalogue(folder: Path, salvage: bool = False) -> Saved | None:
    """None if there is none, as before format 3."""
    if not (path := folder / CATALOGUE).exists():
        return None
    record = next(read_records(path), None)
    if isinstance(record, StoredRecord) and record.code == Code.CATALOGUE:
        with contextlib.suppress(ValidationError, IndexError):
            return Saved.model_validate_json(bytes(record.buffers[0]))
    if not salvage:
        raise ReplayError(
            f"{path} is damaged. Nothing was changed. Put back a copy of the data directory, or "
            f"start with --salvage (salvage=True), which takes the other shards' copy"
        )
    log.warning("%s is damaged; going on without it", path)
    return Saved()


def write_catalogue(folder: Path, saved: Saved) -> None:
    """It writes over a spare file, so that a table can be cleared or dropped on a full disk."""
    data = b"".join(frame(Code.CATALOGUE, [saved.model_dump_json(exclude_defaults=True).encode()]))
    spare = folder / f"{CATALOGUE}.new"
    with spare.open("r+b" if spare.exists() else "wb") as file:
        file.write(data)
        file.truncate()
        sync_file(file.fileno())
    spare.replace(folder / CATALOGUE)
    sync_path(folder)
    with contextlib.suppress(OSError):
        spare.write_bytes(bytes(len(data) + _SPARE_BYTES))
