"""What `serve` starts: a config file, overlaid with variables and flags."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
)

from replay_client import TLS, InvalidInputError
from replay_client.cluster.shard import check_token
from replay_server import Table
from replay_server.config import Fsync, explain

DEFAULT_PORT = 7531
DEFAULT_TABLES = ("uniform", "prioritized", "episodic")  # Each is named after its kind.


def _locate(path: Path, info: ValidationInfo) -> Path:
    """Paths in a config file start at its folder, so that it works from anywhere."""
    return Path(info.context or "", os.path.expanduser(path))  # noqa: PTH111 (never raises)


def _possible_path(value: Any) -> Any:
    """An empty one would become the current folder."""
    if value == "" or "\0" in str(value):
        raise ValueError("should be a path, or be left out")
    return value


Location = Annotated[
    Path, Field(strict=False), BeforeValidator(_possible_path), AfterValidator(_locate)
]


class Settings(BaseModel):
    """The config file's keys. Only types are checked here: `Server` judges the values."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    tables: dict[str, dict[str, Any]] = {}
    shards: int = 1
    host: str = "127.0.0.1"
    port: int | None = None
    metrics_port: int | None = None
    peers: list[str] | None = None
    shard_index: int | None = None
    seed: int | None = None
    data_dir: Location | None = None
    fsync: Fsync = "second"
    salvage: bool = False
    token_file: Location | None = None
    insecure: bool = False
    tls_ca: Location | None = None
    tls_cert: Location | None = None
    tls_key: Location | None = None
    mutual_tls: bool = False


def server_arguments(config: Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `Server`. `overrides` has `Settings`' keys; None means not given."""
    in_file = _read_config(config) if config else Settings()
    given = {key: value for key, value in overrides.items() if value is not None}
    settings = _validate(in_file.model_dump() | given)
    default_port = 0 if settings.peers else DEFAULT_PORT  # With peers, 0 is the shard's own entry.
    return {
        "tables": _merge_tables(in_file.tables, given.get("tables", {})),
        "shards": settings.shards,
        "host": settings.host,
        "port": default_port if settings.port is None else settings.port,
        "metrics_port": settings.metrics_port,
        "peers": settings.peers,
        "shard_index": settings.shard_index,
        "seed": settings.seed,
        "data_dir": settings.data_dir,
        "fsync": settings.fsync,
        "salvage": settings.salvage,
        "token": read_token(given.get("token_file")) or read_token(in_file.token_file),
        "insecure": settings.insecure,
        "tls": make_tls(settings.tls_ca, settings.tls_cert, settings.tls_key, settings.mutual_tls),
    }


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


def read_token(file: Path | None) -> str | None:
    """The token in `file` or, with no file, in REPLAY_TOKEN."""
    if file is None:
        return os.environ.get("REPLAY_TOKEN") or None
    if not (token := _read_text(file, "token file").strip()):
        raise InvalidInputError(f"the token file {file} is empty")
    try:
        return check_token(token)
    except InvalidInputError as error:
        raise InvalidInputError(f"the token file {file}: {error}") from None


def make_tls(
    ca: Path | None, cert: Path | None, key: Path | None, mutual: bool = False
) -> TLS | None:
    return TLS(ca=ca, cert=cert, key=key, mutual=mutual) if ca or cert or key or mutual else None


def _read_config(file: Path) -> Settings:
    text = _read_text(file, "config file")
    try:
        return _validate(tomllib.loads(text), folder=file.parent)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{file} is not valid TOML: {error}") from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{file}: {error}") from None


def _read_text(file: Path, role: str) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"cannot read the {role} {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"the {role} {file} is not UTF-8: save it as UTF-8") from None


def _validate(values: Mapping[str, Any], folder: Path | None = None) -> Settings:
    if "token" in values:  # "did you mean token_file?" would lead to the secret being printed
        raise InvalidInputError(
            "the token can't stand here: set REPLAY_TOKEN, or save it in a file of its own and "
            "give that file's path as token_file"
        )
    try:
        return Settings.model_validate(values, context=folder)
    except ValidationError as error:
        raise InvalidInputError(explain(error, Settings.model_fields)) from None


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
    for key in options.keys() & Settings.model_fields.keys():
        raise InvalidInputError(
            f"tables.{name}: {key!r} is the server's setting: put it above the first [heading]"
        )
    return Table(name, **options)
