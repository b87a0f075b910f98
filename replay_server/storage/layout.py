"""What a table's files are called, and what the parts of their records hold."""

import contextlib
import fcntl
import os
import struct
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from replay_client.data.chunks import Chunks
from replay_client.data.steps import RUN, PackedSteps, Steps
from replay_server.core.state import TableState
from replay_server.core.store import Store

SNAPSHOT, NEW_SNAPSHOT, SYNCED, SET_ASIDE = "snapshot", "snapshot.new", "synced", "damaged"

NUMBER = struct.Struct("<Q")
JOURNAL_PLACE = struct.Struct("<QQ")  # a generation, and a length
INSERT = struct.Struct("<QQd")  # the position before it, its writer, its time
COUNTERS = struct.Struct("<QQQQd")  # evicted, sampled, stale updates, dropped, highest priority


RATIO = struct.Struct("<dQ")  # samples_per_insert, min_size
MAX_COUNT = 1 << 61  # no sound file has more, and sums of a few still fit in int64
Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]


class Snapshot(BaseModel):
    """The first record of a snapshot: the table as it was when journal `generation` began."""

    model_config = ConfigDict(extra="forbid")

    name: str
    settings: dict[str, str | float]
    generation: Count
    inserted: Count
    counters: tuple[Count, Count, Count, Count, float]
    key_starts: list[tuple[Count, Count]]
    ledger: tuple[list[Count], list[Count]]
    newest: tuple[float, int, int]
    blocks: dict[str, int]  # each file, oldest first, and the position after its last row
    # Blocks are written once, so they don't show that an episode was truncated and then went on.
    breaks: list[tuple[int, int, Count]] = []  # a writer, its episode, and a first step


def fixed_settings(state: TableState) -> dict[str, str | float]:
    """Those that stored data depends on."""
    names = ["kind", "compression"]
    names += ["alpha", "epsilon"] if state.spec.kind == "prioritized" else []
    return {name: getattr(state.spec, name) for name in names}


def counters_of(state: TableState) -> tuple[int, int, int, int, float]:
    return (
        state.evicted,
        state.sampled,
        state.stale_updates,
        state.dropped,
        state.priorities.highest,
    )


def ledger_parts(state: TableState) -> list[bytes]:
    ledger = state.ledger
    counts = np.array([ledger.inserted, ledger.sampled], "<u8")
    counts[:, state.shard] = 0  # this shard's own follow from its other records
    origin = np.array([ledger.origin.inserted, ledger.origin.sampled], "<u8")
    return [counts.tobytes(), origin.tobytes(), RATIO.pack(*ledger.ratio)]


def journal_name(generation: int) -> str:
    return f"journal-{generation:010d}"


def journals_in(directory: Path) -> dict[int, Path]:
    paths = sorted(directory.glob("journal-" + "[0-9]" * 10))
    return {int(path.name.removeprefix("journal-")): path for path in paths}


def block_name(generation: int, start: int) -> str:
    return f"rows-{generation:010d}-{start:020d}"


def blocks_in(directory: Path) -> list[Path]:
    return sorted(directory.glob("rows-*"))


def sync_file(descriptor: int) -> None:
    if full := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
        with contextlib.suppress(OSError):  # not every file system has it
            fcntl.fcntl(descriptor, full)
            return
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Of a file, or of a directory's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def pairs_to_part(pairs: Any) -> Any:
    return np.array(list(pairs), "<u8")


def pairs_from_part(part: memoryview) -> list[tuple[int, int]]:
    numbers = np.frombuffer(part, "<u8").tolist()
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def rows_to_parts(position: int, packed: PackedSteps) -> list[Any]:
    steps = packed.steps
    parts: list[Any] = [np.array([position, steps.count], "<u8")]
    parts += [b"" if each is None else each for each in (steps.runs, steps.stamps)]
    for number, column in enumerate(steps.obs + steps.rest):
        parts.append(column)
        if chunks := packed.chunks.get(number):
            sizes = np.fromiter(map(len, chunks.blobs), "<i8")
            parts += [chunks.rows.astype(np.uint8), sizes, b"".join(chunks.blobs)]
    return parts


def rows_from_parts(parts: list[memoryview], store: Store) -> tuple[int, PackedSteps]:
    remaining, schema = iter(parts), store.schema
    position, count = np.frombuffer(next(remaining), "<u8").tolist()
    runs, stamps = np.frombuffer(next(remaining), RUN), np.frombuffer(next(remaining), "<i8")
    lengths = runs["length"].tolist() if schema.episodic else [count]
    if sum(lengths) != count or min(lengths, default=0) < 1 or len(stamps) not in (0, count):
        raise ValueError("its runs don't add up to its steps")
    columns: list[Any] = []
    chunks = {}
    for number, field in enumerate(schema.fields):
        height = count + len(runs) * (number < schema.obs_fields)
        if number in store.chunked:
            columns.append(np.frombuffer(next(remaining), "<i8").reshape(height))
            rows = np.frombuffer(next(remaining), np.uint8).astype(np.int64)
            ends, data = np.cumsum(np.frombuffer(next(remaining), "<i8")).tolist(), next(remaining)
            blobs = [bytes(data[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
            chunks[number] = Chunks(blobs, rows)
        else:
            columns.append(
                np.frombuffer(next(remaining), np.uint8).reshape(height, field.row_bytes)
            )
    steps = Steps(count, columns[: schema.obs_fields], columns[schema.obs_fields :])
    steps.runs, steps.stamps = runs if len(runs) else None, stamps if len(stamps) else None
    return position, PackedSteps(steps, chunks)
