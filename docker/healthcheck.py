"""Fail unless the shard at REPLAY_PORT responds. Needs no token and no certificate."""

import os
import socket

port = int(os.environ.get("REPLAY_PORT") or 7531)
with socket.create_connection(("127.0.0.1", port), timeout=3) as connection:
    # The kernel accepts connections even for a frozen process. A live one greets us or hangs up.
    connection.shutdown(socket.SHUT_WR)
    connection.recv(1)
