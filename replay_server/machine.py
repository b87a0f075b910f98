"""What the machine has to offer: memory and ports."""

import contextlib
import errno
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

from replay_common.addresses import join_address
from replay_common.errors import InvalidInputError, ReplayError

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_QUIET_PORTS = range(20_000, 32_000)  # below the ports that outgoing connections take
_SEARCH_ATTEMPTS = 100


class PortTakenError(ReplayError):
    pass


def memory_limit() -> int:
    """The machine's memory, or less if a control group above this process says so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                limits += _group_limits(_CGROUPS / "memory", group, "memory.limit_in_bytes")
            elif not controllers:
                limits += _group_limits(_CGROUPS, group, "memory.max", "memory.high")
    return min(limits)


def _group_limits(root: Path, group: str, *names: str) -> list[int]:
    inside = Path(group.lstrip("/"))
    files = [root / each / name for each in (inside, *inside.parents) for name in names]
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


@contextlib.contextmanager
def listening(host: str, port: int) -> Iterator[list[socket.socket]]:
    """Listens where gRPC would: at each address of a name, and at a wildcard in both families."""
    addresses = _resolve(host, port)
    wildcard = any(ipaddress.ip_address(address[0]).is_unspecified for _, address in addresses)
    if both := wildcard and socket.has_dualstack_ipv6():
        addresses = [(socket.AF_INET6, ("::", port))]
    with contextlib.ExitStack() as stack:
        listeners, errors = [], []
        for family, address in dict.fromkeys(addresses):
            try:
                listener = socket.create_server(address, family=family, dualstack_ipv6=both)
                listeners.append(stack.enter_context(listener))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise PortTakenError(
                        f"port {port} is taken: something on {host} has it in use already. "
                        f"Stop that, or choose another port"
                    ) from None
                errors.append(os.strerror(error.errno or 0))
        if not listeners:
            raise ReplayError(f"can't listen on {join_address(host, port)}: {errors[0]}")
        yield listeners


def check_port(host: str, port: int) -> None:
    """Raises if the port is taken. gRPC would give no cause, or use only a name's IPv6 address."""
    with listening(host, port):
        pass


def free_ports(host: str, count: int) -> int:
    """The first of `count` consecutive ports that are free just now."""
    attempts = _SEARCH_ATTEMPTS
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
