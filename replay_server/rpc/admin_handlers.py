"""The calls that change a cluster. replay.proto is their contract."""

import asyncio
import json
import time
from typing import Any

from replay_common import limits
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.tensors import read_vector
from replay_server.rpc.gossip import Gossip
from replay_server.rpc.routing import Context, shortened
from replay_server.shard import requests
from replay_server.shard.tables import Tables
from replay_server.storage.checkpoints import Part

_LATEST_TIME = 1 << 56  # microseconds: two thousand years, and far from any overflow
_MAX_SETTINGS_BYTES = limits.MIB


class AdminHandlers:
    def __init__(self, tables: Tables, gossip: Gossip) -> None:
        self._tables, self._gossip = tables, gossip

    async def change(self, message: pb.ChangeRequest, _: Context) -> pb.ChangeResponse:
        tables, request = self._tables, _read_request(message)
        id = limits.whole_number("id", message.id, 1)
        now = limits.whole_number("time", message.time or time.time_ns() // 1000, 0, _LATEST_TIME)
        await self._gossip.ask_for_news()
        await tables.update(lambda catalogue: request.add_to(catalogue, tables, id, now))
        behind = await self._gossip.spread()
        if tables.trouble:
            behind[tables.config.index] = f"can't apply the change yet: {tables.trouble}"
        peers, task = tables.config.peers, tables.catalogue.tasks.get(id)
        warnings = [f"shard {n} at {peers[n]} {why}" for n, why in sorted(behind.items())]
        if len(behind) == len(peers):
            raise ReplayError(
                f"the change is saved, and will be applied when it can: {warnings[0]}"
            )
        return pb.ChangeResponse(
            deleted=sum(task.deleted.values()) if task else 0,
            warnings=map(shortened, request.warnings + warnings),
        )

    async def save_checkpoint(self, message: pb.Checkpoint, _: Context) -> pb.Checkpoint:
        part = await self._tables.save_checkpoint(message.name, message.id)
        return _message(message.name, part)

    async def list_checkpoints(
        self, message: pb.ListCheckpointsRequest, _: Context
    ) -> pb.ListCheckpointsResponse:
        if self._tables.config.data_dir is None:
            return pb.ListCheckpointsResponse()
        parts = await asyncio.to_thread(self._tables.directory.checkpoints.parts)
        return pb.ListCheckpointsResponse(parts=[_message(*each) for each in parts.items()])


def _message(name: str, part: Part | None) -> pb.Checkpoint:
    if part is None:
        return pb.Checkpoint(name=name)
    return pb.Checkpoint(name=name, id=part.id, time=part.time, bytes=sum(part.files.values()))


def _read_request(message: pb.ChangeRequest) -> requests.Request:
    name = message.name
    match kind := message.WhichOneof("change"):
        case "create":
            return requests.Create(
                name, _settings(message.create.settings), message.create.exist_ok
            )
        case "alter":
            return requests.Alter(name, _settings(message.alter))
        case "clear":
            return requests.Clear(name)
        case "drop":
            return requests.Drop(name)
        case "delete":
            keys = read_vector(message.delete, "int64", "keys")
            limits.within("keys in one request", len(keys), limits.MAX_REQUEST_STEPS)
            return requests.Delete(name, keys)
        case "publish" | "abandon":
            return requests.ChangeCheckpoints(name, kind, getattr(message, kind))
        case "remove_checkpoint":
            return requests.ChangeCheckpoints(name, kind)
    raise InvalidInputError("a ChangeRequest must name a change")


def _settings(text: str) -> dict[str, Any]:
    limits.within("characters in a table's settings", len(text), _MAX_SETTINGS_BYTES)
    try:
        settings = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"the settings are not JSON: {error}") from None
    if not isinstance(settings, dict) or "name" in settings:
        raise InvalidInputError("the settings must be a JSON object, and a table's name is fixed")
    return settings
