"""What `serve` starts: a config file, overlaid with variables and flags."""

import inspect
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import pydantic

from replay_client import InvalidInputError
from replay_common.addresses import DEFAULT_PORT
from replay_server.cli.connection import ADMIN_VARIABLE, CREDENTIALS, make_tls, read_token
from replay_server.cli.options import read_text
from replay_server.config import Flag, Table, explain
from replay_server.server import Server

DEFAULT_TABLES = ("uniform", "prioritized", "episodic")  # Each is named after its kind.

# Each setting is a flag, a variable and a config key. The token and TLS come from files.
SETTINGS: dict[str, Any] = {
    name: argument.annotation
    for name, argument in inspect.signature(Server).parameters.items()
    if any(isinstance(part, Flag) for part in get_args(argument.annotation))
} | {
    **CREDENTIALS,
    "admin_token_file": Annotated[
        Path | None, Flag("FILE", "Holds the admin token. Beats the variable REPLAY_ADMIN_TOKEN.")
    ],
    "mutual_tls": Annotated[bool, Flag(None, "Demand certificates of clients too.")],
}


def _locate(path: object, info: pydantic.ValidationInfo) -> Path:
    """Paths in a config file start at its folder, so that it works from anywhere."""
    if not isinstance(path, str | Path) or path == "" or "\0" in str(path):
        raise ValueError("should be a path, or be left out")
    return Path(info.context or "", os.path.expanduser(path))  # noqa: PTH111 (never raises)


_Location = Annotated[Path, pydantic.BeforeValidator(_locate)]
_FIELDS: dict[str, Any] = {
    name: (_Location if get_args(hint)[1].metavar in ("FILE", "DIR") else get_args(hint)[0], None)
    for name, hint in SETTINGS.items()
}
# Only types are checked here: `Server` judges the values, and has the defaults.
_Types = pydantic.create_model(
    "Settings",
    __config__=pydantic.ConfigDict(extra="forbid", strict=True),
    tables=(dict[str, dict[str, Any]], None),
    **_FIELDS,
)


def server_arguments(config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `Server`. `flags` has the config file's keys; None means not given."""
    in_file = _read_config(config) if config else {}
    given = _validate({key: value for key, value in flags.items() if value is not None})
    tables = _merge_tables(in_file.pop("tables", {}), given.pop("tables", {}))
    tokens = {}
    for name, variable in ("token", "REPLAY_TOKEN"), ("admin_token", ADMIN_VARIABLE):
        flag, key = (each.pop(f"{name}_file", None) for each in (given, in_file))
        tokens[name] = read_token(flag, variable) or read_token(key, variable)
    settings = in_file | given
    ca, cert, key = (settings.pop(f"tls_{role}", None) for role in ("ca", "cert", "key"))
    tls = make_tls(ca, cert, key, settings.pop("mutual_tls", False))
    port = 0 if settings.get("peers") else DEFAULT_PORT  # With peers, 0 is the shard's own entry.
    return {"tables": tables, "tls": tls, "port": port} | tokens | settings


def parse_tables(specs: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Turn each NAME:KIND:CAPACITY into what `[tables.NAME]` would hold."""
    tables: dict[str, dict[str, Any]] = {}
    for spec in specs:
        try:
            name, kind, capacity = spec.rsplit(":", 2)
            options = {"kind": kind, "capacity": int(capacity)}
        except ValueError:
            raise InvalidInputError(
                f"--table and REPLAY_TABLES take NAME:KIND:CAPACITY with a whole number, "
                f"as in replay:prioritized:1000000, not {spec!r}"
            ) from None
        if name in tables:
            raise InvalidInputError(f"the table {name!r} is given twice")
        tables[name] = options
    return tables


def _read_config(file: Path) -> dict[str, Any]:
    text = read_text(file, "config file")
    try:
        return _validate(tomllib.loads(text), folder=file.parent)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{file} is not valid TOML: {error}") from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{file}: {error}") from None


def _validate(values: Mapping[str, Any], folder: Path | None = None) -> dict[str, Any]:
    for name in {"token", "admin_token"} & values.keys():
        # "Did you mean token_file?" would lead to the secret being printed.
        raise InvalidInputError(
            f"the token can't stand here: set REPLAY_{name.upper()}, or save it in a file of its "
            f"own and give that file's path as {name}_file"
        )
    try:
        checked = _Types.model_validate(values, context=folder)
    except pydantic.ValidationError as error:
        raise InvalidInputError(explain(error, _Types.model_fields)) from None
    return {key: getattr(checked, key) for key in values}


def _merge_tables(*layers: Mapping[str, Mapping[str, Any]]) -> list[Table]:
    merged: dict[str, dict[str, Any]] = {}
    for layer in layers:
        for name, options in layer.items():
            merged.setdefault(name, {}).update(options)
    merged = merged or {kind: {"kind": kind} for kind in DEFAULT_TABLES}
    return [_make_table(name, options) for name, options in merged.items()]


def _make_table(name: str, options: Mapping[str, Any]) -> Table:
    if "name" in options:
        raise InvalidInputError(f"tables.{name}: remove the key 'name', the heading gives it")
    if key := next((key for key in options if key in _Types.model_fields), None):
        raise InvalidInputError(
            f"tables.{name}: {key!r} is the server's setting: put it above the first [heading]"
        )
    return Table(name, **options)
