"""The same stream with the defaults: of the server, and of `pip install valkey`."""

from contextlib import ExitStack
from types import MappingProxyType

from valkey._parsers import _RESP2Parser

from benchmarks.queues import valkey
from benchmarks.queues.cargo import Cargo


class Queue(valkey.Queue):
    options = MappingProxyType({"bind": "127.0.0.1", "appendonly": "yes"})
    client = MappingProxyType({"parser_class": _RESP2Parser})

    def __init__(self, cargo: Cargo, resources: ExitStack) -> None:
        super().__init__(cargo, resources)
        self.label += " with its defaults"
