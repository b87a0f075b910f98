"""The options that say how to reach a server: its address, the token and the TLS files."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from replay_client import TLS, Actor, Admin, InvalidInputError
from replay_common.addresses import DEFAULT_PORT
from replay_common.connection import check_token
from replay_server.cli.options import Command, option, read_text, with_options

Client = TypeVar("Client", Actor, Admin)

ADMIN_VARIABLE = "REPLAY_ADMIN_TOKEN"

_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
_Address = Annotated[str, option("address", "HOST:PORT", f"Any shard of the server ({_ADDRESS}).")]
_Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for the server.")
]
CREDENTIALS: dict[str, Any] = {
    name: Annotated[Path | None, option(name, "FILE", help)]
    for name, help in {
        # There is no --token, since any user of a machine can read its command lines.
        "token_file": "Holds the token. Beats the variable REPLAY_TOKEN.",
        "tls_ca": "The authority that signed the other side's certificate.",
        "tls_cert": "This side's certificate chain.",
        "tls_key": "This side's private key.",
    }.items()
}


def connects(
    timeout: float = 5, others: Mapping[str, Any] | None = None
) -> Callable[[Command], Command]:
    """Gives a command the options that `connect` takes, after any `others`."""
    hints = {**(others or {}), "address": _Address, "timeout": _Timeout, **CREDENTIALS}
    return with_options(hints, address=_ADDRESS, timeout=timeout)


def connect(client: type[Client], address: str, timeout: float, **files: Any) -> Client:
    credentials = read_credentials(**files)
    if files["token_file"] is None:  # The admin token opens everything.
        credentials["token"] = read_token(None, ADMIN_VARIABLE) or credentials["token"]
    return client(address, connect_timeout=timeout, **credentials)


def read_credentials(token_file: Path | None, **tls: Any) -> dict[str, Any]:
    """The `token` and `tls` arguments of a client or a server."""
    return {"token": read_token(token_file), "tls": make_tls(**tls)}


def read_token(file: Path | None, variable: str = "REPLAY_TOKEN") -> str | None:
    """The token in `file` or, with no file, in the variable."""
    if file is None:
        return os.environ.get(variable) or None
    if not (token := read_text(file, "token file").strip()):
        raise InvalidInputError(f"the token file {file} is empty")
    try:
        return check_token(token)
    except InvalidInputError as error:
        raise InvalidInputError(f"the token file {file}: {error}") from None


def make_tls(
    tls_ca: Path | None, tls_cert: Path | None, tls_key: Path | None, mutual: bool = False
) -> TLS | None:
    given = tls_ca or tls_cert or tls_key or mutual
    return TLS(ca=tls_ca, cert=tls_cert, key=tls_key, mutual=mutual) if given else None
