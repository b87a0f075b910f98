"""A shard's folder in the data directory: its format, its lock, and a folder for each table."""

import contextlib
import fcntl
import hashlib
import json
import logging
import re
import secrets
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from replay_client import InvalidInputError, ReplayError
from replay_server.config import ShardConfig
from replay_server.core.state import TableState
from replay_server.storage.disk import Disk
from replay_server.storage.durable import DurableDisk
from replay_server.storage.layout import sync_path
from replay_server.storage.restore import Restore

log = logging.getLogger("replay_server")

FORMAT = 1
_LABEL = "shard.json"


@contextlib.asynccontextmanager
async def open_directory(
    config: ShardConfig, states: list[TableState]
) -> AsyncIterator[list[Disk]]:
    """Restores the tables, numbers this start's keys, and gives each table its storage."""
    async with contextlib.AsyncExitStack() as stack:
        disks: list[Disk] = [Disk() for _ in states]
        if config.data_dir is None:
            for state in states:
                _begin_keys(state)
        else:
            try:
                folder = stack.enter_context(_claimed(config, config.data_dir))
                disks = await _restore(folder, config, states, stack)
            except OSError as error:
                raise ReplayError(f"can't use data_dir {config.data_dir}: {error}") from None
        yield disks


async def _restore(
    folder: Path, config: ShardConfig, states: list[TableState], stack: contextlib.AsyncExitStack
) -> list[Disk]:
    paths = [folder / _folder_name(state.spec.name) for state in states]
    for other in sorted(set(folder.glob("table-*")) - set(paths)):
        log.warning("%s holds a table that is not being served; it is left as it is", other)
    # Everything is read before anything is written, so that a refusal changes nothing.
    restores = [
        Restore(path, state, config.salvage) for path, state in zip(paths, states, strict=True)
    ]
    for restore in restores:
        if restore.directory.exists():
            restore.run()
    disks: list[Disk] = []
    for restore in restores:
        restore.directory.mkdir(exist_ok=True)
        _begin_keys(restore.state)
        disks.append(disk := DurableDisk(restore, config.fsync))
        stack.push_async_callback(disk.close)
        await disk.start()
    sync_path(folder)
    return disks


def _begin_keys(state: TableState) -> None:
    first = state.inserted if state.keys.starts else state.evicted  # a salvage renumbers all
    state.keys.begin(state.evicted, first, secrets.randbits(52))


def _folder_name(table: str) -> str:
    """Safe and distinct for any name, even where the file system ignores case."""
    digest = hashlib.sha256(table.encode()).hexdigest()[:16]
    return f"table-{re.sub(r'[^A-Za-z0-9]+', '_', table)[:40]}-{digest}"


@contextlib.contextmanager
def _claimed(config: ShardConfig, root: Path) -> Iterator[Path]:
    shards = len(config.peers)
    for label in sorted(root.glob(f"shard-*/{_LABEL}")):
        _check_label(label, shards)
    folder = root / f"shard-{config.index}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ReplayError(
                f"{folder} is in use by another server, which holds its lock"
            ) from None
        if not (folder / _LABEL).exists():
            new = folder / f"{_LABEL}.new"
            new.write_text(json.dumps({"format": FORMAT, "shard": config.index, "shards": shards}))
            sync_path(new)
            new.replace(folder / _LABEL)
            sync_path(root)
        yield folder


def _check_label(path: Path, shards: int) -> None:
    try:
        label = json.loads(path.read_bytes())
        version, index, stored = label["format"], label.get("shard"), label.get("shards")
    except (ValueError, KeyError, TypeError):
        raise ReplayError(
            f"{path} is damaged. It holds only the format and the number of shards: if those "
            f"have not changed, delete it and start again"
        ) from None
    if version != FORMAT:
        raise ReplayError(
            f"{path} is in format {version}, and this version of replay-server reads format "
            f"{FORMAT}: upgrade it"
        )
    if stored != shards:
        raise InvalidInputError(
            f"{path.parent.parent} was stored with {stored} shards, and can't be opened with "
            f"{shards} shards. Nothing was changed: go back to {stored}, or use another data_dir"
        )
    if path.parent.name != f"shard-{index}":
        raise ReplayError(f"{path.parent} holds shard {index}: give it back its name")
