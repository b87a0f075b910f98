"""How the commands that look at a running server reach it."""

from pathlib import Path
from typing import Annotated

import typer

from replay_client import Learner
from replay_common.addresses import DEFAULT_PORT
from replay_server.cli.options import option
from replay_server.cli.settings import make_tls, read_token

DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
DEFAULT_TIMEOUT = 5

Address = Annotated[
    str, option("address", "HOST:PORT", f"Any shard of the server ({DEFAULT_ADDRESS}).")
]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for the server.")
]


def connect(address: str, timeout: float, token_file: Path | None, *tls: Path | None) -> Learner:
    """`tls` is the authority, the certificate and the key."""
    ca, cert, key = tls
    token = read_token(token_file)
    return Learner(address, token=token, tls=make_tls(ca, cert, key), connect_timeout=timeout)
