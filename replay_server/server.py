"""The server, as a Python object."""

import hashlib
import multiprocessing.util
import os
import secrets
import threading
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from replay_client import TLS, InvalidInputError
from replay_client.session.session import addresses_in_use
from replay_common import inline, limits
from replay_common.addresses import join_address, parse_addresses, split_address
from replay_common.connection import check_token
from replay_common.tls import File, read_pems
from replay_server import machine
from replay_server.config import Flag, Fsync, ShardConfig, Table, check_storage, check_table
from replay_server.process.launcher import Launcher, log

_PORT_ATTEMPTS = 3  # a free port can be taken before its shard is up
# In Actor(Server(...).address), nothing refers to the server until the actor has been made.
_GRACE = 1.0  # seconds that an unused server keeps running
_CHECKS_IN_GRACE = 4


class Server:
    """Starts the shards as child processes, and returns once they serve.

    They take consecutive ports and are restarted if they die. They end with this process, or once
    nothing refers to the server and no client of this process uses it. With `peers` and
    `shard_index`, it runs one shard of a cluster that spans hosts. With `in_process`, it runs one
    on a thread of this process, for this process's clients alone.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        shards: Annotated[int, Flag("N", "Shard processes to run (1).")] = 1,
        host: Annotated[str, Flag("HOST", "Where to listen (127.0.0.1).")] = "127.0.0.1",
        port: Annotated[int, Flag("PORT", "The first shard's port (7531); others follow it.")] = 0,
        data_dir: Annotated[File | None, Flag("DIR", "Keeps the tables across restarts.")] = None,
        token: str | None = None,
        insecure: Annotated[bool, Flag(None, "Listen beyond loopback and let anyone in.")] = False,
        seed: Annotated[int | None, Flag("N", "Seeds the shards' draws.")] = None,
        peers: Annotated[
            str | Sequence[str] | None, Flag("A,B,C", "HOST:PORT of each shard of a cluster.")
        ] = None,
        shard_index: Annotated[int | None, Flag("I", "Which of the peers this is, from 0.")] = None,
        fsync: Annotated[Fsync, Flag("WHEN", "Sync to disk: second, always or never.")] = "second",
        salvage: Annotated[bool, Flag(None, "Start from the sound part of damaged data.")] = False,
        tls: TLS | None = None,
        metrics_port: Annotated[
            int | None, Flag("PORT", "The first shard's port for Prometheus; others follow it.")
        ] = None,
        admin_token: str | None = None,
        restore: Annotated[
            File | None,
            Flag("NAME", "Go back to this checkpoint, or the one in this folder, once."),
        ] = None,
        socket_dir: Annotated[
            File | None, Flag("DIR", "For sockets that clients in other containers can reach.")
        ] = None,
        in_process: bool = False,
    ) -> None:
        shards = limits.whole_number("shards", shards, 1, limits.MAX_SHARDS)
        port = limits.whole_number("port", port, 0, 65536 - shards)
        if metrics_port is not None:
            metrics_port = limits.whole_number("metrics_port", metrics_port, 1, 65536 - shards)
        host = str(host).strip("[]")
        cluster = _checked_peers(peers, shard_index, shards)
        tables = _checked_tables(tables, len(cluster) or shards)
        token, admin_token = check_token(token), check_token(admin_token)
        if admin_token is not None and admin_token == token:
            raise InvalidInputError("the admin token must differ from the one that actors have")
        _check_protected(host, token, tls, insecure)
        if fsync not in get_args(Fsync):
            raise InvalidInputError(f"fsync must be one of {get_args(Fsync)}; got {fsync!r}")
        if seed is not None:
            seed = limits.whole_number("seed", seed, 0)
        if data_dir == "":
            raise InvalidInputError("data_dir is empty: name a folder, or leave it out")
        if data_dir is None and (salvage or fsync != "second"):
            raise InvalidInputError(f"{'salvage' if salvage else 'fsync'} needs a data_dir")
        for table in tables:
            check_storage(table, data_dir)
        if restore is not None and data_dir is None:
            raise InvalidInputError("restore needs a data_dir, to put the checkpoint's files in")
        if not isinstance(restore, str | os.PathLike | None) or restore == "":
            raise InvalidInputError(
                f"restore must be a checkpoint's name or folder; got {restore!r}"
            )
        if in_process and (shards > 1 or cluster or port or tls or socket_dir is not None):
            raise InvalidInputError(
                "in_process runs one shard that only this process can reach: leave out shards, "
                "peers, port, tls and socket_dir"
            )
        if socket_dir == "":
            raise InvalidInputError("socket_dir is empty: name a folder, or leave it out")
        sockets = None if socket_dir is None else _folder("socket_dir", socket_dir)
        directory = None if data_dir is None else _folder("data_dir", data_dir)

        def launch(name: str, ports: dict[int, int], shards_on_host: int) -> None:
            metrics_ports = _metrics_ports(metrics_port, ports)
            for each in filter(None, (*ports.values(), *metrics_ports.values())):
                machine.check_port(host, each)
            if directory is not None:
                # Imported late, since they need fcntl, which the commands' help must do without.
                from replay_server.storage import going_back, labels

                if restore is None:
                    going_back.check_not_going_back(directory, ports)
                else:
                    names, count = [table.name for table in tables], len(self.addresses)
                    going_back.go_back(directory, os.fspath(restore), ports, count, names)
                if not cluster:
                    labels.prepare_for_local_shards(directory, shards, salvage)
            configs = [
                ShardConfig(
                    cluster=name,
                    index=index,
                    peers=self.addresses,
                    port=ports[index],
                    metrics_port=metrics_ports.get(index),
                    memory=machine.memory_limit() // shards_on_host,
                    host=host,
                    tables=tables,
                    data_dir=directory,
                    socket_dir=sockets,
                    fsync=fsync,
                    salvage=salvage,
                    token=token,
                    admin_token=admin_token,
                    tls=tls,
                    seed=seed,
                )
                for index in ports
            ]
            self._launcher = _inline_launcher() if in_process else Launcher()
            self._launcher.start(configs)

        self.addresses: list[str] = cluster
        """One for each shard of the cluster."""
        if in_process:
            self.addresses = [inline.new_address()]
            launch(secrets.token_hex(8), {0: 0}, 1)
        elif shard_index is not None:
            own_host, own_port = split_address(cluster[shard_index])
            shards_on_host = sum(split_address(peer)[0] == own_host for peer in cluster)
            # Every host of the cluster must arrive at the same name.
            name = hashlib.sha256(",".join(cluster).encode()).hexdigest()[:16]
            launch(name, {shard_index: port or own_port}, shards_on_host)
        else:
            for attempt in range(1, _PORT_ATTEMPTS + 1):
                first = port or machine.free_ports(host, shards)
                ports = range(first, first + shards)
                self.addresses = [join_address(machine.reachable_host(host), p) for p in ports]
                try:
                    launch(secrets.token_hex(8), dict(enumerate(ports)), shards)
                    break
                except machine.PortTakenError:
                    if port or attempt == _PORT_ATTEMPTS:
                        raise
        self.address: str = self.addresses[shard_index or 0]
        # At exit, a negative priority runs after clients have flushed and children have ended.
        # A forked child does not run it.
        self._stop = multiprocessing.util.Finalize(None, self._launcher.stop, exitpriority=-10)
        threading.Thread(
            target=_stop_once_unused,
            args=[weakref.ref(self), self._launcher, self.addresses],
            name="replay unused",
            daemon=True,
        ).start()

    def stop(self) -> None:
        self._stop()

    def wait(self) -> None:
        """Blocks until the server is stopped. Raises if that was because a shard can't restart."""
        self._launcher.stopped.wait()
        if self._launcher.failure is not None:
            raise self._launcher.failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"Server({','.join(self.addresses)!r})"


