"""Puts a shard together, and serves it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np

from replay_common import limits
from replay_common.addresses import join_address
from replay_common.tls import read_pems
from replay_server.config import ShardConfig, Table, spec_of
from replay_server.core.queue.queue import Queue
from replay_server.core.table import TableShard
from replay_server.machine import PortTakenError
from replay_server.rpc.connections import MAX_CALLS, ConnectionLimits
from replay_server.rpc.gossip import Gossip
from replay_server.rpc.handlers import Handlers
from replay_server.rpc.routing import route
from replay_server.rpc.standard import standard_services
from replay_server.rpc.token import TokenCheck
from replay_server.rpc.weights import Weights
from replay_server.shard.budget import Budget
from replay_server.shard.served_queue import ServedQueue
from replay_server.shard.served_table import ServedTable
from replay_server.storage.directory import open_directory
from replay_server.storage.weights import weights_file

_FILES_PER_TABLE = 3  # two journals and a snapshot
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two servers could share a port unnoticed
    ("grpc.max_receive_message_length", limits.MAX_REQUEST_BYTES),
    # Ping clients, to clear away dead ones; and let them ping a call that waits for days.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    # By default gRPC starts to cancel calls when 1,000 arrive at once.
    ("grpc.server.max_pending_requests", MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS),
]


@contextlib.asynccontextmanager
async def serving(config: ShardConfig) -> AsyncIterator[None]:
    table_files = 0 if config.data_dir is None else _FILES_PER_TABLE * len(config.tables)
    connections = ConnectionLimits(kept_files=table_files + len(config.peers))
    budget = Budget(config)
    parts = [_new_table(table, config, budget) for table in config.tables]
    async with contextlib.AsyncExitStack() as stack:
        logs = await stack.enter_async_context(open_directory(config, parts, budget.enforce))
        gossip = Gossip(config)
        tables: dict[str, ServedTable | ServedQueue] = {}
        for part, changes in zip(parts, logs, strict=True):
            if isinstance(part, Queue):
                tables[part.spec.name] = queue = ServedQueue(part, changes, budget)
                stack.callback(queue.lapses.close)
            else:
                tables[part.spec.name] = ServedTable(part, changes, budget)
        sharded = {name: each for name, each in tables.items() if isinstance(each, ServedTable)}
        await stack.enter_async_context(gossip.gossiping(sharded))

        handlers = Handlers(config, tables, gossip, Weights(weights_file(config), budget))
        if config.metrics_port is not None:
            # Only now, since its HTTP server would slow the start of every shard.
            from replay_server.monitoring.metrics import serving_metrics

            stack.enter_context(serving_metrics(config, config.metrics_port, handlers.measured))
        server = grpc.aio.server(
            handlers=[route(handlers, connections), *standard_services()],
            interceptors=[TokenCheck(config.token)] if config.token else [],
            options=[*_OPTIONS, ("grpc.max_allowed_incoming_connections", connections.sockets)],
        )
        _listen(server, config)
        stack.push_async_callback(_stop, server, asyncio.all_tasks())
        await server.start()
        yield


def _new_table(table: Table, config: ShardConfig, budget: Budget) -> TableShard | Queue:
    spec, index = spec_of(table, len(config.peers)), config.index
    if spec.traits.queue:
        return Queue(spec, index, budget.queue_bytes(table.name))
    seed = None if config.seed is None else [config.seed, index, *table.name.encode()]
    return TableShard(spec, index, budget.max_bytes(table.name), np.random.default_rng(seed))


async def _stop(server: grpc.aio.Server, others: set[asyncio.Task[Any]]) -> None:
    await server.stop(None)
    # gRPC ends each handler a moment later, and logs a traceback for any that the loop cancels.
    if handlers := asyncio.all_tasks() - others:
        await asyncio.wait(handlers, timeout=1)


def _listen(server: grpc.aio.Server, config: ShardConfig) -> None:
    address = join_address(config.host, config.port)
    try:
        if config.tls is None:
            server.add_insecure_port(address)
            return
        ca, key, cert = read_pems(config.tls)
        assert key is not None and cert is not None
        mutual = config.tls.mutual
        credentials = grpc.ssl_server_credentials([(key, cert)], ca if mutual else None, mutual)
        server.add_secure_port(address, credentials)
    except RuntimeError:
        raise PortTakenError(f"port {config.port} is taken: can't listen on {address}") from None
