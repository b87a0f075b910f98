"""The new data directory. No server starts on it until every shard's folder is in place."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from replay_common.errors import InvalidInputError
from replay_server.resharding.locks import holding
from replay_server.storage.files import sync_path
from replay_server.storage.labels import UNFINISHED_RESHARD


def check_target(root: Path, source: Path, source_folders: list[Path]) -> None:
    place, source = root.resolve(), source.resolve()
    own = [source / "checkpoints", *source_folders]
    if any(place.is_relative_to(folder.resolve()) for folder in own) or (
        place.parent == source and place.match("shard-*")
    ):
        raise InvalidInputError(f"{root} lies among the files of {source}: choose another folder")
    if not root.exists():
        return
    others = set(root.iterdir()) - {root / "lost+found"}  # which a new file system has
    if (root / UNFINISHED_RESHARD).is_dir() and not source.is_relative_to(place):
        others -= {root / UNFINISHED_RESHARD, *root.glob("shard-*")}
    if others:
        raise InvalidInputError(
            f"{root} is not empty, since it has {min(others).name}: choose a new or empty folder"
        )


@contextlib.contextmanager
def building(root: Path) -> Iterator[Path]:
    """A folder to make the shards' folders in. They move to `root` if the block ends well.

    Otherwise it stays, emptied, as the sign that `root` is not what it was meant to be.
    """
    (staging := root / UNFINISHED_RESHARD).mkdir(parents=True, exist_ok=True)
    with holding(staging, shared=False, refusal=f"another reshard is writing to {root}"):
        try:
            _delete_leftovers(root)
            sync_path(root)
            yield staging
            for folder in list(staging.iterdir()):
                folder.rename(root / folder.name)
            sync_path(root)
        except BaseException:
            with contextlib.suppress(OSError):
                _delete_leftovers(root)
            raise
        staging.rmdir()
        for folder in root, root.resolve().parent:
            sync_path(folder)


def _delete_leftovers(root: Path) -> None:
    for path in *(root / UNFINISHED_RESHARD).iterdir(), *root.glob("shard-*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
