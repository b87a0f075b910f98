"""Reads what a table holds, page by page, leaving its counters alone. For the project's tools."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_client.client import Client
from replay_common.arrays import Array, dtype_named
from replay_common.errors import UnavailableError
from replay_common.schema import Schema
from replay_common.steps import Steps
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.inserts import read_steps
from replay_common.wire.schemas import read_schema
from replay_common.wire.tensors import read_vector


@dataclass(frozen=True)
class Page:
    schema: Schema
    start: int  # the first step's number on its shard; above what was asked if some were evicted
    steps: Steps
    end: int  # the number before which the last page will stop

    def positions(self) -> Array:
        """Each step's number on its shard. A page is sorted by episode, so these may not rise."""
        stamps = self.steps.stamps
        return self.start + (np.arange(self.steps.count) if stamps is None else stamps)

    def columns(self) -> list[Array]:
        """Each field in its own dtype and shape, read-only."""
        return [
            np.ndarray((len(rows), *field.shape), dtype_named(field.dtype), rows)
            for rows, field in zip(
                self.steps.obs + self.steps.rest, self.schema.fields, strict=True
            )
        ]


def read_pages(client: Client[Any], table: str, shard: int, start: int = 0) -> Iterator[Page]:
    """One shard's steps from number `start` on, as far as they had arrived at the first page."""
    session = client._session
    cluster = session.cluster(session.deadline())
    plain = dataclasses.replace(cluster.table(table, session.deadline()), compression="none")
    request = pb.ReadRequest(table=table, start=start)
    while True:
        reply = cluster.ask("Read", request, session.deadline(), [cluster.shards[shard]])[shard]
        if reply.inserted < request.stop:
            raise UnavailableError(
                f"{cluster.shards[shard]} restarted and lost steps of table {table!r} "
                f"while they were being read"
            )
        if not reply.HasField("steps"):
            return
        schema = read_schema(reply.schema)
        steps = read_steps(reply.steps, schema, plain, sender=0, trusted=True).steps
        if steps.runs is not None:
            steps.runs["sender"] = read_vector(reply.writers, "uint64", "writers", len(steps.runs))
        request.start, request.stop = reply.stop, request.stop or reply.inserted
        yield Page(schema, reply.start, steps, request.stop)


def table_schema(client: Client[Any], table: str) -> Schema | None:
    """None until the table's first insert."""
    session = client._session
    cluster = session.cluster(session.deadline())
    request = pb.DeclareRequest(table=cluster.table(table, session.deadline()).name)
    replies = cluster.ask("Declare", request, session.deadline()).values()
    return next((read_schema(each.schema) for each in replies if each.HasField("schema")), None)
