"""The parts of a view's data that a draw with `fields=` asks for."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from replay_common import limits
from replay_common.drawn import Label
from replay_common.errors import InvalidInputError
from replay_common.nests import Nest, pruned
from replay_common.paths import check_paths, dotted, is_named
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.views.view import StepBytes, View

Paths = tuple[str, ...]  # none means all
_BLOB_BYTES = 16  # to refer to one value that varies in size


def checked_paths(fields: Iterable[str] | None) -> Paths:
    if fields is None:
        return ()
    paths = tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else ()
    if not paths or not all(isinstance(path, str) for path in paths):
        raise InvalidInputError(f"fields must be a list of one or more paths; got {fields!r}")
    return paths


@dataclass(frozen=True)
class Choice:
    view: View
    schema: Schema
    labels: frozenset[Label] | None  # None means all

    @functools.cached_property
    def gathered(self) -> frozenset[Label] | None:
        """What a shard has to send for the learner to make those."""
        return None if self.labels is None else self.view.needs(self.labels, self.schema)

    @functools.cached_property
    def nests(self) -> dict[str, Nest]:
        """How each key of a batch's data is nested, if it may be there."""
        nests = {}
        for name, part in _parts(self.view, self.schema).items():
            nest, numbers = self.schema.parts[part], self.schema.numbers[part]
            if self.labels is None:
                nests[name] = nest
            elif kept := pruned(nest, ((name, number) in self.labels for number in numbers)):
                nests[name] = kept
        return nests

    @functools.cached_property
    def leaves(self) -> dict[str, list[Label]]:
        """The outputs that fill each of those nests, in its order."""
        parts, numbers = _parts(self.view, self.schema), self.schema.numbers
        return {
            name: list(only(dict.fromkeys((name, n) for n in numbers[parts[name]]), self.labels))
            for name in self.nests
        }

    @functools.cached_property
    def step(self) -> StepBytes:
        return self.step_bytes()

    def step_bytes(self, packed_by: TableSpec | None = None) -> StepBytes:
        """With `packed_by`, what that table keeps in chunks is left out."""
        sizes = {"obs": 0, "rest": 0, "reward": 0}
        made = None if self.labels is None else self.labels | (self.gathered or frozenset())
        for name, number in self.view.labels(self.schema):
            if number is not None and (made is None or (name, number) in made):
                field = self.schema.fields[number]
                size = field.row_bytes
                if packed_by and not packed_by.is_mutable(field):
                    size = packed_by.codec(field).cell_bytes
                size = max(size, _BLOB_BYTES) if field.varies else size
                size *= self.view.copies(dotted(field.path))
                sizes["obs" if number < self.schema.obs_fields else "rest"] += size
                sizes["reward"] += size if name == "reward" else 0
        copies = max(len(self.view.observation_names), 1)  # which `View.cost` counts itself
        return StepBytes(sizes["obs"] // copies, sizes["rest"], sizes["reward"])


@functools.lru_cache(maxsize=256)
def choose(view: View, schema: Schema, paths: Paths) -> Choice:
    if not paths:
        return Choice(view, schema, frozenset(view.labels(schema)) if view.picks_fields else None)
    limits.within("paths in fields", len(paths), 2 * limits.MAX_FIELDS)
    names = {label: _path_of(label, schema) for label in view.labels(schema)}
    check_paths("fields", paths, names.values())
    return Choice(view, schema, frozenset(each for each in names if is_named(names[each], paths)))


def only(outputs: dict[Label, Any], labels: frozenset[Label] | None) -> dict[Label, Any]:
    return outputs if labels is None else {k: v for k, v in outputs.items() if k in labels}


def _parts(view: View, schema: Schema) -> dict[str, str]:
    """The part of the schema that each key of a batch's data holds."""
    return {part: part for part in schema.parts} | dict.fromkeys(view.observation_names, "obs")


def _path_of(label: Label, schema: Schema) -> str:
    name, number = label
    if number is None:
        return name
    path = dotted(schema.fields[number].path)
    return name + path.removeprefix("obs") if number < schema.obs_fields else path
