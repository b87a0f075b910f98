"""Which transport a connection takes."""

import sys

from replay_client.transport.connection import Connection
from replay_client.transport.grpc import GrpcConnection
from replay_client.transport.inline import InlineConnection
from replay_client.transport.local import LocalConnection
from replay_common.connection import Access
from replay_common.inline import is_inline

TRANSPORTS = "auto", "grpc"


def connect(address: str, access: Access) -> Connection:
    if is_inline(address):
        return InlineConnection(address, access)
    may_be_local = access.transport == "auto" and sys.platform == "linux"
    return (LocalConnection if may_be_local else GrpcConnection)(address, access)
