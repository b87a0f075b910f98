"""A table's steps, copied to scratch files as fast as the shards give them.

Neither format can take steps as they come: .npz wants one field at a time, and Minari one episode
at a time. Sorting that out from disk keeps memory small, and gives eviction the least time.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replay_client import Admin
from replay_client.reading import Page, read_pages
from replay_common.arrays import Array, Rows, as_objects, as_rows, sizes_of
from replay_common.fields import Field
from replay_common.pictures import PictureField, simplejpeg
from replay_common.schema import Schema
from replay_common.steps import Steps
from replay_server.tools.datasets import layout

PRIORITIES = Field("priorities", "float64", ())
_PLACE = Field("place", "int64", (2,))

Stretch = tuple[int, int]  # of rows: the first, and how many


class FieldFile:
    """One field's rows. Its file is open only briefly, as a schema can have 1,024 fields."""

    def __init__(self, field: Field, path: Path) -> None:
        self.field, self._path, self.count = field, path, 0

    @property
    def nbytes(self) -> int:
        return self.count * self.field.row_bytes

    def append(self, rows: Rows) -> None:
        with self._path.open("ab") as file:
            file.write(rows.reshape(-1).data)
        self.count += len(rows)

    def rows(self, stretches: Sequence[Stretch]) -> Rows:
        count, done = sum(length for _, length in stretches), 0
        rows = np.empty((count, self.field.row_bytes), np.uint8)
        with self._path.open("rb") as file:
            for start, length in stretches:
                file.seek(start * self.field.row_bytes)
                file.readinto(rows[done : done + length].reshape(-1).data)
                done += length
        return rows

    def read(self, stretches: Sequence[Stretch]) -> Array:
        """End to end, as an export holds them."""
        return layout.to_stored(self.field, self.rows(stretches))

    def delete(self) -> None:
        self._path.unlink()


class BlobFile:
    """The same for a field that varies in size: its `values`, and each row's stretch of them."""

    def __init__(self, field: Field, path: Path) -> None:
        if isinstance(field, PictureField):
            simplejpeg()  # if it is missing, say so before the table is read
        self.field: Field = layout.stored_nest(field)
        self.values = FieldFile(layout.entry_of(field), path)
        self.places = FieldFile(_PLACE, path.with_suffix(".places"))
        self._decode = field.decode

    @property
    def nbytes(self) -> int:
        """In an export."""
        return self.places.count * self.field.row_bytes or self.values.nbytes

    def append(self, rows: Array) -> None:
        blobs = rows.reshape(-1).tolist()
        lengths = sizes_of(blobs) // self.values.field.row_bytes
        starts = self.values.count + np.cumsum(lengths) - lengths
        self.places.append(as_rows(np.stack([starts, lengths], axis=1)))
        self.values.append(self.values.field.rows(blobs, int(lengths.sum())))

    @staticmethod
    def joined(places: Array) -> list[Stretch]:
        """The fewest stretches that cover these, in their order."""
        starts, lengths = places.T
        firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1]))
        totals = np.add.reduceat(lengths, firsts)
        return list(zip(starts[firsts].tolist(), totals.tolist(), strict=True))

    def read(self, stretches: Sequence[Stretch]) -> Any:
        places = self.places.read(stretches)
        data = self.values.rows(self.joined(places)).tobytes()
        blobs = layout.split(data, places[:, 1] * self.values.field.row_bytes)
        return self._decode(as_objects(blobs), (len(blobs),))

    def delete(self) -> None:
        self.values.delete()
        self.places.delete()


Column = FieldFile | BlobFile


def columns_for(schema: Schema, directory: Path) -> list[Column]:
    return [
        (BlobFile if field.varies else FieldFile)(field, directory / f"field-{number}")
        for number, field in enumerate(schema.fields)
    ]


class Spool:
    def __init__(self, schema: Schema, prioritized: bool, directory: Path) -> None:
        self.schema = layout.stored_schema(schema)
        self.columns = columns_for(schema, directory)
        self.priorities = FieldFile(PRIORITIES, directory / "priorities") if prioritized else None
        self.steps = 0
        self.runs: list[tuple[int, Array]] = []  # each page's shard and runs, in the files' order
        self._held: dict[int, int] = {}  # how many steps each shard had at its first page

    @property
    def missed(self) -> int:
        """Steps that were evicted before their turn to be read."""
        return sum(self._held.values()) - self.steps

    def fill(self, client: Admin, table: str, shards: int) -> Iterator[int]:
        """Reads a page from each shard in turn. Yields the number of steps in each round."""
        readers = [read_pages(client, table, shard) for shard in range(shards)]
        for each in itertools.zip_longest(*readers):
            pages: dict[int, Page] = {shard: page for shard, page in enumerate(each) if page}
            for shard, page in pages.items():
                self._held.setdefault(shard, page.held)
                if page.steps.runs is not None:
                    self.runs.append((shard, page.steps.runs))
            yield self._append([page.steps for page in pages.values()])

    def _append(self, parts: list[Steps]) -> int:
        steps = Steps.concatenate(parts)
        order: Array | slice = slice(None)
        if steps.runs is None and len(parts) > 1:
            # Actors deal items to the shards in turn, so take them in turn to keep their order.
            ranks = np.concatenate([np.arange(part.count) for part in parts])
            order = np.argsort(ranks, kind="stable")
        for column, rows in zip(self.columns, steps.columns, strict=True):
            column.append(rows[order])
        if self.priorities is not None:
            self.priorities.append(as_rows(steps.priorities_or_nan()[order]))
        self.steps += steps.count
        return steps.count
