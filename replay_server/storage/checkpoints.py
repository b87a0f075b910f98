"""Checkpoints: `checkpoints/NAME/shard-I` is a shard's folder as it was, with a list of its files.

A shard first saves its part under `checkpoints/.unfinished`. The parts are moved to their name only
once every shard has one.
"""

import asyncio
import contextlib
import re
import shutil
import time
import urllib.parse
from collections.abc import AsyncIterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from replay_common.errors import InvalidInputError, ReplayError
from replay_server.storage import labels, layout
from replay_server.storage.files import sync_path

MANIFEST, RESTORED = "checkpoint.json", "restored"

_MAX_NAME_BYTES = 200  # leaves room for what a restore adds
_NOT_IN_NAMES = re.compile(r'^[. ]|[. ]$|[\x00-\x1f\x7f/\\%:*?"<>|]')  # on some file system
_ID = re.compile(r"[0-9A-Za-z]{1,64}")
_ABANDONED_AFTER = 3600  # seconds, for a part whose admin has not come back to finish it


class Part(BaseModel):
    """One shard's. It is in the file `checkpoint.json`."""

    id: str
    time: float
    shards: int
    files: dict[str, int]  # with their sizes


def folder_name(name: str) -> str:
    """The name itself, with escapes such as %2F for whatever a file system would read otherwise."""
    escaped = _NOT_IN_NAMES.sub(lambda found: f"%{ord(found[0]):02X}", name)
    if not name or len(escaped.encode(errors="replace")) > _MAX_NAME_BYTES:
        raise InvalidInputError(
            f"a checkpoint's name takes from 1 to {_MAX_NAME_BYTES} bytes; got {name[:300]!r}"
        )
    return escaped


def read_part(folder: Path) -> Part:
    """Raises unless every file is there, at its size."""
    try:
        part = Part.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValidationError):
        lacking = folder / MANIFEST if folder.is_dir() else folder
        raise _incomplete(folder, f"{lacking} is missing or damaged") from None
    for name, size in part.files.items():
        if not (path := folder / name).is_file():
            raise _incomplete(folder, f"{path} is missing")
        if (found := path.stat().st_size) != size:
            raise _incomplete(folder, f"{path} has {found:,} bytes, and should have {size:,}")
    return part


def _incomplete(folder: Path, why: str) -> InvalidInputError:
    return InvalidInputError(
        f"the checkpoint {folder.parent} is incomplete: {why}. Nothing was changed"
    )


class Checkpoints:
    """One shard's parts. Other shards may keep theirs in the same folders."""

    def __init__(self, root: Path, index: int, shards: int) -> None:
        self.root, self._index, self._shards = root / "checkpoints", index, shards
        self.shard_folder = labels.shard_folder(root, index)

    def folder(self, name: str) -> Path:
        return labels.shard_folder(self.root / folder_name(name), self._index)

    def parts(self) -> dict[str, Part | None]:
        """None for one that is incomplete."""
        found: dict[str, Part | None] = {}
        for path in self.root.glob(f"*/{self.shard_folder.name}"):
            with contextlib.suppress(OSError, ValueError):
                if self.folder(name := urllib.parse.unquote(path.parent.name)) == path:
                    found[name] = None
                    found[name] = read_part(path)
        return found

    def check_free(self, name: str) -> None:
        if self.folder(name).exists():
            raise InvalidInputError(
                f"there is a checkpoint {name!r} already: remove it, or choose another name"
            )

    @contextlib.asynccontextmanager
    async def saving(self, name: str, id: str) -> AsyncIterator[Path]:
        """An empty folder for the part, which is deleted if that fails."""
        self.check_free(name)
        folder = self.unfinished(id)
        try:
            await asyncio.to_thread(self._make_empty, folder)  # A busy disk would hold up draws.
            yield folder
        except BaseException as error:
            await asyncio.to_thread(self.abandon, id)
            if isinstance(error, OSError):
                raise ReplayError(
                    f"shard {self._index} can't save checkpoint {name!r}: {error}"
                ) from None
            raise

    def _make_empty(self, folder: Path) -> None:
        for other in folder.parent.glob(f"*-{self.shard_folder.name}"):
            if other == folder or other.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                shutil.rmtree(other)
        folder.mkdir(parents=True)

    def seal(self, folder: Path, id: str) -> Part:
        """Lists the files of a shard's folder, which makes it a part."""
        for spare in folder.glob("*.new"):
            spare.unlink()
        paths = [*folder.glob("*"), *folder.glob("table-*/*")]
        unlisted = MANIFEST, RESTORED, labels.LOCK, layout.SYNCED, layout.NEW_SNAPSHOT
        files = {
            path.relative_to(folder).as_posix(): path.stat().st_size
            for path in sorted(paths)
            if path.is_file() and path.name not in unlisted
        }
        part = Part(id=id, time=time.time(), shards=self._shards, files=files)
        (folder / MANIFEST).write_text(part.model_dump_json(indent=1))
        for path in folder / MANIFEST, folder, folder.parent:
            sync_path(path)
        return part

    def check_saved(self, id: str) -> None:
        if not (self.unfinished(id) / MANIFEST).exists():
            raise InvalidInputError(f"shard {self._index} has saved no part with the id {id!r}")

    def publish(self, name: str, id: str) -> None:
        if (part := self.unfinished(id)).exists() and not self.folder(name).exists():
            self.adopt(part, name)

    def adopt(self, folder: Path, name: str) -> None:
        """Moves a sealed folder to this name."""
        (target := self.folder(name)).parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)
        for path in target.parent, self.root, self.root.parent, folder.parent:
            sync_path(path)

    def abandon(self, id: str) -> None:
        shutil.rmtree(self.unfinished(id), ignore_errors=True)

    def remove(self, name: str) -> None:
        if (folder := self.folder(name)).exists():
            (folder / MANIFEST).unlink(missing_ok=True)  # first, so that it is no longer listed
            shutil.rmtree(folder)
        with contextlib.suppress(OSError):  # The last shard to get here succeeds.
            folder.parent.rmdir()

    def unfinished(self, id: str) -> Path:
        if not _ID.fullmatch(id):
            raise InvalidInputError("a checkpoint's id has from 1 to 64 letters and digits")
        return self.root / ".unfinished" / f"{id}-{self.shard_folder.name}"
