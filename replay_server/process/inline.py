"""Runs a shard on a thread of this process."""

import asyncio
import contextlib
import os
import threading
from concurrent.futures import Future

from replay_common import inline
from replay_common.errors import ReplayError
from replay_server.config import ShardConfig
from replay_server.rpc.connections import ConnectionLimits
from replay_server.rpc.gossip import Gossip
from replay_server.rpc.handlers import Handlers
from replay_server.rpc.inline import InlineShard, call_in
from replay_server.rpc.routing import guarded_handlers
from replay_server.rpc.serving import measure
from replay_server.rpc.token import TokenCheck
from replay_server.rpc.weights import Weights
from replay_server.shard.tables import open_tables
from replay_server.storage.threads import Threads
from replay_server.storage.weights import weights_file

os.register_at_fork(after_in_child=inline.shards.clear)  # A child has none of their threads.


class InlineLauncher:
    """It has the members of a `Launcher`."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self.failure: ReplayError | None = None
        self._serving: Future[asyncio.AbstractEventLoop] = Future()
        self._stop = asyncio.Event()

    def start(self, configs: list[ShardConfig]) -> None:
        threading.Thread(target=self._run, args=configs, name="replay shard", daemon=True).start()
        try:
            self._serving.result()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self._serving.exception() is None:
            call_in(self._serving.result(), self._stop.set)
        self.stopped.wait()

    def _run(self, config: ShardConfig) -> None:
        try:
            asyncio.run(self._serve(config))
        except Exception as error:
            if self._serving.done():
                raise
            self._serving.set_exception(error)
        finally:
            self.stopped.set()

    async def _serve(self, config: ShardConfig) -> None:
        asyncio.get_running_loop().set_default_executor(Threads())
        async with contextlib.AsyncExitStack() as stack:
            tables = await stack.enter_async_context(open_tables(config))
            gossip, [address] = Gossip(tables), config.peers
            handlers = Handlers(tables, gossip, Weights(weights_file(config), tables.budget))
            measure(stack, config, handlers)
            guarded = guarded_handlers(handlers, ConnectionLimits(), gossip.catch_up)
            inline.shards[address] = shard = InlineShard(
                guarded, TokenCheck(config.token, config.admin_token)
            )
            stack.push_async_callback(shard.close)
            stack.callback(inline.shards.pop, address)
            self._serving.set_result(asyncio.get_running_loop())
            await self._stop.wait()
