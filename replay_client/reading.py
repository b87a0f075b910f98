"""Looks into tables without drawing: settings, schema, statistics, and the steps page by page.

Nothing here counts as a draw or a take. `write_runs` and `write_groups` put back what was read.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_client.client import Connected
from replay_client.session.cluster import Cluster
from replay_client.session.interrupts import off_main_thread
from replay_client.session.stream import refusal_error
from replay_client.transport.connection import NoAnswerError
from replay_client.writing.dealer import Dealer
from replay_common.arrays import Array, Rows, spans
from replay_common.errors import UnavailableError
from replay_common.groups import Groups
from replay_common.limits import MIB
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import Steps
from replay_common.wire import queues
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.inserts import read_steps
from replay_common.wire.schemas import read_schema
from replay_common.wire.tensors import read_vector

_DOWN_SHARD_WAIT = 1.0  # seconds that each reading of statistics gives a shard that was down
_UNPACKED_BYTES = 8 * MIB


@dataclass(frozen=True)
class Page:
    schema: Schema
    start: int  # a position; above what was asked if some steps were evicted
    steps: Steps
    stop: int  # the position at which the next page starts
    end: int  # the one before which the last page will stop
    held: int  # how many steps the shard has

    @property
    def nbytes(self) -> int:
        blob_bytes = int(self.steps.blob_bytes(self.schema.varying).sum())
        return self.steps.count * self.schema.row_bytes + blob_bytes

    def positions(self) -> Array:
        """Each step's position on its shard. A page is sorted by episode, so these may not rise."""
        stamps = self.steps.stamps
        return self.start + (np.arange(self.steps.count) if stamps is None else stamps)

    def columns(self) -> list[Any]:
        """Each field as a batch would have it. Arrays may be read-only."""
        both = zip(self.schema.fields, self.steps.columns, strict=True)
        return [field.decode(rows, (len(rows),)) for field, rows in both]


def read_pages(client: Connected[Any], table: str, shard: int, start: int = 0) -> Iterator[Page]:
    """One shard's steps from position `start` on, as far as they had arrived at the first page."""
    session = client._session
    cluster = session.cluster(session.deadline())
    spec = cluster.table(table, session.deadline())
    plain = dataclasses.replace(spec, compression="none")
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
        steps = read_steps(reply.steps, schema, plain, sender=0, trusted=True).unpack(schema)
        if steps.runs is not None:
            steps.runs["sender"] = read_vector(reply.writers, "uint64", "writers", len(steps.runs))
        request.start, request.stop = reply.stop, request.stop or reply.inserted
        held = reply.size or reply.inserted - reply.start  # A shard before version 3 doesn't say.
        yield Page(schema, reply.start, steps, reply.stop, request.stop, held)


def write_runs(
    client: Connected[Any], table: str, schema: Schema, inserts: Iterable[Steps]
) -> None:
    """Stores runs in the order of their stamps, and truncates the episodes left open.

    An actor's own calls can't interleave episodes without Python for each step.
    """
    refusals: list[pb.Refusal] = []
    episodes: set[int] = set()
    deadline = client._session.deadline
    dealer = Dealer(client._session.cluster(deadline()), table, schema, 0, refusals.append)
    try:
        for steps in inserts:
            assert steps.runs is not None
            episodes.update(steps.runs["episode"].tolist())
            dealer.wait_for_confirmation(deadline())  # so that requests don't pile up
            dealer.send(steps, None, [])
        dealer.send(None, None, list(episodes))  # a shard skips the episodes that have ended
        dealer.wait_for_confirmation(deadline())
    finally:
        for stream in dealer.streams:
            stream.close()
    if refusals:
        raise refusal_error(refusals[0], "the saved transitions were not all stored: ")


def read_groups(client: Connected[Any], table: str, most: int = 0) -> Iterator[tuple[str, Groups]]:
    """A queue's groups as they stand at the first page, each page with its stage's name.

    They come stage by stage, in the queue's order, leased or not: `most` of each, or with 0 all.
    """
    link, deadline = client._queue(table), client._session.deadline()
    shard, request = link.calls.shard, pb.ReadGroupsRequest(table=table, most=most)
    link.cluster.ask("Info", pb.InfoRequest(table=table), deadline, [shard])  # waits for the shard
    call = off_main_thread(lambda: shard.connection.download("ReadGroups", request), deadline)
    pages = iter(call)
    try:
        while page := off_main_thread(lambda: next(pages, None), deadline):
            yield page.stage, queues.read_groups(page.groups, link.spec, trusted=True)
    except NoAnswerError as error:
        raise UnavailableError(
            f"{shard} was lost while queue {table!r} was read: {error}"
        ) from None
    finally:
        call.cancel()


