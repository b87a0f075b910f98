"""A small data directory with every kind of file, and what must hold however it is damaged."""

import asyncio
import functools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from replay_client import ReplayError
from replay_client.wire import replay_pb2 as pb
from replay_server import Table
from replay_server.storage import snapshot
from replay_server.storage.records import Record, encode, read_records
from tests.core import twin
from tests.storage.inline import Traffic, contents, files, hosted


def table_of(kind):
    return Table("t", kind, 400)


@functools.cache
def sound_files(kind):
    """The files by name, and the table that they hold."""

    async def make(folder):
        async with hosted(table_of(kind), folder) as table:
            traffic = Traffic(twin.LARGE, 3)
            for number in range(40):
                await traffic.act(table)
                if number in (12, 25):
                    await table.disk._take_snapshot()
            return contents(table.state)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(snapshot, "_SLICE_BYTES", 2000):
        held = asyncio.run(make(Path(folder)))
        return files(folder), held


def lay_out(kind, folder):
    """Returns the table's files."""
    for name, data in sound_files(kind)[0].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return sorted(folder.glob("shard-0/table-*/*"))


def reopen(kind, folder, salvage=False, read=True):
    async def run():
        async with hosted(table_of(kind), folder, salvage) as table:
            if table.state.table is None or not read:
                return None
            held = contents(table.state)
            await table.draw(pb.Draw(count=5), pb.SampleResponse())
            return held

    return asyncio.run(run())


def check_mutation(data):
    """Changes a file as `data` says. A start then works or raises ReplayError, and no more."""
    if len(data) < 8:
        return
    kind, salvage, reseal = ("prioritized", "episodic")[data[0] & 1], data[0] & 2, data[0] & 4
    place, patch = int.from_bytes(data[4:7]), data[7:64]
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        paths = lay_out(kind, Path(folder))
        path = paths[data[1] % len(paths)]
        if reseal:  # past the checksums, as if a faulty writer had made it
            records = [(r.kind, list(map(bytes, r.parts))) for r in read_records(path)]
            parts = records[data[2] % len(records)][1]
            if parts:
                parts[data[3] % len(parts)] = _patched(
                    parts[data[3] % len(parts)], place, patch, data[0] & 8
                )
            path.write_bytes(b"".join(b"".join(encode(*record)) for record in records))
        else:
            path.write_bytes(_patched(path.read_bytes(), place, patch, data[0] & 8))
            sound = sum(isinstance(each, Record) for each in read_records(path))
            assert sound <= sound_files(kind)[0][str(path.relative_to(folder))].count(b"RPLY")
        try:
            with np.errstate(all="ignore"):
                reopen(kind, Path(folder), bool(salvage), read=not reseal)
        except ReplayError:
            assert reseal or not salvage, "a salvage must get past any damage"


def _patched(data, place, patch, cut):
    place %= len(data) + 1
    return data[:place] + (b"" if cut else patch + data[place + len(patch) :])
