import asyncio
import sys

import pytest

from replay_server.storage.ring import compactor, snapshot


@pytest.fixture
def stepwise(monkeypatch):
    """Tiny, frequent snapshots, which give way to a request after each thing that they do."""

    async def in_turn(function, *arguments):
        result = function(*arguments)
        await asyncio.sleep(0)
        return result

    monkeypatch.setitem(sys.modules, "simplejpeg", None)  # which a shard never needs
    monkeypatch.setattr(asyncio, "to_thread", in_turn)
    monkeypatch.setattr("os.fsync", lambda file: None)
    monkeypatch.setattr(compactor, "_SNAPSHOT_AFTER", 12_000)
    monkeypatch.setattr(snapshot, "_SLICE_BYTES", 1500)
    monkeypatch.setattr(snapshot, "_BLOCK_SLICES", 3)
