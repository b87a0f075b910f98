"""Puts a shard together, and serves it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import grpc

from replay_common import limits
from replay_common.addresses import join_address
from replay_common.tls import read_pems
from replay_server.config import ShardConfig
from replay_server.machine import PortTakenError
from replay_server.rpc.connections import MAX_CALLS, ConnectionLimits, raise_file_limit
from replay_server.rpc.gossip import Gossip
from replay_server.rpc.handlers import Handlers
from replay_server.rpc.lending import Allowance
from replay_server.rpc.local import serving_locally
from replay_server.rpc.routing import guarded_handlers, route
from replay_server.rpc.standard import standard_services
from replay_server.rpc.token import TokenCheck
from replay_server.rpc.weights import Weights
from replay_server.shard.tables import open_tables
from replay_server.storage.disk_log import BACKGROUND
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
async def serving(config: ShardConfig, keep: Callable[[str], None]) -> AsyncIterator[None]:
    """`keep` is for `open_tables`."""
    table_files = 0 if config.data_dir is None else _FILES_PER_TABLE * len(config.tables)
    connections = ConnectionLimits(raise_file_limit(kept=table_files + len(config.peers)))
    async with contextlib.AsyncExitStack() as stack:
        tables = await stack.enter_async_context(open_tables(config, keep))
        gossip = Gossip(tables)
        handlers = Handlers(tables, gossip, Weights(weights_file(config), tables.budget))
        measure(stack, config, handlers)
        guarded = guarded_handlers(handlers, connections, gossip.catch_up)
        allowance, most = Allowance(lambda: tables.budget.spare), connections.sockets // 2
        local = serving_locally(config.socket_dir, guarded, allowance, most)
        handlers.door = await stack.enter_async_context(local)
        tokens = config.token, config.admin_token
        server = grpc.aio.server(
            handlers=[route(guarded), *standard_services()],
            interceptors=[TokenCheck(*tokens)] if any(tokens) else [],
            options=[*_OPTIONS, ("grpc.max_allowed_incoming_connections", connections.sockets)],
        )
        _listen(server, config)
        stack.push_async_callback(_stop, server)
        await server.start()
        await stack.enter_async_context(gossip.gossiping())
        yield


def measure(stack: contextlib.AsyncExitStack, config: ShardConfig, handlers: Handlers) -> None:
    if config.metrics_port is not None:
        # Only now, since its HTTP server would slow the start of every shard.
        from replay_server.monitoring.metrics import serving_metrics

        stack.enter_context(serving_metrics(config, config.metrics_port, handlers.measured))


async def _stop(server: grpc.aio.Server) -> None:
    await server.stop(None)
    # gRPC ends each handler a moment later, and logs a traceback for any that the loop cancels.
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    if handlers := [task for task in tasks if task.get_name() != BACKGROUND]:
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
