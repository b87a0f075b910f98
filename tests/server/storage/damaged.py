"""A small data directory with every kind of file, and what must hold however it is damaged."""

import asyncio
import contextlib
import functools
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from replay_client import InvalidInputError, ReplayError
from replay_server import Table
from replay_server.config import spec_of
from replay_server.core.records import Code
from replay_server.shard.served_table import DrawRequest
from replay_server.storage.files import LaterFormatError, frame, read_records
from replay_server.storage.ring import snapshot
from tests.server.core import twin
from tests.server.core.columns import as_columns, episode_schema, values
from tests.server.storage.inline import REWRITES, Traffic, contents, files, serve

KINDS = ("prioritized", "episodic", "uniform")
WIDTHS = {"prioritized": twin.LARGE, "episodic": twin.LARGE, "uniform": twin.VARIED}
MUTABLE = {"prioritized": ["obs", "reward"], "episodic": ["extras"], "uniform": ["action"]}
STEP_RECORDS = {Code.SCHEMA, Code.INSERT, Code.ROWS, Code.OPEN_EPISODES}


def table_of(kind):
    return Table("t", kind, 400, mutable=MUTABLE[kind], **twin.settings(WIDTHS[kind]))


class NotedTraffic(Traffic):
    def __init__(self, width):
        super().__init__(width, 3)
        self.written = {}

    def request(self, writer, spec):
        request = super().request(writer, spec)
        self.written |= endings_by_step(request.steps.runs)
        return request


@functools.cache
def sound_files(kind):
    """The files by name, the table that they hold, and the ending of each step written."""
    traffic = NotedTraffic(WIDTHS[kind])

    async def make(folder):
        async with serve(table_of(kind), folder) as served:
            for number in range(50):
                await traffic.act(served)
                if number in (15, 32):
                    await served.changes._compactor.take_snapshot()
            return contents(served.table)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(snapshot, "_SLICE_BYTES", 2000):
        held = asyncio.run(make(Path(folder)))
        return files(folder), held, traffic.written


def _array(tensor):
    return np.frombuffer(tensor.data, tensor.dtype or np.int64)


def _observations(runs):
    """For each run, the ids that `Traffic` gives its observations."""
    rows = zip(_array(runs.episodes), _array(runs.starts), _array(runs.lengths), strict=True)
    return [1000 * int(name) + start + np.arange(length + 1) for name, start, length in rows]


def endings_by_step(runs):
    """By the id of the observation acted on."""
    endings = {}
    for seen, ending in zip(_observations(runs), _array(runs.endings).tolist(), strict=True):
        endings |= dict.fromkeys(seen[:-1].tolist(), 0) | {int(seen[-2]): ending}
    return endings


def assert_as_written(kind, held, skip_mutable=False):
    """Every step that is held was written, is held once, and has only values of its own."""
    steps, written = held["steps"], sound_files(kind)[2]
    endings = endings_by_step(steps.runs)
    assert len(endings) == steps.count == len(held["keys"]), "a step is held twice"
    assert endings.keys() <= written.keys(), "a step was never written"
    for step, ending in endings.items():  # An episode that lost its next step counts as truncated.
        assert ending in ((written[step],) if written[step] else (0, twin.TRUNCATED)), step
    if not endings:
        return
    seen = _observations(steps.runs)
    schema, spec = episode_schema(WIDTHS[kind]), spec_of(table_of(kind), 1)
    versions = [
        as_columns(schema, values(np.concatenate(seen) + n, np.add([*endings], n), WIDTHS[kind]))
        for n in (0, *REWRITES)
    ]
    for field, column, rows, *later in zip(schema.fields, steps.columns, *versions, strict=True):
        if spec.is_mutable(field):
            found = np.frombuffer(column.plain.data, np.uint8).reshape(rows.shape)
            same = skip_mutable or (found == [rows, *later]).all(axis=2).any(axis=0).all()
        elif field.varies:
            repeats = zip(column.chunks.blobs, column.chunks.rows, strict=True)
            same = [blob for blob, count in repeats for _ in range(count)] == rows[:, 0].tolist()
        else:
            same = column.plain.data == rows.tobytes()
        assert same, f"a restored {field.path} is not the one written"


