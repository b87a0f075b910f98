"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(name: str, metavar: str | None, help: str) -> Any:
    """An option that `--some-name` sets, or failing that the variable `REPLAY_SOME_NAME`."""
    variable = "REPLAY_" + name.upper().replace("-", "_")
    return typer.Option(envvar=variable, metavar=metavar, help=help, show_default=False)


# There is no --token, since any user of a machine can read its command lines.
TokenFile = Annotated[
    Path | None, option("token-file", "FILE", "Holds the token. Beats the variable REPLAY_TOKEN.")
]
TlsCa = Annotated[
    Path | None, option("tls-ca", "FILE", "The authority that signed the other side's certificate.")
]
TlsCert = Annotated[Path | None, option("tls-cert", "FILE", "This side's certificate chain.")]
TlsKey = Annotated[Path | None, option("tls-key", "FILE", "This side's private key.")]
