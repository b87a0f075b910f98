"""Puts a checkpoint in the place of a data directory's shards, before they start."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import shutil
import urllib.parse
from collections.abc import Collection
from pathlib import Path

from replay_common.errors import InvalidInputError, ReplayError
from replay_server.catalogue import Saved
from replay_server.storage import labels
from replay_server.storage.catalogue import read_catalogue, write_catalogue
from replay_server.storage.checkpoints import RESTORED, Checkpoints, folder_name, read_part
from replay_server.storage.copying import copy_table, link
from replay_server.storage.files import sync_path
from replay_server.storage.weights import WEIGHTS

log = logging.getLogger("replay_server")

_NAME_KEPT = 40  # characters of a checkpoint's name, in the name of what it replaces


def go_back(
    root: Path, given: str, indexes: Collection[int], shards: int, configured: Collection[str]
) -> None:
    """`given` is a checkpoint's name or folder. `configured` names the config's tables.

    If it is interrupted, `check_not_going_back` refuses, and another call finishes the work.
    """
    with labels.explained(root), contextlib.ExitStack() as stack:
        # Judged by the name, which a later checkpoint may have by now.
        due = [index for index in indexes if _restored(root, index) != given]
        source = _find(root, given, Checkpoints(root, min(indexes), shards)) if due else root
        id = checked_id(source, indexes, shards) if due else ""
        labels.checked_labels(root, shards)
        for index in due:
            (folder := labels.shard_folder(root, index)).mkdir(parents=True, exist_ok=True)
            stack.enter_context(labels.locked(folder))
        for index in due:  # All are copied first: if that fails, nothing has changed.
            log.info("shard %d: copying its part of %s", index, source)
            stack.callback(shutil.rmtree, staged := _staged(root, index), ignore_errors=True)
            _copy(
                labels.shard_folder(source, index), staged, _timeline(root, index, id), configured
            )
            _write(staged / RESTORED, json.dumps(given))
        for index in due:
            _write(_note(root, index), json.dumps(given))
        for index in due:
            _keep(Checkpoints(root, index, shards), source.name, id)
            _staged(root, index).rename(labels.shard_folder(root, index))
        sync_path(root)
        for index in indexes:
            _note(root, index).unlink(missing_ok=True)
        if not due:
            log.warning(
                "%s was restored from %r already, and goes on from where it stopped. To go back "
                "again, first start it once without restore",
                root,
                given,
            )


def check_not_going_back(root: Path, indexes: Collection[int]) -> None:
    """For a start without a restore. After it, the same checkpoint can be restored again."""
    with labels.explained(root):
        for index in indexes:
            if (note := _note(root, index)).exists():
                raise ReplayError(
                    f"the restore of {note.read_text()} into {root} was interrupted. Nothing is "
                    f"lost: start with that restore (--restore) again, which finishes it"
                )
        for index in indexes:
            if _restored(root, index):
                with labels.locked(folder := labels.shard_folder(root, index)):
                    (folder / RESTORED).unlink()
            if (staged := _staged(root, index)).exists():
                log.warning("a restore into %s was interrupted, and changed nothing", root)
                shutil.rmtree(staged)


def checked_id(source: Path, indexes: Collection[int], shards: int) -> str:
    """Of the checkpoint in this folder. Raises unless these shards' parts are whole."""
    ids = set()
    for index in indexes:
        part = read_part(labels.shard_folder(source, index))
        if part.shards != shards:
            raise InvalidInputError(
                f"the checkpoint {source} is of {part.shards} shards, and can't be restored to "
                f"{shards}. Nothing was changed: copy it with `replay-server reshard`"
            )
        ids.add(part.id)
    if len(ids) > 1:
        raise InvalidInputError(f"{source} has parts of different checkpoints. Nothing was changed")
    labels.checked_labels(source, shards)
    return ids.pop()


def _find(root: Path, given: str, checkpoints: Checkpoints) -> Path:
    with contextlib.suppress(InvalidInputError, UnicodeError):  # Not every path could be a name.
        if (named := checkpoints.root / folder_name(given)).is_dir():
            return named
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (never raises)
    if os.path.isdir(path):  # noqa: PTH112 (nor does this)
        return path.resolve()
    known = ", ".join(map(repr, sorted(checkpoints.parts())))[:2000] or "none"
    raise InvalidInputError(
        f"restore: {given!r} is neither a folder nor a checkpoint in {root}, which has {known}"
    )


def _timeline(root: Path, index: int, id: str) -> str:
    """It differs from the shard's present one, even if that began at the same checkpoint."""
    saved = read_catalogue(labels.shard_folder(root, index), salvage=True) or Saved()
    present = saved.catalogue.timeline
    return f"{present}+" if present.startswith(id) else id


def _staged(root: Path, index: int) -> Path:
    return root / f".restored-{index}"


def _note(root: Path, index: int) -> Path:
    """It is there while shards' folders are being replaced."""
    return root / f"restoring-{index}"


def _restored(root: Path, index: int) -> str | None:
    """The restore that the shard's last start was given."""
    path = labels.shard_folder(root, index) / RESTORED
    return str(json.loads(path.read_bytes())) if path.exists() else None


def _write(path: Path, text: str) -> None:
    path.write_text(text)
    sync_path(path)
    sync_path(path.parent)


def _copy(part: Path, target: Path, timeline: str, configured: Collection[str]) -> None:
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for folder in part.glob("table-*"):
        copy_table(folder, target / folder.name, {})
    if (part / WEIGHTS).exists():
        link(part / WEIGHTS, target / WEIGHTS)
    shutil.copyfile(part / labels.LABEL, target / labels.LABEL)
    sync_path(target / labels.LABEL)

    saved = read_catalogue(part) or Saved()
    # The checkpoints have changed since, so what was left to do about them no longer holds.
    tasks = {n: task for n, task in saved.catalogue.tasks.items() if task.kind == "delete"}
    catalogue = saved.catalogue.but(timeline=timeline, tasks=tasks)
    for name, table in saved.configured.items():  # Every table comes back, whatever the config.
        entry = catalogue.entry(name)
        is_saved = (part / labels.table_folder(name, entry.id)).exists()
        if is_saved and name not in configured and not entry.table:
            catalogue = catalogue.with_entry(name, entry.but(table=table))
    write_catalogue(target, saved.but(catalogue=catalogue))


def _keep(checkpoints: Checkpoints, name: str, id: str) -> None:
    """Makes the shard's folder a checkpoint. Every shard must come to the same name and id."""
    folder = checkpoints.shard_folder
    if not (folder / labels.LABEL).exists():
        return shutil.rmtree(folder)
    first = f"before-{urllib.parse.unquote(name)[:_NAME_KEPT]}"
    names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
    kept = next(each for each in names if not checkpoints.folder(each).exists())
    checkpoints.seal(folder, hashlib.sha256(f"{id} {kept}".encode()).hexdigest()[:32])
    checkpoints.adopt(folder, kept)
    log.warning("what %s held is kept as the checkpoint %r", folder, kept)
