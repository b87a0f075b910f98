"""The cluster that is copied: checked to be whole, and kept from starting meanwhile."""

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from replay_common.errors import InvalidInputError, ReplayError
from replay_server.catalogue import Catalogue, Saved
from replay_server.resharding.locks import holding
from replay_server.storage import going_back, labels
from replay_server.storage.catalogue import CATALOGUE, read_catalogue
from replay_server.storage.checkpoints import MANIFEST
from replay_server.storage.directory import FIRST_WITH_CATALOGUE


@dataclass
class Source:
    folders: list[Path]  # one for each shard
    saved: Saved  # all that any of them had heard


@contextlib.contextmanager
def opened(root: Path) -> Iterator[Source]:
    """`root` is a data directory or a checkpoint's folder."""
    with contextlib.ExitStack() as locks:
        folders = _shard_folders(root)
        for folder in folders:
            if (lock := folder / labels.LOCK).exists():
                refusal = (
                    f"{folder} is in use by a server, which holds its lock. Stop the cluster, or "
                    f"take a checkpoint and reshard that"
                )
                locks.enter_context(holding(lock, shared=True, refusal=refusal))
            _check_files(folder)
        yield Source(folders, _merged_catalogues(root, folders))


def _shard_folders(root: Path) -> list[Path]:
    labels.check_not_resharding(root)
    for note in root.glob("restoring-*"):
        raise ReplayError(
            f"the restore of {note.read_text()} into {root} was interrupted. Start its server "
            f"with that restore (--restore) again, which finishes it, or reshard the checkpoint"
        )
    shards = _count_shards(root)
    folders = [labels.shard_folder(root, index) for index in range(shards)]
    if any((folder / MANIFEST).exists() for folder in folders):
        going_back.checked_id(root, range(shards), shards)
    labels.checked_labels(root, shards)
    for folder in folders:
        if not (label := folder / labels.LABEL).exists():
            raise InvalidInputError(
                f"{root} has {shards} shards, but {label if folder.exists() else folder} is "
                f"missing. Bring every shard's folder there, from every host"
            )
    return folders


def _count_shards(root: Path) -> int:
    for label in sorted(root.glob(f"shard-*/{labels.LABEL}")):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return max(int(json.loads(label.read_bytes())["shards"]), 1)
        return 1  # `checked_labels` says what is wrong with it
    raise InvalidInputError(
        f"{root} is neither a data directory nor a checkpoint's folder: it has no "
        f"shard-0/{labels.LABEL}"
    )


def _check_files(folder: Path) -> None:
    """A table that was dropped may be gone while the label still lists it."""
    version, tables = labels.read_label(folder)
    if (saved := read_catalogue(folder)) is None and tables and version >= FIRST_WITH_CATALOGUE:
        labels.missing(folder / CATALOGUE, salvage=False)
    dropped = {labels.table_folder(*each) for each in (saved or Saved()).dropped.items()}
    for path in (folder / name for name in sorted(tables - dropped)):
        if not (path.is_dir() and any(path.iterdir())):
            labels.missing(path, salvage=False)


def _merged_catalogues(root: Path, folders: list[Path]) -> Saved:
    each = [read_catalogue(folder) or Saved() for folder in folders]
    if len({saved.catalogue.timeline for saved in each}) > 1:
        raise InvalidInputError(
            f"the shards in {root} don't belong together: some were restored from a checkpoint or "
            f"resharded, and others were not. Bring the folders of one cluster there"
        )
    return Saved(
        catalogue=functools.reduce(Catalogue.merged, (saved.catalogue for saved in each)),
        configured={name: table for saved in each for name, table in saved.configured.items()},
    )
