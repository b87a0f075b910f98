"""A small queue's files, and what must hold however they are damaged."""

import asyncio
import functools
import tempfile
from pathlib import Path
from unittest import mock

from replay_client import InvalidInputError, ReplayError
from replay_common.leases import Ack, Take
from replay_server.core.queue import group
from replay_server.core.records import Code
from replay_server.storage.files import LaterFormatError
from tests.server.queue.play import Play
from tests.server.queue.rows import contents, queue_table, values_of
from tests.server.storage.damaged import assert_refused_as_damaged, change_a_file
from tests.server.storage.inline import files, serve_queue

TABLE = queue_table(order="priority", max_started=20)


@functools.cache
def sound_files():
    """The files by name, the queue that they hold, and the play that made them."""
    play = Play(TABLE, 1)

    async def make(folder):
        async with serve_queue(TABLE, folder, clock=play.clock) as served:
            await play.connect(served)
            for number in range(100):
                await play.act()
                if number == 45:
                    await served.changes._compactor.take_snapshot()
            await play.end_input()
            await play.hang_up()
            return contents(served.queue)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(group, "_PAGE_GROUPS", 4):
        held = asyncio.run(make(Path(folder)))
        return files(folder), held, play


def lay_out(folder):
    """Returns the queue's files: its journal, its snapshot, and the note of what was synced."""
    for name, data in sound_files()[0].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return sorted(folder.glob("shard-0/table-*/*"))


def reopen(folder, salvage=False, table=TABLE):
    async def run():
        async with serve_queue(table, folder, salvage) as served:
            return contents(served.queue)

    return asyncio.run(run())


def assert_own_rows(held):
    """Each group is held once, with the rows that it once had at that stage."""
    play, keys = sound_files()[2], []
    had = {(number, stage): rows for number, stage, rows in play.twin.history}
    for (stage, _), groups in held["groups"].items():
        for key, *_, values in groups:
            assert values == values_of(had[play.numbers[key], stage])
            keys.append(key)
    assert len(set(keys)) == len(keys), "a group is held twice"


async def drain(served):
    """Whatever the queue holds can be taken, and leaves nothing behind."""
    queue = served.queue
    served.release(list(queue.leases))
    for stage in reversed(range(len(queue.stages))):
        while queue.stages[stage].ready:
            lease = 2**40 + queue.changes % 2**40
            keys = (await served.take(lease, Take(stage, 50, 1), 0)).keys
            await served.ack(Ack(lease, keys, keep=keys != keys), 99)
    assert (queue.size, queue.bytes) == (0, 0)


def check_mutation(data):
    """Changes a file as `data` says, and checks a start on it."""
    if len(data) < 8:
        return
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        path, forged = change_a_file(lay_out(Path(folder)), data)
        asyncio.run(_check(Path(folder), path, bool(data[0] & 2), forged))


async def _check(folder, path, salvage, forged):
    """Checksums show damage. A faulty writer may have stored other rows, but breaks no shard."""
    before, has_opened = files(folder), False
    try:
        async with serve_queue(TABLE, folder, salvage) as served:
            has_opened = True
            if not forged:
                assert_own_rows(held := contents(served.queue))
                assert salvage or held == sound_files()[1]
            await drain(served)
    except ReplayError as error:
        if has_opened:
            raise
        if forged in (Code.STATE, Code.STAGE_SCHEMA) and type(error) is not ReplayError:
            assert isinstance(error, InvalidInputError | LaterFormatError)  # as other settings do
        elif not (forged and isinstance(error, LaterFormatError)):  # its schema has a new field
            assert not salvage, "a salvage must get past any damage"
            assert_refused_as_damaged(error, path.parent if forged else path)
        assert files(folder) == before
