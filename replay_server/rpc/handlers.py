"""The service's calls, from messages to served tables and back. replay.proto is their contract."""

import collections
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import grpc

from replay_common.addresses import split_address
from replay_common.drawn import Drawn
from replay_common.errors import InvalidInputError, ReplayError, TableDroppedError
from replay_common.settings import table_named
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.drawn import write_plain
from replay_common.wire.draws import read_view
from replay_common.wire.framing import Frame, joined_frames, serialized
from replay_common.wire.inserts import (
    pack_steps,
    read_insertion,
    read_updates,
    read_written,
    write_steps,
)
from replay_common.wire.schemas import read_schema, write_schema, write_spec
from replay_common.wire.tensors import write_array
from replay_common.wire.versions import (
    PROTOCOL,
    PROTOCOL_KEY,
    refuse_unknown_bytes,
    refuse_unknown_fields,
)
from replay_server.monitoring.queues import queue_info
from replay_server.monitoring.stats import Stats, table_info
from replay_server.rpc.admin_handlers import AdminHandlers
from replay_server.rpc.gossip import Gossip
from replay_server.rpc.message_size import checked_size
from replay_server.rpc.outlet import Outlet, outlet_of
from replay_server.rpc.queue_handlers import QueueStream, group_pages
from replay_server.rpc.routing import Context, parsed, refusal_for, shortened
from replay_server.rpc.streams import dropped, introduce, until_changed
from replay_server.rpc.weights import Weights
from replay_server.shard.served_queue import ServedQueue
from replay_server.shard.served_table import DrawRequest, ServedTable
from replay_server.shard.tables import AnyServed, Tables

_REMEMBERED_REFUSALS = 10_000

Served = TypeVar("Served", ServedTable, ServedQueue)


