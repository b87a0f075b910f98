"""A shard's folder in the data directory: its name, its label and its lock."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from replay_common.errors import InvalidInputError, ReplayError
from replay_server.storage.files import FORMAT, LaterFormatError, sync_path

log = logging.getLogger("replay_server")

LABEL, LOCK = "shard.json", "lock"
UNFINISHED_RESHARD = "unfinished-reshard"  # a folder in the data directory


def shard_folder(root: Path, index: int) -> Path:
    return root / f"shard-{index}"


def table_folder(name: str, id: int) -> str:
    """Safe and distinct for any name, even where the file system ignores case."""
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"table-{re.sub(r'[^A-Za-z0-9]+', '_', name)[:40]}-{digest}" + (f"-{id}" if id else "")


def prepare_for_local_shards(root: Path, shards: int, salvage: bool) -> None:
    """Where one server runs them all, their folders are made together, and none may be missing."""
    folders = [shard_folder(root, index) for index in range(shards)]
    with explained(root):
        labels = checked_labels(root, shards)
        for folder in folders:
            if labels and not folder.exists():
                missing(folder, salvage)
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def explained(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReplayError(f"can't use data_dir {root}: {error}") from None


def missing(path: Path, salvage: bool) -> None:
    if not salvage:
        raise ReplayError(
            f"{path} is missing. Nothing was changed. Put it back, or start without its steps "
            f"with --salvage (salvage=True)"
        )
    log.warning("%s is missing; going on without its steps", path)


_locks: set[IO[str]] = set()


def _close_locks() -> None:
    """In a forked child, or it would keep them even if its parent is killed."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    with (folder / LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ReplayError(
                f"{folder} is in use by another server, which holds its lock"
            ) from None
        _locks.add(lock)
        try:
            yield
        finally:
            _locks.remove(lock)
            fcntl.flock(lock, fcntl.LOCK_UN)  # which a child that has just been forked shares


@contextlib.contextmanager
def claimed(root: Path, index: int, shards: int) -> Iterator[Path]:
    labels, folder = checked_labels(root, shards), shard_folder(root, index)
    if labels and not folder.exists():  # which is right only if shards share the directory
        log.warning(
            "%s is new, and starts empty, beside %s: is the shard's index right?",
            folder,
            labels[0].parent.name,
        )
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if not (folder / LABEL).exists():
            write_label(folder, index, shards, [])
            sync_path(root)
        yield folder


def read_label(folder: Path) -> tuple[int, set[str]]:
    """Its format, and the folders of its tables."""
    label = json.loads((folder / LABEL).read_bytes())
    return label["format"], set(label.get("tables", ()))


def write_label(folder: Path, index: int, shards: int, tables: Iterable[str]) -> None:
    label = {"format": FORMAT, "shard": index, "shards": shards, "tables": sorted(tables)}
    new = folder / f"{LABEL}.new"
    new.write_text(json.dumps(label))
    sync_path(new)
    new.replace(folder / LABEL)


def check_not_resharding(root: Path) -> None:
    if (root / UNFINISHED_RESHARD).exists():
        raise ReplayError(
            f"{root} is unfinished: the reshard into it was interrupted, or is still running. "
            f"Run the same `replay-server reshard` again, or delete the folder"
        )


def checked_labels(root: Path, shards: int) -> list[Path]:
    check_not_resharding(root)
    labels = sorted(root.glob(f"shard-*/{LABEL}"))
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
            f"{shards} shards. Nothing was changed: go back to {stored}, or copy it with "
            f"`replay-server reshard`"
        )
    if path.parent.name != f"shard-{index}":
        raise ReplayError(f"{path.parent} holds shard {index}: give it back its name")
