"""A table's steps, copied to scratch files as fast as the shards give them.

Neither format can take steps as they come: .npz wants one field at a time, and Minari one episode
at a time. Sorting that out from disk keeps memory small, and gives eviction the least time.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from replay_client import Learner
from replay_client.reading import Page, read_pages
from replay_common.arrays import Array, Rows, as_rows
from replay_common.fields import Field
from replay_common.schema import Schema
from replay_common.steps import Steps
from replay_server.tools.datasets.layout import to_stored

PRIORITIES = Field("priorities", "float64", ())


class FieldFile:
    """One field's rows. Its file is open only briefly, as a schema can have 1,024 fields."""

    def __init__(self, field: Field, path: Path) -> None:
        self.field, self.path = field, path

    def append(self, rows: Rows) -> None:
        with self.path.open("ab") as file:
            file.write(rows.reshape(-1).data)

    def read(self, starts: Sequence[int], lengths: Sequence[int]) -> Array:
        """These stretches of rows end to end, as a file holds them."""
        rows, done = np.empty((sum(lengths), self.field.row_bytes), np.uint8), 0
        with self.path.open("rb") as file:
            for start, length in zip(starts, lengths, strict=True):
                file.seek(start * self.field.row_bytes)
                file.readinto(rows[done : done + length].reshape(-1).data)
                done += length
        return to_stored(self.field, rows)


class Spool:
    def __init__(self, schema: Schema, prioritized: bool, directory: Path) -> None:
        self.schema = schema
        self.columns = [
            FieldFile(field, directory / f"field-{number}")
            for number, field in enumerate(schema.fields)
        ]
        self.priorities = FieldFile(PRIORITIES, directory / "priorities") if prioritized else None
        self.steps = 0
        self.runs: list[tuple[int, Array]] = []  # each page's shard and runs, in the files' order
        self._held: dict[int, int] = {}  # how many steps each shard had at its first page

    @property
    def missed(self) -> int:
        """Steps that were evicted before their turn to be read."""
        return sum(self._held.values()) - self.steps

    def fill(self, client: Learner, table: str, shards: int) -> Iterator[int]:
        """Reads a page from each shard in turn. Yields the number of steps in each round."""
        readers = [read_pages(client, table, shard) for shard in range(shards)]
        for each in itertools.zip_longest(*readers):
            pages: dict[int, Page] = {shard: page for shard, page in enumerate(each) if page}
            for shard, page in pages.items():
                self._held.setdefault(shard, page.end - page.start)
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
