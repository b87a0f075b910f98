"""The service's calls. protos/replay.proto says what each promises."""

import collections
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from replay_client import InvalidInputError, ReplayError
from replay_client.cluster.addresses import split_address
from replay_client.data.spec import table_named
from replay_client.wire import replay_pb2 as pb
from replay_client.wire.schemas import read_schema, write_schema, write_spec
from replay_client.wire.versions import PROTOCOL, refuse_unknown_fields
from replay_server.config import ShardConfig
from replay_server.service.hosted import HostedTable
from replay_server.service.pages import read_page
from replay_server.service.peers import Peers
from replay_server.service.routing import Context, parsed, reason_for, shortened
from replay_server.service.stats import Stats
from replay_server.service.weights import Weights
from replay_server.storage.disk import DiskError

_REMEMBERED_REFUSALS = 10_000


class Handlers:
    def __init__(
        self, config: ShardConfig, tables: dict[str, HostedTable], peers: Peers, weights: Weights
    ) -> None:
        self._config, self._tables, self._peers, self._weights = config, tables, peers, weights
        self.measured = Stats(tables.values())
        self._place = pb.Place(index=config.index, shards=len(config.peers))
        # If a refusal's reply is lost, the request that is sent again must not pass for stored.
        self._refusals: collections.OrderedDict[tuple[str, int, int], pb.Refusal]
        self._refusals = collections.OrderedDict()

    async def describe(self, request: pb.DescribeRequest, _: Context) -> pb.DescribeResponse:
        return pb.DescribeResponse(
            cluster=self._config.cluster,
            place=self._place,
            peers=self._config.peers,
            one_host=len({split_address(peer)[0] for peer in self._config.peers}) == 1,
            tables=[write_spec(table.spec) for table in self._tables.values()],
            protocol=PROTOCOL,
            alive=await self._peers.probe(request.probe[: len(self._config.peers)]),
        )

    async def declare(self, request: pb.DeclareRequest, _: Context) -> pb.DeclareResponse:
        table = self._table(request.table)
        if request.HasField("proposal"):
            table.adopt(read_schema(request.proposal))
        response = pb.DeclareResponse(turn=table.turns)
        table.turns += request.take_turn
        if table.state.table is not None:
            response.schema.CopyFrom(write_schema(table.state.table.schema))
        return response

    async def insert(self, context: Context) -> None:
        if (raw := await context.read()) is grpc.aio.EOF:
            return
        request = parsed(pb.InsertRequest, raw)
        table, writer = self._open(request), request.open.writer or secrets.randbits(63) + 1
        schema = read_schema(request.open.schema)
        if (own := table.adopt(schema).schema) != schema:
            raise InvalidInputError(
                f"table {table.spec.name!r} holds {own}, but this actor began with {schema}"
            )
        with table.presence.connected(writer):
            first = await self._insert(table, writer, request, raw, context)
            first.spec.CopyFrom(write_spec(table.spec))
            await context.write(first)
            async for raw in _requests(context):
                request = pb.InsertRequest.FromString(raw)
                await context.write(await self._insert(table, writer, request, raw, context))

    async def _insert(
        self,
        table: HostedTable,
        writer: int,
        request: pb.InsertRequest,
        raw: bytes,
        context: Context,
    ) -> pb.InsertResponse:
        key = table.spec.name, writer, request.sequence
        refusal = self._refusals.get(key)
        if refusal is None:
            try:
                refuse_unknown_fields(request)
                if request.HasField("steps") or request.HasField("late") or request.cut:
                    refusal = await table.insert(writer, request, raw)
            except Exception as error:
                refusal = _refusal(error, context, request.steps.count)
            if refusal is not None and request.sequence:
                reason = f"as first sent under sequence {request.sequence}: {refusal.reason}"
                self._refusals[key] = pb.Refusal(
                    code=refusal.code, reason=reason, steps=refusal.steps
                )
                if len(self._refusals) > _REMEMBERED_REFUSALS:
                    self._refusals.popitem(last=False)
        return pb.InsertResponse(sequence=request.sequence, refusal=refusal)

    async def sample(self, context: Context) -> None:
        table = None
        async for raw in _requests(context):
            request, response = pb.SampleRequest.FromString(raw), pb.SampleResponse()
            if table is None:
                table = self._open(request)
                response.spec.CopyFrom(write_spec(table.spec))
            start, drawn = time.perf_counter(), []
            try:
                refuse_unknown_fields(request)
                if request.HasField("updates"):
                    await self._update(table, request.updates)
                    response.warning = table.disk.trouble
                if request.HasField("draw"):
                    drawn = await table.draw(request.draw, response)
                    table.latencies["sample"].add(time.perf_counter() - start)
                elif request.HasField("updates"):
                    table.latencies["update"].add(time.perf_counter() - start)
            except Exception as error:
                response = pb.SampleResponse(refusal=_refusal(error, context))
            await context.write(b"".join([response.SerializeToString(), *drawn]))

    async def update_priorities(
        self, request: pb.UpdatePrioritiesRequest, _: Context
    ) -> pb.UpdatePrioritiesResponse:
        table, start = self._table(request.table), time.perf_counter()
        stale = await self._update(table, request.updates)
        table.latencies["update"].add(time.perf_counter() - start)
        return pb.UpdatePrioritiesResponse(stale=stale)

    async def wait(self, request: pb.WaitRequest, _: Context) -> pb.WaitResponse:
        gate = self._table(request.table).gate
        await gate.wait_for_change(request.version, request.lacks_data, shortened(request.reason))
        return pb.WaitResponse()

    async def last(self, request: pb.LastRequest, _: Context) -> pb.LastResponse:
        return self._table(request.table).last()

    async def info(self, request: pb.InfoRequest, _: Context) -> pb.InfoResponse:
        return self._table(request.table).info()

    async def stats(self, request: pb.StatsRequest, _: Context) -> pb.StatsResponse:
        return await self.measured.read()

    async def read(self, request: pb.ReadRequest, _: Context) -> pb.ReadResponse:
        return read_page(self._table(request.table).state, request)

    async def publish(self, context: Context) -> pb.PublishResponse:
        pieces = (parsed(pb.WeightsPiece, raw) async for raw in _requests(context))
        return pb.PublishResponse(warning=await self._weights.receive(pieces))

    async def await_weights(
        self, request: pb.AwaitWeightsRequest, _: Context
    ) -> pb.AwaitWeightsResponse:
        if request.HasField("newer_than"):
            await self._weights.wait_for(request.newer_than)
        return pb.AwaitWeightsResponse(version=self._weights.version)

    async def fetch_weights(self, request: pb.FetchWeightsRequest, context: Context) -> None:
        for piece in self._weights.pieces:
            await context.write(piece)

    async def gossip(self, request: pb.News, _: Context) -> pb.News:
        return await self._peers.answer(request)

    async def _update(self, table: HostedTable, updates: pb.Updates) -> int:
        highest = table.state.priorities.highest
        stale = table.update(updates)
        with contextlib.suppress(DiskError):  # they are applied, and `disk.trouble` tells the rest
            await table.disk.confirm()
        if table.state.priorities.highest > highest:
            await self._peers.insist()
        return stale

    def _table(self, name: str) -> HostedTable:
        return table_named(name, self._tables)

    def _open(self, request: pb.InsertRequest | pb.SampleRequest) -> HostedTable:
        if not request.HasField("open"):
            raise InvalidInputError("a stream's first request must have `open`")
        theirs, ours = request.open.place, self._place
        if request.open.HasField("place") and theirs != ours:
            raise ReplayError(
                f"this is shard {ours.index} of {ours.shards}, but the client knew it as shard "
                f"{theirs.index} of {theirs.shards}: the cluster has changed, so make a new client"
            )
        return self._table(request.open.table)


async def _requests(context: Context) -> AsyncIterator[Any]:
    while (raw := await context.read()) is not grpc.aio.EOF:
        yield raw


def _refusal(error: Exception, context: Context, steps: int = 0) -> pb.Refusal:
    """Ending the stream would only make the client send the same request for ever."""
    code = pb.Refusal.INTERNAL
    if isinstance(error, DiskError):
        code = pb.Refusal.NO_ROOM
    elif isinstance(error, InvalidInputError | DecodeError):
        code = pb.Refusal.INVALID
    return pb.Refusal(code=code, reason=reason_for(error, context), steps=steps)
