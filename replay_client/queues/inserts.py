"""Checks and copies what an actor inserts into a queue."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_client.queues.items import ItemBuilder
from replay_client.queues.link import QueueLink
from replay_client.writing.bulk import warn_of_lists
from replay_common import limits
from replay_common.arrays import Array, as_rows
from replay_common.groups import Groups, check_request
from replay_common.leases import MAX_VERSION
from replay_common.nests import count_rows, flatten
from replay_common.priorities import signed_priorities
from replay_common.schema import Schema


def insert(link: QueueLink, item: Any, priority: Any) -> None:
    priority = _checked_priority(priority)

    def builder_for(schema: Schema) -> ItemBuilder:
        return ItemBuilder(schema, link.spec, link.schemas.max_bytes)

    if link.items is None:
        schema = _schema(link, item, False, lambda schema: builder_for(schema).copy(item, priority))
        link.items = builder_for(schema)
    entry, size = link.items.copy(item, priority)
    link.commit(entry, 1, size)


def insert_batch(link: QueueLink, batch: Any, priorities: Any) -> None:
    def build(schema: Schema) -> Groups:
        count = count_rows(schema.parts["item"], batch)
        groups = _groups(link, schema, batch, np.ones(count, np.int64))
        if priorities is not None:
            groups.priorities = signed_priorities(priorities, count, "items")
        return groups

    if groups := build(_schema(link, batch, True, build)):
        link.commit_groups(0, groups)


def insert_group(link: QueueLink, batch: Any, priority: Any, version: object) -> None:
    priority = _checked_priority(priority)
    version = limits.whole_number("version", version, 0, MAX_VERSION)

    def build(schema: Schema) -> Groups:
        count = count_rows(schema.parts["item"], batch)
        check_request(schema, link.spec, count, "one group")
        groups = _groups(link, schema, batch, np.array([count], np.int64))
        groups.priorities[0], groups.versions[0] = priority, version
        return groups

    link.commit_groups(0, build(_schema(link, batch, True, build)))


def _groups(link: QueueLink, schema: Schema, batch: Any, sizes: Array) -> Groups:
    rows = flatten(schema.parts["item"], batch, (int(sizes.sum()),))
    groups = Groups.of(schema, link.spec, list(map(as_rows, rows)), sizes)
    if len(groups):
        groups.check_room(link.spec, link.schemas.max_bytes)
    return groups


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
