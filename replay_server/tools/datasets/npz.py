"""Plain items or episodes as a .npz file."""

import collections
import contextlib
import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from rich.progress import Progress

from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_common.field_types import FieldTypes
from replay_common.fields import Field
from replay_common.nests import Nest, child_path, unflatten
from replay_common.ragged import Ragged
from replay_common.schema import Schema
from replay_common.steps import TERMINATED, TRUNCATED
from replay_common.variable_fields import VariableField
from replay_server.tools.datasets import layout, npz_arrays
from replay_server.tools.datasets.dataset import Dataset, Portion, parsing
from replay_server.tools.datasets.episodes import SpooledEpisodes
from replay_server.tools.datasets.npz_arrays import ArrayReader, Member, PairReader, pair_of
from replay_server.tools.datasets.spool import Column, Spool, Stretch

_RESERVED = MANIFEST, _PRIORITIES = "__replay_server__", "__priorities__"
_EPISODES = (  # each has a row for each episode
    Field("episodes/length", "int64", ()),
    Field("episodes/terminated", "bool", ()),
    Field("episodes/truncated", "bool", ()),
)
_MOST_ARRAYS = 2 * limits.MAX_FIELDS + len(_RESERVED) + len(_EPISODES)  # of a table, or a stage
_MAX_MANIFEST_BYTES = 64 * limits.MIB
_NO_TYPES = FieldTypes((), (), 0)

_Manifest = Schema | layout.StageSchemas


def array_names(nest: Nest, prefix: str = "") -> Iterator[str]:
    """Each field's array. At the top, what has no key is named as `np.savez` would name it."""
    if isinstance(nest, Field):
        yield prefix.removesuffix("/") or "arr_0"
        return
    names = [f"{'' if prefix else 'arr_'}{number}" for number in range(len(nest.children))]
    if layout.is_keyed(nest):
        names = layout.safe_names(nest.keys, reserved=_RESERVED)
    for name, child in zip(names, nest.children, strict=True):
        yield from array_names(child, f"{prefix}{name}/")


def _all_names(schema: Schema) -> list[str]:
    return [
        name
        for part, nest in schema.parts.items()
        for name in array_names(nest, f"{part}/" if schema.episodic else "")
    ]


def write(spool: Spool, episodes: SpooledEpisodes | None, path: Path, progress: Progress) -> None:
    def rows(of_obs: bool) -> Iterator[Stretch]:
        if episodes is None:
            yield 0, spool.steps
        for episode in episodes or ():
            yield from episode.rows(of_obs)

    columns: dict[str, Column] = {_PRIORITIES: spool.priorities} if spool.priorities else {}
    columns.update(zip(_all_names(spool.schema), spool.columns, strict=True))
    task = progress.add_task("Writing", total=sum(each.nbytes for each in columns.values()))
    advance = functools.partial(progress.advance, task)
    obs_columns = spool.columns[: spool.schema.obs_fields]
    with zipfile.ZipFile(path, "w") as archive:
        save(archive, MANIFEST, layout.write_manifest(spool.schema, is_new=episodes is not None))
        if episodes is not None:
            _write_episodes(archive, episodes)
        for name, column in columns.items():
            its_rows = functools.partial(rows, column in obs_columns)
            npz_arrays.write_column(archive, name, column, its_rows, advance)
            column.delete()  # so the disk never holds everything twice
    progress.update(task, total=1, completed=1)  # the total was an estimate


def _write_episodes(archive: zipfile.ZipFile, episodes: SpooledEpisodes) -> None:
    facts = ((each.steps, each.exported_ending) for each in episodes)
    lengths, endings = np.fromiter(facts, np.dtype((np.int64, 2))).T
    arrays = lengths, endings & TERMINATED != 0, endings & TRUNCATED != 0
    for field, array in zip(_EPISODES, arrays, strict=True):
        save(archive, field.path, array)


