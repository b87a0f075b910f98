"""Checks and copies what an actor inserts into a queue."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_client.queues.builder import GroupBuilder, GroupEntry
from replay_client.queues.link import QueueLink
from replay_client.writing.bulk import warn_of_lists
from replay_common.arrays import as_rows
from replay_common.groups import Groups
from replay_common.leases import checked_version
from replay_common.nests import count_rows, flatten
from replay_common.priorities import signed_priorities
from replay_common.schema import Schema


def insert(link: QueueLink, item: Any, priority: Any) -> None:
    priority = _checked_priority(priority)
    builder = link.builder or _builder(link, item, False, lambda new: new.copy_item(item, priority))
    entry, size = builder.copy_item(item, priority)
    link.commit(entry, 1, size)


def insert_group(link: QueueLink, batch: Any, priority: Any, version: object) -> None:
    priority = _checked_priority(priority)
    number = checked_version("version", version)

    def copy(builder: GroupBuilder) -> tuple[GroupEntry, int, int]:
        return builder.copy_group(batch, priority, number)

    link.commit(*copy(link.builder or _builder(link, batch, True, copy)))


def insert_batch(link: QueueLink, batch: Any, priorities: Any) -> None:
    def build(schema: Schema) -> Groups | None:
        count = count_rows(nest := schema.parts["item"], batch)
        rows = list(map(as_rows, flatten(nest, batch, (count,))))
        given = None if priorities is None else signed_priorities(priorities, count, "items")
        if not count:
            return None
        groups = Groups.of(schema, link.spec, rows, np.ones(count, np.int64))
        groups.priorities = groups.priorities if given is None else given
        link.schemas.check_room(groups)
        return groups

    if groups := build(_schema(link, batch, True, build)):
        link.commit_groups(0, groups)


def _builder(
    link: QueueLink, value: Any, batched: bool, check: Callable[[GroupBuilder], object]
) -> GroupBuilder:
    def builder_for(schema: Schema) -> GroupBuilder:
        return GroupBuilder(schema, link.spec, link.schemas)

    link.builder = builder_for(_schema(link, value, batched, lambda new: check(builder_for(new))))
    return link.builder


def _schema(
    link: QueueLink, value: Any, batched: bool, check: Callable[[Schema], object]
) -> Schema:
    """The first stage's. A value that `check` refuses, or finds empty, fixes none."""
    if schema := link.schemas.get(0):
        return schema
    proposal = Schema({"item": link.spec.field_types.infer(value, "item", batched)})
    if not check(proposal):
        return proposal
    if batched:
        warn_of_lists(proposal)
    return link.schemas.ask(0, proposal) or proposal


def _checked_priority(priority: Any) -> float:
    if type(priority) is float and math.isfinite(priority):
        return priority
    return 0.0 if priority is None else float(signed_priorities(priority, None, "group")[0])
