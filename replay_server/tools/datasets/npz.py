"""Plain items as a .npz file, written and read a block at a time."""

import collections
import contextlib
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from rich.progress import Progress

from replay_common import limits
from replay_common.arrays import ITEM_SIZES, Array
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.nests import Nest, fields_of, infer, unflatten
from replay_common.schema import Schema
from replay_server.tools.datasets import layout
from replay_server.tools.datasets.dataset import Dataset, Piece, parsing
from replay_server.tools.datasets.spool import Spool

_RESERVED = _MANIFEST, _PRIORITIES = "__replay_server__", "__priorities__"
_BLOCK_BYTES = 8 * limits.MIB
_PRIORITY_BYTES = 8  # so even an item of no bytes takes room
_MAX_MANIFEST_BYTES = 64 * limits.MIB


def _names(nest: Nest, prefix: str = "") -> Iterator[str]:
    """Each field's array. At the top, what has no key is named as `np.savez` would name it."""
    if isinstance(nest, Field):
        yield prefix.removesuffix("/") or "arr_0"
        return
    names = [f"{'' if prefix else 'arr_'}{number}" for number in range(len(nest.children))]
    if layout.is_keyed(nest):
        names = layout.safe_names(nest.keys, reserved=_RESERVED)
    for name, child in zip(names, nest.children, strict=True):
        yield from _names(child, f"{prefix}{name}/")


def _blocks(count: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """The first row and the length of each."""
    most = max(_BLOCK_BYTES // max(row_bytes, _PRIORITY_BYTES), 1)
    return ((start, min(most, count - start)) for start in range(0, count, most))


def write(spool: Spool, path: Path, progress: Progress) -> None:
    columns = {_PRIORITIES: spool.priorities} if spool.priorities else {}
    columns.update(zip(_names(spool.schema.parts["item"]), spool.columns, strict=True))
    size = sum(column.field.row_bytes for column in columns.values()) * spool.steps
    task = progress.add_task("Writing", total=size)
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open(f"{_MANIFEST}.npy", "w") as file:
            np.save(file, layout.write_manifest(spool.schema))
        for name, column in columns.items():
            field = column.field
            header = {
                "descr": layout.stored_dtype(field).str,
                "fortran_order": False,
                "shape": (spool.steps, *field.shape),
            }
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array_header_1_0(file, header)
                for start, length in _blocks(spool.steps, field.row_bytes):
                    file.write(column.read([start], [length]).tobytes())
                    progress.advance(task, length * field.row_bytes)
            column.path.unlink()  # so the disk never holds everything twice


class _Member:
    """An array in an archive, to be read from its first row to its last."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self._file = archive.open(entry)
        first_version = npy.read_magic(self._file) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        self.shape, self._by_columns, self.dtype = read_header(self._file)
        if self.dtype.name not in ITEM_SIZES:
            raise InvalidInputError(f"expected numbers or bools, got dtype {self.dtype}")
        if not self.shape:
            raise InvalidInputError("expected a row for each item, got a scalar")
        self.row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        size = entry.file_size - self._file.tell()
        if min(self.shape) < 0 or size != self.shape[0] * self.row_bytes:
            raise ValueError(f"{size:,} bytes are no {self.dtype} array of shape {self.shape}")
        self._whole: Array | None = None

    def read(self, start: int, length: int) -> Array:
        if not self._by_columns:
            data = self._file.read(length * self.row_bytes)
            return np.ndarray((length, *self.shape[1:]), self.dtype, data)
        if self._whole is None:  # in Fortran order, each row is spread over all of it
            self._whole = np.ndarray(self.shape, self.dtype, self._file.read(), order="F")
        return self._whole[start : start + length]


@contextlib.contextmanager
def read(path: Path, table_schema: Schema | None, progress: Progress) -> Iterator[Dataset]:
    with parsing("the .npz file"):
        archive = zipfile.ZipFile(path)
    with archive:
        entries = _entries(archive)
        schema = _read_manifest(archive, entries.pop(_MANIFEST)) if _MANIFEST in entries else None
        members = {}
        for name, entry in entries.items():
            with parsing(f"array {name!r}"):
                members[name] = _Member(archive, entry)
        count = _count(members)
        priorities = members.pop(_PRIORITIES, None)
        nest, names = _match(members, schema, table_schema)

        def pieces() -> Iterator[Piece]:
            _verify(archive, progress)
            for start, length in _blocks(count, sum(each.row_bytes for each in members.values())):
                name = f"items {start:,} to {start + length - 1:,}"
                with parsing(name):
                    arrays = [members[each].read(start, length) for each in names]
                    data = unflatten(nest, map(layout.from_stored, fields_of(nest), arrays))
                    given = priorities.read(start, length) if priorities else None
                yield Piece(name, length, data, given)

        yield Dataset(count, pieces(), set())


def _entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    most = limits.MAX_FIELDS + len(_RESERVED)
    limits.within("arrays in one file", len(archive.infolist()), most)
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    for name, times in collections.Counter(names).items():
        if times > 1:
            raise InvalidInputError(f"it has {times} arrays named {name!r}")
    return dict(zip(names, archive.infolist(), strict=True))


def _read_manifest(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Schema:
    with parsing(f"array {_MANIFEST!r}"), archive.open(entry) as file:
        limits.within("bytes", entry.file_size, _MAX_MANIFEST_BYTES)
        schema = layout.read_manifest(npy.read_array(file).item())
        if schema.episodic:
            raise InvalidInputError("it describes episodes, not plain items")
        return schema


def _count(members: dict[str, _Member]) -> int:
    if not members.keys() - {_PRIORITIES}:
        raise InvalidInputError("it has no arrays")
    names = {member.shape[0]: name for name, member in members.items()}
    if len(names) > 1:
        rows = ", ".join(f"{name!r} has {count:,}" for count, name in names.items())
        raise InvalidInputError(f"every array needs a row for each item, but {rows}")
    return next(iter(names))


def _match(
    members: dict[str, _Member], manifest: Schema | None, table_schema: Schema | None
) -> tuple[Nest, list[str]]:
    """How the items are nested, and each field's array."""
    if known := manifest or table_schema:
        nest = known.parts["item"]
        names = list(_names(nest))
        if members.keys() == set(names):
            return nest, names
        if manifest or members.keys() != set(getattr(nest, "keys", ())):
            whose = f"its {_MANIFEST!r}" if manifest else "the table"
            raise InvalidInputError(f"{whose} calls for the arrays {names}; got {list(members)}")
    empty = {name: np.empty((0, *each.shape[1:]), each.dtype) for name, each in members.items()}
    item: object = empty
    if list(empty) == [f"arr_{number}" for number in range(len(empty))]:
        item = tuple(empty.values()) if len(empty) > 1 else empty["arr_0"]
    return Schema({"item": infer(item, "item", batched=True)}).parts["item"], list(members)


def _verify(archive: zipfile.ZipFile, progress: Progress) -> None:
    """An array's checksum comes at its end, which is too late for rows that were sent already."""
    task = progress.add_task("Checking", total=sum(each.file_size for each in archive.infolist()))
    for entry in archive.infolist():
        with parsing(f"array {entry.filename.removesuffix('.npy')!r}"), archive.open(entry) as file:
            while data := file.read(_BLOCK_BYTES):
                progress.advance(task, len(data))
    progress.remove_task(task)