def save(archive: zipfile.ZipFile, name: str, value: Array | str) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        np.save(file, value)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, _Manifest | None, dict[str, Member]]]:
    """The archive, its manifest, and its other arrays."""
    with parsing("the .npz file"):
        archive = zipfile.ZipFile(path)
    with archive:
        entries = _entries(archive)
        manifest = _read_manifest(archive, entries.pop(MANIFEST)) if MANIFEST in entries else None
        stages = len(manifest) if isinstance(manifest, dict) else 1
        limits.within("arrays in one file", len(archive.infolist()), stages * _MOST_ARRAYS)
        members = {}
        for name, entry in entries.items():
            with parsing(f"array {name!r}"):
                members[name] = Member(archive, entry)
        yield archive, manifest, members


@contextlib.contextmanager
def read(
    path: Path, table_schema: Schema | None, types: FieldTypes, progress: Progress
) -> Iterator[Dataset]:
    """The table's schema or types say what a file without a manifest holds."""
    with opened(path) as (archive, manifest, members):
        if isinstance(manifest, dict):
            raise InvalidInputError(
                f"it is a queue's export, whose groups have no place in another kind of table: "
                f"import it into a queue with the stages {list(manifest)}"
            )
        if not members.keys() - {_PRIORITIES}:
            raise InvalidInputError("it has no arrays")
        priorities = members.pop(_PRIORITIES, None)
        index = _take_index(members) if manifest and manifest.episodic else None
        schema, readers = _match(members, manifest, table_schema, types)
        counts = {reader.name: reader.count for reader in readers}
        counts |= {_PRIORITIES: priorities.count} if priorities else {}
        if index is None:
            steps, portions = _count_items(counts), _items(schema, readers, priorities)
        else:
            steps = _count_steps(counts, schema.obs_fields, index[0])
            portions = _episodes(schema, readers, priorities, index)

        def checked() -> Iterator[Portion]:
            for reader in readers:
                if reader.field.varies:
                    npz_arrays.rehearse(reader)
            _verify(archive, progress)
            yield from portions

        yield Dataset(schema.episodic, steps, checked(), set())


def _items(
    schema: Schema, readers: list[ArrayReader], priorities: Member | None
) -> Iterator[Portion]:
    start = 0
    for length in npz_arrays.block_lengths(readers):
        with parsing(name := f"items {start:,} to {start + length - 1:,}"):
            data = unflatten(schema.parts["item"], (reader.read(length) for reader in readers))
            given = priorities.read(length) if priorities else None
        yield Portion(name, length, data, given)
        start += length


def _episodes(
    schema: Schema, readers: list[ArrayReader], priorities: Member | None, index: list[Array]
) -> Iterator[Portion]:
    for number, (length, terminated, truncated) in enumerate(zip(*index, strict=True)):
        with parsing(name := f"episode {number}"):
            steps, last = int(length), np.arange(length) == length - 1
            values = iter([r.read(steps + (n < schema.obs_fields)) for n, r in enumerate(readers)])
            data = {part: unflatten(nest, values) for part, nest in schema.parts.items()}
            data.update(terminated=last & terminated, truncated=last & truncated)
            given = priorities.read(steps) if priorities else None
        yield Portion(name, steps, data, given)


def _take_index(members: dict[str, Member]) -> list[Array]:
    """The arrays of `_EPISODES`."""
    index: list[Array] = []
    for field in _EPISODES:
        if (member := members.pop(field.path, None)) is None:
            raise InvalidInputError(f"it describes episodes, but lacks the array {field.path!r}")
        with parsing(f"array {field.path!r}"):
            count = len(index[0]) if index else member.count
            index.append(field.conform(member.read(member.count), (count,)))
    return index


def _entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    for name, times in collections.Counter(names).items():
        if times > 1:
            raise InvalidInputError(f"it has {times} arrays named {name!r}")
    return dict(zip(names, archive.infolist(), strict=True))


