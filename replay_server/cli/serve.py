"""`replay-server serve`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from replay_server import Server
from replay_server.cli.options import TlsCa, TlsCert, TlsKey, TokenFile, option
from replay_server.cli.settings import parse_tables, server_arguments
from replay_server.cli.signals import stop_on_signals
from replay_server.cli.terminal import printable


def serve(
    config: Annotated[Path | None, option("config", "FILE", "A TOML file of settings.")] = None,
    table: Annotated[
        list[str] | None,
        option(
            "tables",
            "NAME:KIND:CAPACITY",
            "A table; repeat for more. KIND is uniform, prioritized or episodic. "
            "With no table, one of each kind is served, named after it.",
        ),
    ] = None,
    shards: Annotated[int | None, option("shards", "N", "Shard processes to run (1).")] = None,
    host: Annotated[str | None, option("host", "HOST", "Where to listen (127.0.0.1).")] = None,
    port: Annotated[
        int | None, option("port", "PORT", "The first shard's port (7531); the others follow it.")
    ] = None,
    metrics_port: Annotated[
        int | None,
        option("metrics-port", "PORT", "The first shard's port for Prometheus; the others follow."),
    ] = None,
    peers: Annotated[
        str | None, option("peers", "A,B,C", "HOST:PORT of each shard, for a cluster of hosts.")
    ] = None,
    shard_index: Annotated[
        int | None, option("shard-index", "I", "Which of the peers this is, from 0.")
    ] = None,
    seed: Annotated[int | None, option("seed", "N", "Seeds the shards' draws.")] = None,
    data_dir: Annotated[
        str | None, option("data-dir", "DIR", "Keeps the tables across restarts.")
    ] = None,
    fsync: Annotated[
        str | None, option("fsync", "WHEN", "When to sync to disk: second, always or never.")
    ] = None,
    salvage: Annotated[
        bool | None, option("salvage", None, "Start from the sound part of a damaged directory.")
    ] = None,
    token_file: TokenFile = None,
    insecure: Annotated[
        bool | None, option("insecure", None, "Listen beyond loopback and let anyone in.")
    ] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: TlsCa = None,
    mutual_tls: Annotated[
        bool | None, option("mutual-tls", None, "Demand certificates of clients too.")
    ] = None,
) -> None:
    """Serve tables until SIGTERM, SIGHUP or Ctrl-C.

    Flags beat variables, which beat the config file.
    """
    overrides = {
        "tables": parse_tables(table or ()),
        "shards": shards,
        "host": host,
        "port": port,
        "metrics_port": metrics_port,
        "peers": None if peers is None else [peer.strip() for peer in peers.split(",")],
        "shard_index": shard_index,
        "seed": seed,
        "data_dir": data_dir,
        "fsync": fsync,
        "salvage": salvage,
        "token_file": token_file,
        "insecure": insecure,
        "tls_cert": tls_cert,
        "tls_key": tls_key,
        "tls_ca": tls_ca,
        "mutual_tls": mutual_tls,
    }
    arguments = server_arguments(config, overrides)
    stop_on_signals()
    with contextlib.suppress(KeyboardInterrupt), Server(**arguments) as server:
        names = ", ".join(table.name for table in arguments["tables"])
        typer.echo(printable(f"Serving {names} at {','.join(server.addresses)}"))
        server.wait()
    with contextlib.suppress(OSError):  # the terminal may have closed
        os.write(sys.stdout.fileno(), b"Stopped\n")  # unbuffered, or the exit would try again