def _inline_launcher() -> Any:
    from replay_server.process.inline import InlineLauncher  # which imports all of a shard

    return InlineLauncher()


def _stop_once_unused(server: weakref.ref[Server], launcher: Launcher, own: list[str]) -> None:
    def ports(addresses: Iterable[str]) -> set[int]:  # a client may call the host by any name
        return {split_address(address)[1] for address in addresses}

    # Checks are counted rather than timed, so that a process that was suspended keeps its grace.
    unused = 0
    while not launcher.stopped.wait(_GRACE / _CHECKS_IN_GRACE):
        used = server() is not None or ports(own) & ports(addresses_in_use())
        unused = 0 if used else unused + 1
        if unused > _CHECKS_IN_GRACE:
            log.warning("stopping the server at %s, since nothing refers to its Server", own[0])
            launcher.stop()


def _metrics_ports(first: int | None, ports: dict[int, int]) -> dict[int, int]:
    """By the shard's index, like `ports`."""
    chosen = {} if first is None else {index: first + n for n, index in enumerate(ports)}
    if shared := set(chosen.values()) & set(ports.values()):
        raise InvalidInputError(
            f"port {min(shared)} is taken by a shard, but metrics_port {first} needs it too, "
            f"since each shard takes the next port of both kinds: choose another metrics_port"
        )
    return chosen


