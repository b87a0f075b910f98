"""A file into a queue. A queue never evicts, so all of the file is checked before any is sent."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.progress import Progress

from replay_client import Actor, InvalidInputError, TableInfo, UnavailableError
from replay_client.reading import queue_max_bytes, stage_schemas, table_spec, write_groups
from replay_common.arrays import as_rows
from replay_common.groups import Groups, check_request
from replay_common.nests import flatten
from replay_common.priorities import signed_priorities
from replay_common.schema import Schema
from replay_server.tools.datasets import npz, npz_groups
from replay_server.tools.datasets.dataset import Portion
from replay_server.tools.datasets.npz_groups import GroupDataset, GroupPortion
from replay_server.tools.stages import down, home_of
from replay_server.tools.wording import counted, first, grouped

_PATIENCE = 30.0  # seconds. Others can fill the room that the check found, and may never free it.
_NO_EPISODES = "a queue holds plain items, so it takes a .npz file of items or groups, not {}"


class QueueImport:
    def __init__(self, actor: Actor, queue: str, path: Path, progress: Progress) -> None:
        self._actor, self._path, self._progress = actor, path, progress
        self._spec = table_spec(actor, queue)
        self._schemas: dict[str, Schema | None] = {}
        self._groups = self._rows = 0  # that the shard has confirmed
        self._in_doubt = 0  # groups

    @property
    def sent(self) -> str:
        return grouped(self._groups, self._rows)

    def run(self, evict: bool) -> None:
        if evict:
            raise InvalidInputError("a queue never evicts: leave out --evict")
        if self._path.is_dir():
            raise InvalidInputError(_NO_EPISODES.format("a Minari dataset's folder"))
        self._check()
        with self._open() as dataset:
            task = self._progress.add_task("Importing", total=dataset.rows)
            for portion in dataset.portions:
                groups = self._groups_of(portion)
                self._in_doubt = len(groups)
                write_groups(self._actor, self._spec.name, portion.stage, groups)
                self._actor.flush(_PATIENCE)
                self._groups, self._in_doubt = self._groups + len(groups), 0
                self._rows += groups.rows
                self._progress.advance(task, groups.rows)

    def account(self) -> str:
        """How much was imported before an error."""
        doubt = f"some of the next {self._in_doubt:,}" if self._in_doubt else ""
        if self._groups:
            return f"The {first(self.sent)} got into the queue{doubt and f', and perhaps {doubt}'}."
        if self._in_doubt:
            return f"At most the {first(counted(self._in_doubt, 'group'))} got into the queue."
        return "Nothing was imported."

    def _check(self) -> None:
        name, size = self._spec.name, 0
        self._schemas = stage_schemas(self._actor, name)  # which waits for the shard
        max_bytes = queue_max_bytes(self._actor, name)
        with self._open() as dataset:
            if dataset.stages != self._spec.stages:
                raise InvalidInputError(
                    f"it has the stages {list(dataset.stages)}, and the queue "
                    f"{list(self._spec.stages)}: import it into a queue with the same stages"
                )
            _check_room("rows", dataset.rows, self._info().size, "capacity", self._spec.capacity)
            task = self._progress.add_task("Checking the fit", total=dataset.rows)
            for portion in dataset.portions:
                groups = self._groups_of(portion)
                groups.check_room(self._spec, max_bytes)
                size += int(groups.bytes.sum())
                self._progress.advance(task, groups.rows)
            self._progress.remove_task(task)
        info = self._info()  # again, since that may have taken a while
        _check_room("rows", dataset.rows, info.size, "capacity", self._spec.capacity)
        _check_room("bytes", size, info.bytes, "max_bytes", max_bytes)

    def _info(self) -> TableInfo:
        """Raises unless the queue takes inserts."""
        info = self._actor.info(self._spec.name)
        if not (home := home_of(info)).up:
            raise UnavailableError(down(info.name, home.index))
        if info.ended:
            raise InvalidInputError("the queue takes no inserts after end_input")
        return info

    @contextlib.contextmanager
    def _open(self) -> Iterator[GroupDataset]:
        with npz_groups.read(self._path) as groups:
            if groups is not None:
                yield groups
                return
        stages, types = self._spec.stages, self._spec.field_types
        with npz.read(self._path, self._schemas[stages[0]], types, self._progress) as items:
            if items.episodic:
                raise InvalidInputError(_NO_EPISODES.format("one of episodes"))
            yield GroupDataset(stages, items.steps, (_singly(p, stages[0]) for p in items.portions))

    def _groups_of(self, portion: GroupPortion) -> Groups:
        """By the rules of an insert: the first rows for a stage fix its schema."""
        spec, sizes = self._spec, portion.sizes
        try:
            if not (schema := self._schemas[portion.stage]):
                schema = Schema({"item": spec.field_types.infer(portion.data, "item", True)})
                spec.check_schema(schema)
                self._schemas[portion.stage] = schema
            check_request(schema, spec, 1, int(sizes.max()), "one group")
            columns = flatten(schema.parts["item"], portion.data, (int(sizes.sum()),))
            groups = Groups.of(schema, spec, list(map(as_rows, columns)), sizes)
            groups.versions = portion.versions
            if portion.priorities is not None:
                groups.priorities = signed_priorities(portion.priorities, len(sizes), "groups")
        except InvalidInputError as error:
            raise InvalidInputError(f"{portion.name}: {error}") from None
        return groups


def _singly(items: Portion, stage: str) -> GroupPortion:
    sizes, versions = np.ones(items.steps, np.int64), np.zeros(items.steps, np.int64)
    return GroupPortion(items.name, stage, items.data, sizes, versions, items.priorities)


def _check_room(unit: str, needed: int, held: int, setting: str, most: int) -> None:
    if held + needed > most:
        raise InvalidInputError(
            f"it needs room for {needed:,} {unit}, and the queue holds {held:,} of "
            f"{setting}={most:,}. A queue never evicts: raise {setting}"
            f"{', or let its workers finish some groups' if needed <= most else ''}"
        )