class Handlers(AdminHandlers):
    def __init__(self, tables: Tables, gossip: Gossip, weights: Weights) -> None:
        super().__init__(tables, gossip)
        self._config, self._weights = (config := tables.config), weights
        self.measured = Stats(tables)
        self.door: pb.Door | None = None
        self._place = pb.Place(index=config.index, shards=len(config.peers))
        # If a refusal's reply is lost, the request that is sent again must not pass for stored.
        self._refusals: collections.OrderedDict[tuple[str, int, int], pb.Refusal]
        self._refusals = collections.OrderedDict()
        tables.on_change = self._follow_tables
        self._follow_tables()

    def _follow_tables(self) -> None:
        self.measured.follow_tables()
        self._gossip.follow_tables()

    async def describe(self, request: pb.DescribeRequest, _: Context) -> pb.DescribeResponse:
        alive = await self._gossip.probe(request.probe[: len(self._config.peers)])
        return pb.DescribeResponse(
            cluster=self._config.cluster,
            place=self._place,
            peers=self._config.peers,
            one_host=len({split_address(peer)[0] for peer in self._config.peers}) == 1,
            tables=[write_spec(served.spec) for served in self._tables.served.values()],
            protocol=PROTOCOL,
            alive=alive,
            door=self.door,
            digest=self._tables.applied,
            busy=self._tables.is_busy,
        )

    async def declare(self, request: pb.DeclareRequest, context: Context) -> pb.DeclareResponse:
        _check_client(served := self._served(request.table), context)
        if request.HasField("proposal"):
            served.declare(read_schema(request.proposal))
        schema = write_schema(served.table.schema) if served.table.schema else None
        response = pb.DeclareResponse(
            turn=served.turns, schema=schema, max_bytes=served.table.max_stored_bytes
        )
        response.decider = self._tables.catalogue.entry(request.table).decider
        served.turns += request.take_turn
        return response

    async def insert(self, context: Context) -> None:
        requests = self._requests(context, pb.InsertRequest)
        if (raw := await anext(requests, None)) is None:
            return
        request = parsed(pb.InsertRequest, raw)
        served = self._served(self._open(request))
        sender = request.open.writer or secrets.randbits(63) + 1
        _check_client(served, context)
        schema = read_schema(request.open.schema)
        if (own := served.declare(schema)) != schema:
            raise InvalidInputError(
                f"table {served.spec.name!r} holds {own}, but this actor began with {schema}"
            )
        with until_changed(served, outlet_of(context)) as write, served.absence.connected(sender):
            first = await self._answer_insert(served, sender, request, raw, context)
            introduce(first.spec, served.spec)
            await write(joined_frames(first, ()))
            async for raw in requests:
                request = pb.InsertRequest.FromString(raw)
                response = await self._answer_insert(served, sender, request, raw, context)
                await write(joined_frames(response, ()))

    async def _answer_insert(
        self,
        served: ServedTable,
        sender: int,
        request: pb.InsertRequest,
        raw: bytes,
        context: Context,
    ) -> pb.InsertResponse:
        key, start = (served.spec.name, sender, request.sequence), time.perf_counter()
        if (refusal := self._refusals.get(key)) is not None:
            return pb.InsertResponse(sequence=request.sequence, refusal=refusal)
        try:
            refuse_unknown_fields(request)
            if request.HasField("steps") or request.HasField("late") or request.cut:
                insertion = read_insertion(request, served.table.schema, served.spec, sender)
                waited, error, refused_steps = await served.insert(insertion, raw)
                self.measured[served].answered("insert", start + waited)
                refusal = refusal_for(error, context, refused_steps) if error else None
        except Exception as error:
            refusal = refusal_for(error, context, request.steps.count)
        if refusal is not None and request.sequence:
            reason = f"as first sent under sequence {request.sequence}: {refusal.reason}"
            self._refusals[key] = pb.Refusal(code=refusal.code, reason=reason, steps=refusal.steps)
            if len(self._refusals) > _REMEMBERED_REFUSALS:
                self._refusals.popitem(last=False)
        return pb.InsertResponse(sequence=request.sequence, refusal=refusal)

    async def sample(self, context: Context) -> None:
        requests = self._requests(context, pb.SampleRequest)
        if (raw := await anext(requests, None)) is None:
            return
        served = self._served(self._open(pb.SampleRequest.FromString(raw)))
        introduce((first := pb.SampleResponse()).spec, served.spec)
        with until_changed(served, outlet := outlet_of(context)) as write:
            await write(*await self._answer_sample(served, raw, first, context, outlet))
            async for raw in requests:
                response = pb.SampleResponse()
                await write(*await self._answer_sample(served, raw, response, context, outlet))

    async def _answer_sample(
        self,
        served: ServedTable,
        raw: bytes,
        response: pb.SampleResponse,
        context: Context,
        outlet: Outlet,
    ) -> tuple[Frame, list[Frame]]:
        """The response, and its attachments."""
        request, start = pb.SampleRequest.FromString(raw), time.perf_counter()
        try:
            refuse_unknown_bytes(request, raw)
            if request.HasField("updates"):
                await self._update(served, request.updates)
                response.warning = served.changes.trouble
            if request.HasField("draw"):
                _check_client(served, context)
                drawn = await self._draw(served, request.draw, response, outlet)
                self.measured[served].answered("sample", start)
                if drawn is not None:
                    framed, attachments = outlet.framed(drawn)
                    return joined_frames(response, [framed]), attachments
            elif request.HasField("updates"):
                self.measured[served].answered("update", start)
        except Exception as error:
            response = pb.SampleResponse(refusal=refusal_for(error, context))
        return joined_frames(response, ()), []

    async def _draw(
        self, served: ServedTable, draw: pb.Draw, response: pb.SampleResponse, outlet: Outlet
    ) -> Drawn | None:
        """Fills in all of `response` but what was drawn."""
        view, table, status = read_view(draw.view), served.table, response.status
        request = DrawRequest(
            view,
            draw.count,
            draw.distinct,
            draw.admitted,
            draw.chunks,
            tuple(draw.fields),
            draw.newest,
            outlet.lend,
        )
        status.mass, drawn, shortfall = await served.draw(request)
        status.size, status.full = table.size, table.evicted > table.first
        status.version, status.protocol = served.waiting.version, PROTOCOL
        status.inserted.extend(table.ledger.inserted)
        status.sampled.extend(table.ledger.credited)
        if shortfall is not None:
            response.shortfall = shortfall.reason
        if drawn is not None:
            self.measured[served].ages.drew(drawn.keys, time.time())
        return drawn

    async def update_priorities(
        self, request: pb.UpdatePrioritiesRequest, _: Context
    ) -> pb.UpdatePrioritiesResponse:
        served, start = self._served(request.table), time.perf_counter()
        stale = await self._update(served, request.updates)
        self.measured[served].answered("update", start)
        return pb.UpdatePrioritiesResponse(stale=stale)

    async def _update(self, served: ServedTable, updates: pb.Updates) -> int:
        highest = served.table.selector.highest
        if updates.fields:
            keys, fields = read_written(updates, served.spec, served.table.schema)
            stale = await served.write_back(keys, fields)
        else:
            keys, priorities = read_updates(updates, served.spec)
            stale = await served.update(keys, priorities)
        self.measured[served].updates += len(keys)
        if served.table.selector.highest > highest:
            await self._gossip.spread_if_seeded()
        return stale

    async def wait(self, request: pb.WaitRequest, _: Context) -> pb.WaitResponse:
        waiting, reason = self._served(request.table).waiting, shortened(request.reason)
        await waiting.wait_for_change(request.version, request.lacks_data, reason)
        return pb.WaitResponse()

    async def last(self, request: pb.LastRequest, context: Context) -> pb.LastResponse | bytes:
        _check_client(served := self._served(request.table), context)
        response = pb.LastResponse(version=served.waiting.version)
        if served.table.size:
            response.time, response.writer, response.tally = served.table.newest
            newest = served.table.inserted - 1  # now, since more may come while it is read
            drawn = await served.last()
            if served.table.keys.positions(drawn.keys)[0] < newest:
                response.tally = 0  # That was of a step that is deleted, so let other shards win.
            return serialized(response, write_plain(response.DRAWN_FIELD_NUMBER, drawn))
        return response

    async def info(self, request: pb.InfoRequest, _: Context) -> pb.InfoResponse:
        served = self._named(request.table)
        return queue_info(served) if isinstance(served, ServedQueue) else table_info(served)

    async def stats(self, request: pb.StatsRequest, _: Context) -> pb.StatsResponse:
        return await self.measured.read()

    async def read(self, request: pb.ReadRequest, context: Context) -> pb.ReadResponse | bytes:
        _check_client(served := self._served(request.table), context)
        table = served.table
        start = min(max(request.start, table.evicted), table.inserted)
        stop = min(request.stop, table.inserted) if request.HasField("stop") else table.inserted
        schema = write_schema(table.schema) if table.schema else None
        response = pb.ReadResponse(schema=schema, start=start, stop=start, inserted=table.inserted)
        response.size = table.size
        steps, response.stop = await served.read_page(start, max(start, stop))
        if steps is not None:
            if steps.runs is not None:
                write_array(response.writers, steps.runs["sender"])
            plain = dataclasses.replace(table.spec, compression="none")
            packed = pack_steps(steps, table.schema, plain)
            return serialized(
                response, write_steps(response.STEPS_FIELD_NUMBER, packed, table.schema)
            )
        return response

    async def queue(self, context: Context) -> None:
        requests = self._requests(context, pb.QueueRequest)
        if (raw := await anext(requests, None)) is None:
            return
        request = pb.QueueRequest.FromString(raw)
        served = self._of_kind(self._open(request), ServedQueue)
        stream = QueueStream(served, request.open.writer, context)
        with until_changed(served, outlet_of(context)) as write:
            await write(await stream.answer(request, raw))
            async for raw in requests:
                await write(await stream.answer(pb.QueueRequest.FromString(raw), raw))

    async def read_groups(self, request: pb.ReadGroupsRequest, context: Context) -> None:
        for page in group_pages(self._of_kind(request.table, ServedQueue), request.most):
            await context.write(page)

    async def publish(self, context: Context) -> pb.PublishResponse:
        pieces = (
            parsed(pb.WeightsPiece, raw) async for raw in self._requests(context, pb.WeightsPiece)
        )
        return pb.PublishResponse(warning=await self._weights.receive(pieces))

    async def await_weights(
        self, request: pb.AwaitWeightsRequest, _: Context
    ) -> pb.AwaitWeightsResponse:
        if request.HasField("newer_than"):
            await self._weights.wait_for(request.newer_than)
        return pb.AwaitWeightsResponse(version=self._weights.version, protocol=PROTOCOL)

    async def fetch_weights(self, request: pb.FetchWeightsRequest, context: Context) -> None:
        tied = PROTOCOL_KEY in dict(context.invocation_metadata() or ())
        await self._weights.send(context.write, tied)

    async def gossip(self, request: pb.News, _: Context) -> pb.News:
        return await self._gossip.answer(request)

    async def _requests(self, context: Context, kind: Any) -> AsyncIterator[Any]:
        while (raw := await context.read()) is not grpc.aio.EOF:
            if self._gossip.is_behind:
                await self._gossip.catch_up()
            yield checked_size(kind.DESCRIPTOR, raw)

    def _named(self, name: str) -> AnyServed:
        if name not in self._tables.served and self._tables.catalogue.entry(name).dropped:
            raise TableDroppedError(f"there is no table {name!r}: it was dropped")
        return table_named(name, self._tables.served)

    def _served(self, name: str) -> ServedTable:
        return self._of_kind(name, ServedTable)

    def _of_kind(self, name: str, kind: type[Served]) -> Served:
        if not isinstance(served := self._named(name), kind):
            raise served.spec.wrong_kind()
        return served

    def _open(self, request: pb.InsertRequest | pb.SampleRequest | pb.QueueRequest) -> str:
        """The table's name."""
        if not request.HasField("open"):
            raise InvalidInputError("a stream's first request must have `open`")
        theirs, ours = request.open.place, self._place
        if request.open.HasField("place") and theirs != ours:
            raise ReplayError(
                f"this is shard {ours.index} of {ours.shards}, but the client knew it as shard "
                f"{theirs.index} of {theirs.shards}: the cluster has changed, so make a new client"
            )
        name = request.open.table
        if request.open.HasField("id") and request.open.id != self._named(name).spec.id:
            raise dropped(name)
        return name


def _check_client(served: ServedTable, context: Context) -> None:
    """A client of version 1, which states no version, would misread fields that vary in size."""
    spec = served.spec
    varies = spec.ragged or spec.jpeg or served.table.schema.varying
    if varies and PROTOCOL_KEY not in dict(context.invocation_metadata() or ()):
        raise InvalidInputError(
            f"table {spec.name!r} has text, bytes, ragged or jpeg fields, which need version "
            f"2 of the protocol, and this client speaks version 1: upgrade it. A "
            f"client of your own says '{PROTOCOL_KEY}: {PROTOCOL}' in each call's metadata"
        )
