"""Shards tell each other their counters and highest priorities."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc

from replay_client import InvalidInputError
from replay_client.cluster.shard import Access, methods_of
from replay_client.cluster.tls import channel_credentials
from replay_client.wire import replay_pb2 as pb
from replay_server.config import ShardConfig
from replay_server.service.hosted import HostedTable

log = logging.getLogger("replay_server")

_CALL_TIMEOUT = 1.5
# For each shard, so that the cluster's traffic grows with its size and not with the square.
_LEAST_PAUSE, _HEARTBEAT = 0.001, 0.25
_RETRY_PAUSE = 0.2


class Peers:
    def __init__(self, config: ShardConfig) -> None:
        self._config = config
        self._access = Access(config.token, config.tls, connect_timeout=10)
        self._tables: dict[str, HostedTable] = {}
        others = [index for index in range(len(config.peers)) if index != config.index]
        self._stirred = {index: asyncio.Event() for index in others}
        self._complaints: set[tuple[int, str]] = set()

    def stir(self) -> None:
        """There is news that should not wait for the next heartbeat."""
        for event in self._stirred.values():
            event.set()

    def news(self) -> pb.News:
        news = pb.News(cluster=self._config.cluster)
        for name, table in self._tables.items():
            table.tell(news.tables[name])
        return news

    def hear(self, news: pb.News) -> None:
        if news.cluster != self._config.cluster:
            raise InvalidInputError("it is in another cluster: give all shards the same peers")
        for name, table in self._tables.items():
            if name in news.tables:
                table.hear(news.tables[name])

    async def probe(self, indexes: Iterable[int]) -> list[int]:
        """Those that answer now."""

        async def answers(index: int) -> bool:
            async with self._dial(index) as channel:  # a new one is in no back-off
                return await self._swap(index, methods_of(channel)["Gossip"])

        asked = sorted(set(indexes) & self._stirred.keys())
        answered = await asyncio.gather(*map(answers, asked))
        return [index for index, alive in zip(asked, answered, strict=True) if alive]

    @contextlib.asynccontextmanager
    async def gossiping(self, tables: dict[str, HostedTable]) -> AsyncIterator[None]:
        self._tables = tables
        tasks = [asyncio.create_task(self._keep_in_touch(index)) for index in self._stirred]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_in_touch(self, index: int) -> None:
        stirred, shards = self._stirred[index], len(self._config.peers)
        async with self._dial(index) as channel:
            gossip = methods_of(channel)["Gossip"]
            while True:
                stirred.clear()
                if not await self._swap(index, gossip):
                    await asyncio.sleep(_RETRY_PAUSE)
                    continue
                await asyncio.sleep(_LEAST_PAUSE * shards)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT * shards):
                        await stirred.wait()

    async def _swap(self, index: int, gossip: Any) -> bool:
        try:
            request = self.news().SerializeToString()
            self.hear(await gossip(request, timeout=_CALL_TIMEOUT, metadata=self._access.metadata))
        except grpc.aio.AioRpcError as error:
            details = error.details() or ""
            refusals = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.INVALID_ARGUMENT)
            if error.code() in refusals or "handshake" in details.lower():
                self._complain(index, details)
            return False
        except InvalidInputError as error:
            self._complain(index, str(error))
            return False
        return True

    def _complain(self, index: int, why: str) -> None:
        if (index, why[:40]) not in self._complaints:
            self._complaints.add((index, why[:40]))
            log.warning("can't talk to shard %d at %s: %s", index, self._config.peers[index], why)

    def _dial(self, index: int) -> grpc.aio.Channel:
        target, options = f"dns:///{self._config.peers[index]}", self._access.channel_options
        if self._access.tls is None:
            return grpc.aio.insecure_channel(target, options)
        return grpc.aio.secure_channel(target, channel_credentials(self._access.tls), options)
