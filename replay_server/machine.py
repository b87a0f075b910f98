"""What the machine has to offer: memory and ports."""

import contextlib
import errno
import ipaddress
import os
import secrets
import socket
from pathlib import Path

from replay_client import InvalidInputError, ReplayError
from replay_client.cluster.addresses import join_address

_CGROUPS = Path("/sys/fs/cgroup")
_QUIET_PORTS = range(20_000, 32_000)  # below those that outgoing connections take


def memory_limit() -> int:
    """The machine's memory, or less if a control group above this process says so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                limits += _group_limits(_CGROUPS / "memory", group, "memory.limit_in_bytes")
            elif not controllers:
                limits += _group_limits(_CGROUPS, group, "memory.max")
    return min(limits)


def _group_limits(root: Path, group: str, name: str) -> list[int]:
    inside = Path(group.lstrip("/"))
    files = [root / each / name for each in (inside, *inside.parents)]
    texts = [file.read_text().strip() for file in files if file.is_file()]
    return [int(text) for text in texts if text.isdigit()]


def _resolve(host: str, port: int) -> list[tuple[socket.AddressFamily, tuple[str, int]]]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"host {host!r} can't be resolved: {error}") from None
    return [(family, address) for family, _, _, _, address in found]  # type: ignore[misc]


def is_loopback(host: str) -> bool:
    return all(ipaddress.ip_address(address[0]).is_loopback for _, address in _resolve(host, 0))


def reachable_host(host: str) -> str:
    """Where this machine's own processes find a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def check_port(host: str, port: int) -> None:
    """gRPC would only say that it failed, or take a name's IPv6 address and leave it at that."""
    errors = []
    addresses = _resolve(host, port)
    for family, address in addresses:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise ReplayError(
                    f"port {port} is taken: something on {host} has it in use already. "
                    f"Stop that, or choose another port"
                ) from None
            errors.append(os.strerror(error.errno or 0))
    if len(errors) == len(addresses):
        raise ReplayError(f"can't listen on {join_address(host, port)}: {errors[0]}")


def free_ports(host: str, count: int) -> int:
    """The first of `count` consecutive ports that are free just now."""
    attempts = 100
    while True:
        first = secrets.choice(_QUIET_PORTS[:-count])
        try:
            for port in range(first, first + count):
                check_port(host, port)
        except ReplayError:
            if not (attempts := attempts - 1):
                raise
        else:
            return first
