"""Loopback ports."""

import contextlib
import random
import socket

# Below the ephemeral range, so that no outgoing connection takes a port while its shard is down.
CANDIDATES = range(15_000, 30_000)


def free_ports(count):
    """Return `count` consecutive ports that nothing is bound to."""
    for first in random.SystemRandom().sample(CANDIDATES, 100):
        ports = list(range(first, first + count))
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            for port in ports:
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return ports
    raise OSError(f"found no {count} consecutive free ports")


def free_port():
    return free_ports(1)[0]


def is_listening(address):
    """Say whether anything accepts connections at "host:port"."""
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
