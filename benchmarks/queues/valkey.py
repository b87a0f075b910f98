"""A Valkey stream with a consumer group and the append-only file. An entry is one group."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any

import numpy as np
import valkey
from valkey.utils import LIBVALKEY_AVAILABLE

from benchmarks.contenders import Setting
from benchmarks.queues.cargo import Cargo
from benchmarks.queues.carrier import Carrier
from benchmarks.tapes import Columns

STREAM, GROUP = "work", "trainers"
OPTIONS = {
    "bind": "127.0.0.1",
    "appendonly": "yes",
    "appendfsync": "everysec",
    "save": "",
    "rdbcompression": "no",
    "auto-aof-rewrite-min-size": "512mb",  # the default would fork eight times as often
}


class Queue(Carrier):
    options: Mapping[str, str] = OPTIONS
    client: Mapping[str, Any] = MappingProxyType({"socket_read_size": 2**20})
    settings = tuple({"takes": takes, "trim": trim} for takes in (1, 4, 16) for trim in (0, 1))

    def __init__(self, cargo: Cargo, resources: ExitStack) -> None:
        if not LIBVALKEY_AVAILABLE:
            raise RuntimeError("valkey-py lacks its C parser: install valkey[libvalkey]")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        folder = resources.enter_context(tempfile.TemporaryDirectory())
        options = {**self.options, "port": str(port), "dir": folder}
        flags = [word for name, value in options.items() for word in (f"--{name}", value)]
        server = resources.enter_context(subprocess.Popen(["valkey-server", *flags]))
        resources.callback(server.terminate)
        pool = valkey.ConnectionPool(host="127.0.0.1", port=port, **self.client)
        self._client: Any = valkey.Valkey(connection_pool=pool)
        self._cargo = cargo
        self.label = f"Valkey {self._info_once_up(server)['valkey_version']}"
        self._client.xgroup_create(STREAM, GROUP, mkstream=True)

    def carry(self, groups: list[Columns], setting: Setting) -> Iterator[Columns]:
        """The inserts, and then each ack, share a round trip with the next read."""
        pipeline = self._client.pipeline(transaction=False)
        for group in groups:
            pipeline.xadd(STREAM, {name: each.data.cast("B") for name, each in group.items()})
        for _ in range(setting["takes"]):
            pipeline.xreadgroup(GROUP, "trainer", {STREAM: ">"}, count=self._cargo.take)
            [(_, entries)] = pipeline.execute()[-1]
            ids, values = zip(*entries, strict=True)
            yield {
                name: np.frombuffer(
                    b"".join([value[name.encode()] for value in values]), dtype
                ).reshape(-1, *shape[1:])
                for name, (dtype, shape) in self._cargo.fields.items()
            }
            pipeline.xack(STREAM, GROUP, *ids)
            if setting["trim"]:
                moment, serial = map(int, ids[-1].split(b"-"))
                pipeline.xtrim(STREAM, minid=f"{moment}-{serial + 1}", approximate=False)
            else:
                pipeline.xdel(STREAM, *ids)
        pipeline.execute()

    def held(self) -> int:
        return int(self._client.xlen(STREAM) + self._client.xpending(STREAM, GROUP)["pending"])

    def _info_once_up(self, server: "subprocess.Popen[bytes]") -> Any:
        deadline = time.monotonic() + 30
        while server.poll() is None and time.monotonic() < deadline:
            try:
                return self._client.info()
            except valkey.ConnectionError:
                time.sleep(0.05)
        raise RuntimeError("valkey-server did not start")