def lay_out(kind, folder):
    """Returns the table's files."""
    for name, data in sound_files(kind)[0].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return sorted(folder.glob("shard-0/table-*/*"))


def reopen(kind, folder, salvage=False, read=True):
    async def run():
        async with serve(table_of(kind), folder, salvage) as served:
            if not served.table.schema or not read:
                return None
            held = contents(served.table)
            await served.draw(DrawRequest(None, 5))
            return held

    return asyncio.run(run())


def check_mutation(data):
    """Changes a file as `data` says, and checks a start on it."""
    if len(data) < 8:
        return
    kind, salvage = KINDS[data[0] % len(KINDS)], bool(data[0] & 2)
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        path, forged = change_a_file(lay_out(kind, Path(folder)), data)
        if forged:
            _check_forged(kind, Path(folder), path, salvage, forged)
        else:
            _check_damaged(kind, Path(folder), path, salvage)


def change_a_file(paths, data):
    """Returns which, and the code of the changed record if that has a sound checksum again."""
    path, forged, cut = paths[data[1] % len(paths)], data[0] & 4, data[0] & 8

    def patched(old):
        place, patch = int.from_bytes(data[4:7]) % (len(old) + 1), data[7:64]
        return old[:place] + (b"" if cut else patch + old[place + len(patch) :])

    if not forged:
        path.write_bytes(patched(path.read_bytes()))
        return path, None
    with forging(path) as records:
        code, parts = records[data[2] % len(records)]
        if parts:
            parts[data[3] % len(parts)] = patched(parts[data[3] % len(parts)])
    return path, code


@contextlib.contextmanager
def forging(path):
    """Gives each record's kind and parts to change, and writes them back with sound checksums."""
    records = [(each.code, list(map(bytearray, each.buffers))) for each in read_records(path)]
    yield records
    buffers = (frame(kind, list(map(bytes, parts))) for kind, parts in records)
    path.write_bytes(b"".join(map(b"".join, buffers)))


def _check_damaged(kind, folder, path, salvage):
    """Checksums show such damage, so a plain start either refuses or has lost nothing."""
    before = files(folder)
    try:
        held = reopen(kind, folder, salvage)
    except ReplayError as error:
        assert not salvage, "a salvage must get past any damage"
        assert_refused_as_damaged(error, path)
        assert files(folder) == before
    else:
        assert_as_written(kind, held)
        assert salvage or held == sound_files(kind)[1]


def _check_forged(kind, folder, path, salvage, code):
    """A faulty writer may have stored other steps, but its other records must spoil none."""
    before = files(folder)
    try:
        with np.errstate(all="ignore"):
            held = reopen(kind, folder, salvage, read=code not in STEP_RECORDS)
    except ReplayError as error:
        if code == Code.STATE and isinstance(error, InvalidInputError):
            assert "was stored with" in str(error)  # Its settings now read as other settings.
        elif code in (Code.SCHEMA, Code.WRITE_BACK) and isinstance(error, InvalidInputError):
            assert "don't fit" in str(error)
        elif code in (Code.SCHEMA, Code.STATE) and isinstance(error, LaterFormatError):
            assert "from a later format" in str(error)  # It now has a field that we don't know.
        else:
            assert not salvage, "a salvage must get past any damage"
            # The wrong record may only show once another file contradicts it.
            assert_refused_as_damaged(error, path.parent)
        assert files(folder) == before
    else:
        if code not in STEP_RECORDS:
            assert_as_written(kind, held, skip_mutable=code == Code.WRITE_BACK)


def assert_refused_as_damaged(error, path):
    assert type(error) is ReplayError, repr(error)
    pattern = f"{re.escape(str(path))}.* is (damaged|cut short|missing).*--salvage"
    assert re.match(pattern, str(error), re.DOTALL), str(error)