def unpacked(page: Groups) -> Iterator[tuple[Groups, list[Rows]]]:
    """Some groups at a time, since a page may swell, with each field's rows uncompressed."""
    for span in spans(page.sizes * page.schema.row_bytes, len(page), _UNPACKED_BYTES):
        groups = page.select(span)
        yield groups, list(map(groups.unpacked, groups.columns))


def stage_schemas(client: Connected[Any], table: str) -> dict[str, Schema | None]:
    """Of a queue, in order. A stage has None until a group has reached it."""
    link = client._queue(table)
    return {name: link.schemas.ask(number) for number, name in enumerate(link.spec.stages)}


def queue_max_bytes(client: Connected[Any], table: str) -> int:
    schemas = client._queue(table).schemas
    schemas.ask(0)
    return schemas.max_bytes


def write_groups(client: Connected[Any], table: str, stage: str, groups: Groups) -> None:
    """Inserts at any stage, with the groups' versions and priorities, under new keys.

    `Groups.of` makes them. As with an actor's inserts, a later call raises what the shard refuses.
    """
    link = client._queue(table)
    number = link.spec.stage_number(stage)
    groups.check_room(link.spec, link.schemas.max_bytes or queue_max_bytes(client, table))
    link.commit_groups(number, groups)


def table_spec(client: Connected[Any], table: str) -> TableSpec:
    deadline = client._session.deadline()
    return client._session.cluster(deadline).table(table, deadline, fresh=True)


def table_schema(client: Connected[Any], table: str) -> Schema | None:
    """None until the table's first insert."""
    name, deadline = table_spec(client, table).name, client._session.deadline()
    return client._session.cluster(deadline).schema(name, deadline)


class StatsReader:
    """Has a connection of its own, and knows the shards and tables that it found when made."""

    def __init__(self, client: Connected[Any]) -> None:
        self._client = client
        self._cluster = Cluster(client._addresses, client._access, client._session.deadline())
        self.tables = self._cluster.tables
        self.addresses = [shard.address for shard in self._cluster.shards]

    def read(self) -> dict[int, pb.StatsResponse]:
        """By index, of the shards that answer. It does not wait for a cluster that is all down."""
        return off_main_thread(self._ask, self._client._session.deadline())

    def close(self) -> None:
        self._cluster.close()

    def _ask(self) -> dict[int, pb.StatsResponse]:
        shards, request, answers = self._cluster.shards, pb.StatsRequest(), {}
        timeout = max(self._client._access.connect_timeout, _DOWN_SHARD_WAIT)
        calls = [
            shard.connection.call("Stats", request, timeout if shard.up else _DOWN_SHARD_WAIT)
            for shard in shards
        ]
        for shard, call in zip(shards, calls, strict=True):
            if (reply := shard.reply(call)) is not None:
                shard.mark_up()
                answers[shard.index] = reply
        return answers


def list_checkpoints(client: Connected[Any]) -> list[pb.Checkpoint]:
    """Those of which every live shard has its part, oldest first, with those parts' bytes."""
    found = []
    for name, parts in checkpoint_parts(client).items():
        if all(part is not None and part.id and part.id == parts[0].id for part in parts):
            saved, size = max(part.time for part in parts), sum(part.bytes for part in parts)
            found.append(pb.Checkpoint(name=name, time=saved, bytes=size))
    return sorted(found, key=lambda each: each.time)


def checkpoint_parts(client: Connected[Any]) -> dict[str, list[Any]]:
    """By name: each live shard's part, or None."""
    deadline = client._session.deadline()
    replies = client._session.cluster(deadline).ask(
        "ListCheckpoints", pb.ListCheckpointsRequest(), deadline
    )
    held = [{part.name: part for part in reply.parts} for reply in replies.values()]
    return {name: [each.get(name) for each in held] for parts in held for name in parts}
