"""A shard's folder in the data directory: its format, its lock, and a folder for each table."""

import contextlib
import fcntl
import hashlib
import json
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from replay_common.errors import InvalidInputError, ReplayError
from replay_server.config import ShardConfig
from replay_server.core.queue.queue import Queue
from replay_server.core.table import TableShard
from replay_server.storage.change_log import ChangeLog
from replay_server.storage.disk_log import DiskLog
from replay_server.storage.files import FORMAT, LaterFormatError, sync_path
from replay_server.storage.queue.log import QueueLog
from replay_server.storage.queue.restore import QueueRestore
from replay_server.storage.restore import Restore
from replay_server.storage.ring.log import RingLog
from replay_server.storage.ring.rebuild import Fit
from replay_server.storage.ring.restore import RingRestore

log = logging.getLogger("replay_server")

_LABEL = "shard.json"


def prepare_for_local_shards(root: Path, shards: int, salvage: bool) -> None:
    """Where one server runs them all, their folders are made together, and none may be missing."""
    folders = [root / f"shard-{index}" for index in range(shards)]
    with _explained(root):
        labels = _checked_labels(root, shards)
        for folder in folders:
            if labels and not folder.exists():
                _missing(folder, salvage)
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)


@contextlib.asynccontextmanager
async def open_directory(
    config: ShardConfig, tables: Sequence[TableShard | Queue], fit: Fit
) -> AsyncIterator[list[ChangeLog]]:
    """Restores the tables, numbers this start's keys, and gives each table its storage."""
    async with contextlib.AsyncExitStack() as stack:
        change_logs: list[ChangeLog] = [ChangeLog() for _ in tables]
        if config.data_dir is None:
            for table in tables:
                _begin_keys(table)
        else:
            with _explained(config.data_dir):
                folder = stack.enter_context(_claimed(config, config.data_dir))
                change_logs = await _restore(folder, config, tables, fit, stack)
        yield change_logs


@contextlib.contextmanager
def _explained(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReplayError(f"can't use data_dir {root}: {error}") from None


def _missing(folder: Path, salvage: bool) -> None:
    if not salvage:
        raise ReplayError(
            f"{folder} is missing. Nothing was changed. Put it back, or start without its steps "
            f"with --salvage (salvage=True)"
        )
    log.warning("%s is missing; going on without its steps", folder)


async def _restore(
    folder: Path,
    config: ShardConfig,
    tables: Sequence[TableShard | Queue],
    fit: Fit,
    stack: contextlib.AsyncExitStack,
) -> list[ChangeLog]:
    paths = [folder / _folder_name(table.spec.name) for table in tables]
    for other in sorted(set(folder.glob("table-*")) - set(paths)):
        log.warning("%s holds a table that is not being served; it is left as it is", other)
    label = json.loads((folder / _LABEL).read_bytes())
    known = set(label.get("tables", ()))
    for path in paths:
        if path.name in known and not (path.is_dir() and any(path.iterdir())):
            _missing(path, config.salvage)
    # Everything is read before anything is written, so that a refusal changes nothing.
    restores: list[tuple[Callable[..., DiskLog[Any]], Restore[Any, Any]]] = [
        (QueueLog, QueueRestore(path, table, config.salvage))
        if isinstance(table, Queue)
        else (RingLog, RingRestore(path, table, config.salvage, fit))
        for path, table in zip(paths, tables, strict=True)
    ]
    for _, restore in restores:
        if restore.directory.exists():
            restore.run()
    if label["format"] < FORMAT:  # before any file gets what an earlier release can't read
        _write_label(folder, config, sorted(known))
    change_logs: list[ChangeLog] = []
    for make_log, restore in restores:
        restore.directory.mkdir(exist_ok=True)
        _begin_keys(restore.table)
        change_logs.append(change_log := make_log(restore, config.fsync))
        stack.push_async_callback(change_log.close)
        await change_log.start()
    sync_path(folder)
    if (names := known | {path.name for path in paths}) != known:
        _write_label(folder, config, sorted(names))
    return change_logs


def _begin_keys(table: TableShard | Queue) -> None:
    table.begin_keys(secrets.randbits(52), time.time_ns())


def _folder_name(name: str) -> str:
    """Safe and distinct for any name, even where the file system ignores case."""
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"table-{re.sub(r'[^A-Za-z0-9]+', '_', name)[:40]}-{digest}"


@contextlib.contextmanager
def _claimed(config: ShardConfig, root: Path) -> Iterator[Path]:
    labels = _checked_labels(root, len(config.peers))
    folder = root / f"shard-{config.index}"
    if labels and not folder.exists():  # which is right only if shards share the directory
        log.warning(
            "%s is new, and starts empty, beside %s: is the shard's index right?",
            folder,
            labels[0].parent.name,
        )
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ReplayError(
                f"{folder} is in use by another server, which holds its lock"
            ) from None
        if not (folder / _LABEL).exists():
            _write_label(folder, config, [])
            sync_path(root)
        yield folder


def _write_label(folder: Path, config: ShardConfig, tables: list[str]) -> None:
    label = {"format": FORMAT, "shard": config.index, "shards": len(config.peers), "tables": tables}
    new = folder / f"{_LABEL}.new"
    new.write_text(json.dumps(label))
    sync_path(new)
    new.replace(folder / _LABEL)


def _checked_labels(root: Path, shards: int) -> list[Path]:
    labels = sorted(root.glob(f"shard-*/{_LABEL}"))
    for label in labels:
        _check_label(label, shards)
    return labels


def _check_label(path: Path, shards: int) -> None:
    try:
        label = json.loads(path.read_bytes())
        version, index, stored = label["format"], label.get("shard"), label.get("shards")
    except (ValueError, KeyError, TypeError):
        raise ReplayError(
            f"{path} is damaged. If the number of shards has not changed, delete it and start "
            f"again: it holds no data"
        ) from None
    if version not in range(1, FORMAT + 1):
        raise LaterFormatError(path, f"is in format {version}")
    if stored != shards:
        raise InvalidInputError(
            f"{path.parent.parent} was stored with {stored} shards, and can't be opened with "
            f"{shards} shards. Nothing was changed: go back to {stored}, or use another data_dir"
        )
    if path.parent.name != f"shard-{index}":
        raise ReplayError(f"{path.parent} holds shard {index}: give it back its name")
