"""Adds an ack's fields to rows, and fits rows to the schema of the stage that they reach."""

import dataclasses
import functools

from replay_common.errors import InvalidInputError
from replay_common.groups import Groups
from replay_common.nests import Branch, Nest
from replay_common.schema import Schema

_MOST_NAMED = 5  # fields in one message


@functools.lru_cache(maxsize=256)
def merged_schema(rows: Schema, added: Schema) -> Schema:
    nests = rows.parts["item"], added.parts["item"]
    if not all(map(_is_dict, nests)):
        raise InvalidInputError(
            "without sizes, an ack adds fields by name, so its data and the rows must both be "
            "dicts. To replace the rows, give sizes=lease.sizes too"
        )
    return Schema({"item": _merged(*nests)})


@functools.lru_cache(maxsize=256)
def check_fit(schema: Schema, fixed: Schema, where: str) -> None:
    """The order of a dict's keys does not matter."""
    ours, theirs = set(schema.fields), set(fixed.fields)
    if ours != theirs:
        missing = [str(field) for field in fixed.fields if field not in ours][:_MOST_NAMED]
        extra = [str(field) for field in schema.fields if field not in theirs][:_MOST_NAMED]
        faults = [f"lack {', '.join(missing)}"] if missing else []
        faults += [f"have {', '.join(extra)}, which it has not"] if extra else []
        raise InvalidInputError(
            f"the first group to reach {where} fixed its fields, and these rows "
            f"{'; and '.join(faults)}"
        )


def fitted(schema: Schema, *sources: Groups) -> Groups:
    """The first source's groups in this schema. Each field comes from the last that has it."""
    columns = {
        source.schema.fields[number].path: column
        for source in sources
        for number, column in source.columns.items()
    }
    by_number = {number: columns[field.path] for number, field in enumerate(schema.fields)}
    return dataclasses.replace(sources[0], schema=schema, columns=by_number)


def _is_dict(nest: Nest | None) -> bool:
    return isinstance(nest, Branch) and nest.kind == "dict"


def _merged(old: Nest | None, new: Nest) -> Nest:
    if not _is_dict(old) or not _is_dict(new):
        return new
    assert isinstance(old, Branch) and isinstance(new, Branch)
    children = dict(zip(old.keys, old.children, strict=True))
    for key, child in zip(new.keys, new.children, strict=True):
        children[key] = _merged(children.get(key), child)
    return Branch(old.path, "dict", tuple(children), tuple(children.values()))