def _checked_peers(peers: str | Sequence[str] | None, index: int | None, shards: int) -> list[str]:
    if (peers is None) != (index is None):
        raise InvalidInputError("peers and shard_index go together: give both or neither")
    if peers is None:
        return []
    addresses = parse_addresses(peers)
    limits.within("peers", len(addresses), limits.MAX_SHARDS)
    if shards != 1:
        raise InvalidInputError("with peers, each server runs one shard: leave shards out")
    if len(set(addresses)) < len(addresses):
        raise InvalidInputError(f"peers names an address twice: {','.join(addresses)}")
    if limits.whole_number("shard_index", index, 0) >= len(addresses):
        raise InvalidInputError(
            f"shard_index {index} is past the {len(addresses)} peers, which count from 0"
        )
    return addresses


def _checked_tables(given: Iterable[Table], shards: int) -> list[Table]:
    is_list = isinstance(given, Iterable) and not isinstance(given, Table | str)
    tables = list(given) if is_list else []
    if not is_list or not all(isinstance(table, Table) for table in tables):
        raise InvalidInputError(f"tables must be a list of Table; got {given!r}")
    limits.within("tables", len(tables), limits.MAX_TABLES)
    names = [table.name for table in tables]
    for table in tables:
        if names.count(table.name) > 1:
            raise InvalidInputError(f"two tables are named {table.name!r}")
        check_table(table, shards)
    return tables


def _folder(setting: str, given: File) -> Path:
    try:
        return Path(given).expanduser().absolute()
    except RuntimeError:
        raise InvalidInputError(f"{setting} {given} names an unknown user's home") from None


def _check_protected(host: str, token: str | None, tls: TLS | None, insecure: bool) -> None:
    if tls is not None:
        if not isinstance(tls, TLS) or tls.cert is None:
            raise InvalidInputError(
                "a server's tls must be a TLS with cert and key. For `serve`, give --tls-cert and "
                "--tls-key, or unset the REPLAY_TLS_* variables that are meant for clients"
            )
        read_pems(tls)
    if not (machine.is_loopback(host) or token or insecure or (tls and tls.mutual)):
        raise InvalidInputError(
            f"on host {host}, anyone who reaches the port could read and change the tables. Set a "
            f"token (REPLAY_TOKEN or --token-file for the command, token= in Python), or use "
            f"mutual TLS, or on a network that you trust pass --insecure (insecure=True)"
        )