def _read_manifest(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> _Manifest:
    with parsing(f"array {MANIFEST!r}"), archive.open(entry) as file:
        limits.within("bytes", entry.file_size, _MAX_MANIFEST_BYTES)
        text = npy.read_array(file).item()
        return layout.read_queue_manifest(text) or layout.stored_schema(layout.read_manifest(text))


def _count_steps(counts: dict[str, int], obs_fields: int, lengths: Array) -> int:
    if lengths.min(initial=1) < 1:
        raise InvalidInputError(f"array {_EPISODES[0].path!r}: an episode needs at least one step")
    steps = sum(lengths.tolist())
    for number, (name, count) in enumerate(counts.items()):
        if count != (needed := steps + len(lengths) * (number < obs_fields)):
            raise InvalidInputError(
                f"the lengths don't add up: {_EPISODES[0].path!r} calls for {needed:,} rows of "
                f"{name!r}, which has {count:,}"
            )
    return int(steps)


def _count_items(counts: dict[str, int]) -> int:
    names = {count: name for name, count in counts.items()}
    if len(names) > 1:
        rows = ", ".join(f"{name!r} has {count:,}" for count, name in names.items())
        raise InvalidInputError(f"every array needs a row for each item, but {rows}")
    return next(iter(names))


def _match(
    members: dict[str, Member], manifest: Schema | None, table: Schema | None, types: FieldTypes
) -> tuple[Schema, list[ArrayReader]]:
    """How the values are nested, and a reader for each field."""
    known = manifest or (layout.stored_schema(table) if table and not table.episodic else None)
    if known:
        names = _all_names(known)
        arrays = arrays_for(known, names, members)
        if members.keys() == set(arrays):
            return known, readers_for(known, names, members)
        if manifest or members.keys() != set(getattr(known.parts["item"], "keys", ())):
            whose = f"its {MANIFEST!r}" if manifest else "the table"
            raise InvalidInputError(f"{whose} calls for the arrays {arrays}; got {list(members)}")
    examples = dict(_examples(members, types))
    limits.within("arrays in one file", len(examples), limits.MAX_FIELDS)
    item: object = examples
    if list(examples) == [f"arr_{number}" for number in range(len(examples))]:
        item = tuple(examples.values()) if len(examples) > 1 else examples["arr_0"]
    schema = Schema({"item": _NO_TYPES.infer(item, "item", batched=True)})
    return schema, readers_for(schema, list(examples), members)


def arrays_for(schema: Schema, names: list[str], members: dict[str, Member]) -> list[str]:
    """Those that the file must have, for fields with these names."""
    return [
        array
        for name, field in zip(names, schema.fields, strict=True)
        for array in (pair_of(name) if field.varies and name not in members else [name])
    ]


def _examples(members: dict[str, Member], types: FieldTypes) -> Iterator[tuple[str, object]]:
    """A batch like each field's. Two arrays are one field only if the table calls that ragged."""
    for name, member in members.items():
        empty, stem = np.empty((0, *member.shape[1:]), member.dtype), name.rpartition("/")[0]
        pair = pair_of(stem)
        is_pair = name in pair and members.keys() >= set(pair) and stem not in members
        if not is_pair or not types.is_ragged(child_path("item", stem)):
            yield name, np.zeros(1, member.dtype.kind) if member.has_strings else empty
        elif name == pair[0]:
            yield stem, Ragged([empty])


def readers_for(schema: Schema, names: list[str], members: dict[str, Member]) -> list[ArrayReader]:
    def reader(field: Field, name: str) -> ArrayReader:
        if name in members:
            return ArrayReader(field, name, members[name])
        assert isinstance(field, VariableField)
        return PairReader(field, name, *map(members.__getitem__, pair_of(name)))

    return list(map(reader, schema.fields, names))


def _verify(archive: zipfile.ZipFile, progress: Progress) -> None:
    """An array's checksum comes at its end, which is too late for rows that were sent already."""
    task = progress.add_task("Checking", total=sum(each.file_size for each in archive.infolist()))
    for entry in archive.infolist():
        with parsing(f"array {entry.filename.removesuffix('.npy')!r}"), archive.open(entry) as file:
            while data := file.read(npz_arrays.BLOCK_BYTES):
                progress.advance(task, len(data))
    progress.remove_task(task)
