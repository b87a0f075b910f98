"""A queue's groups as a .npz file.

Each stage that has groups has its rows under `STAGE/data/`, and the arrays of `_FACTS` beside them.
Groups are in the order of their keys, whatever the queue's order is: inserting them in that order,
over all stages, gives every group its old place at its own stage and at each later one.
"""

import contextlib
import functools
import itertools
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

from replay_client.reading import unpacked
from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.groups import Groups
from replay_common.nests import unflatten
from replay_common.schema import Schema
from replay_server.tools.datasets import layout, npz, npz_arrays
from replay_server.tools.datasets.dataset import parsing
from replay_server.tools.datasets.npz_arrays import Member
from replay_server.tools.datasets.spool import BlobFile, Stretch, columns_for

# Each has an entry for each group, and the name that `Groups` has for it.
_FACTS = {"keys": "int64", "sizes": "int64", "versions": "int64", "priorities": "float64"}
_STRETCHES_AT_ONCE = 1 << 16


class StageSpool:
    """One stage's rows in scratch files, and its `_FACTS` in memory."""

    def __init__(self, schema: Schema, directory: Path) -> None:
        directory.mkdir()
        self.schema, self.columns = layout.stored_schema(schema), columns_for(schema, directory)
        self.groups = self.rows = 0
        self._facts: dict[str, list[Array]] = {name: [] for name in _FACTS}

    def append(self, page: Groups) -> None:
        for _, columns in unpacked(page):
            for column, rows in zip(self.columns, columns, strict=True):
                column.append(rows)
        for name, parts in self._facts.items():
            parts.append(getattr(page, name).copy())  # or it would keep the whole page
        self.groups += len(page)
        self.rows += page.rows

    def by_key(self) -> tuple[dict[str, Array], Array]:
        """The facts, and each group's first row and size."""
        facts = {name: np.concatenate(parts) for name, parts in self._facts.items()}
        order, sizes = np.argsort(facts["keys"]), facts["sizes"]
        places = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1)
        return {name: each[order] for name, each in facts.items()}, places[order]


def write(stages: dict[str, StageSpool | None], path: Path, progress: Progress) -> None:
    total = sum(column.nbytes for each in stages.values() if each for column in each.columns)
    task = progress.add_task("Writing", total=total)
    advance = functools.partial(progress.advance, task)
    with zipfile.ZipFile(path, "w") as archive:
        schemas = {name: spool.schema if spool else None for name, spool in stages.items()}
        npz.save(archive, npz.MANIFEST, layout.write_queue_manifest(schemas))
        for folder, spool in zip(layout.safe_names(stages), stages.values(), strict=True):
            if spool is None:
                continue
            facts, places = spool.by_key()
            for name, array in facts.items():
                npz.save(archive, f"{folder}/{name}", array)
            rows = functools.partial(_stretches, places)
            for name, column in zip(_names(folder, spool.schema), spool.columns, strict=True):
                npz_arrays.write_column(archive, name, column, rows, advance)
                column.delete()  # so the disk never holds everything twice
    progress.update(task, total=1, completed=1)  # the total was an estimate


def _names(folder: str, schema: Schema) -> list[str]:
    return list(npz.array_names(schema.parts["item"], f"{folder}/data/"))


def _stretches(places: Array) -> Iterator[Stretch]:
    for start in range(0, len(places), _STRETCHES_AT_ONCE):
        yield from BlobFile.joined(places[start : start + _STRETCHES_AT_ONCE])


@dataclass(frozen=True)
class GroupPortion:
    """Some groups for one stage. `data` has their rows end to end."""

    name: str
    stage: str
    data: Any
    sizes: Array
    versions: Array
    priorities: Array | None


@dataclass(frozen=True)
class GroupDataset:
    stages: tuple[str, ...]
    rows: int
    portions: Iterator[GroupPortion]  # in the order in which to insert them


class _StageReader:
    def __init__(self, name: str, folder: str, schema: Schema, members: dict[str, Member]) -> None:
        """It takes its arrays out of `members`."""
        self._name, self._schema, self._done = name, schema, 0
        names = _names(folder, schema)
        arrays = [f"{folder}/{fact}" for fact in _FACTS] + npz.arrays_for(schema, names, members)
        if missing := [array for array in arrays if array not in members]:
            raise InvalidInputError(f"it describes stage {name!r}, but lacks the arrays {missing}")
        own = {array: members.pop(array) for array in arrays}
        self.facts, count = {}, own[f"{folder}/keys"].count
        for fact, dtype in _FACTS.items():
            with parsing(f"array {(array := f'{folder}/{fact}')!r}"):
                values = own[array].read(own[array].count)
                self.facts[fact] = Field(fact, dtype, ()).conform(values, (count,))
        keys, sizes = self.facts["keys"], self.facts["sizes"]
        with parsing(f"stage {name!r}"):
            if (keys[1:] < keys[:-1]).any():
                raise InvalidInputError("its keys must rise, since they give the order")
            limits.whole_number("a version", int(self.facts["versions"].min(initial=0)), 0)
            for size in sizes.min(initial=1), sizes.max(initial=1):
                limits.whole_number("a group's size", int(size), 1, limits.MAX_REQUEST_STEPS)
        self._edges = np.append(0, np.cumsum(sizes))
        self.rows, self._readers = int(self._edges[-1]), npz.readers_for(schema, names, own)
        for reader in self._readers:
            if reader.count != self.rows:
                raise InvalidInputError(
                    f"the lengths don't add up: {f'{folder}/sizes'!r} calls for {self.rows:,} "
                    f"rows of {reader.name!r}, which has {reader.count:,}"
                )

    def read(self, count: int) -> Iterator[GroupPortion]:
        """The next `count` groups."""
        edges, last = self._edges, self._done + count
        while (start := self._done) < last:
            with parsing(name := f"stage {self._name!r}"):
                length = npz_arrays.block_length(self._readers, int(edges[last] - edges[start]))
                stop = max(int(edges.searchsorted(edges[start] + length, "right")) - 1, start + 1)
                values = (each.read(int(edges[stop] - edges[start])) for each in self._readers)
                data = unflatten(self._schema.parts["item"], values)
            facts = {fact: self.facts[fact][start:stop] for fact in _FACTS if fact != "keys"}
            self._done = stop
            yield GroupPortion(name, self._name, data, **facts)


@contextlib.contextmanager
def read(path: Path) -> Iterator[GroupDataset | None]:
    """None if the file is no queue's. Damage may show only when the last portion is read."""
    with npz.opened(path) as (_, manifest, members):
        if not isinstance(manifest, dict):
            yield None
            return
        readers = [
            _StageReader(name, folder, schema, members)
            for folder, (name, schema) in zip(
                layout.safe_names(manifest), manifest.items(), strict=True
            )
            if schema
        ]
        if members:
            raise InvalidInputError(f"its {npz.MANIFEST!r} does not call for {list(members)}")
        yield GroupDataset(tuple(manifest), sum(each.rows for each in readers), _merged(readers))


def _merged(readers: list[_StageReader]) -> Iterator[GroupPortion]:
    keys = [reader.facts["keys"] for reader in readers]
    owners = np.repeat(np.arange(len(keys)), list(map(len, keys)))
    owners = owners[np.argsort(np.concatenate(keys), kind="stable")]
    changes = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
    for start, stop in itertools.pairwise(changes.tolist()):
        yield from readers[owners[start]].read(stop - start)
