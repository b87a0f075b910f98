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
from replay_server.storage.records import FORMAT, LaterFormatError
from replay_server.storage.replay import Fit
from replay_server.storage.restore import Restore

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
    config: ShardConfig, states: list[TableState], fit: Fit
) -> AsyncIterator[list[Disk]]:
    """Restores the tables, numbers this start's keys, and gives each table its storage."""
    async with contextlib.AsyncExitStack() as stack:
        disks: list[Disk] = [Disk() for _ in states]
        if config.data_dir is None:
            for state in states:
                _begin_keys(state)
        else:
            with _explained(config.data_dir):
                folder = stack.enter_context(_claimed(config, config.data_dir))
                disks = await _restore(folder, config, states, fit, stack)
        yield disks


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
    states: list[TableState],
    fit: Fit,
    stack: contextlib.AsyncExitStack,
) -> list[Disk]:
    paths = [folder / _folder_name(state.spec.name) for state in states]
    for other in sorted(set(folder.glob("table-*")) - set(paths)):
        log.warning("%s holds a table that is not being served; it is left as it is", other)
    label = json.loads((folder / _LABEL).read_bytes())
    known = set(label.get("tables", ()))
    for path in paths:
        if path.name in known and not (path.is_dir() and any(path.iterdir())):
            _missing(path, config.salvage)
    # Everything is read before anything is written, so that a refusal changes nothing.
    restores = [
        Restore(path, state, config.salvage, fit) for path, state in zip(paths, states, strict=True)
    ]
    for restore in restores:
        if restore.directory.exists():
            restore.run()
    if label["format"] < FORMAT:  # before any file gets what an earlier release can't read
        _write_label(folder, config, sorted(known))
    disks: list[Disk] = []
    for restore in restores:
        restore.directory.mkdir(exist_ok=True)
        _begin_keys(restore.state)
        disks.append(disk := DurableDisk(restore, config.fsync))
        stack.push_async_callback(disk.close)
        await disk.start()
    sync_path(folder)
    if (tables := known | {path.name for path in paths}) != known:
        _write_label(folder, config, sorted(tables))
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
